"""Extra validation sets, `evaluate --set`, and the history, against stock `evaluate`."""

import copy
import json
from pathlib import Path

import pandas as pd
import pytest
import tensorflow as tf
from models import batches, records, trial_of
from several_sets import SEVERAL_SETS, SeveralSets
from support import command, event_steps, largest_difference

import estimator_harness as eh
from estimator_harness.commands.evaluate import evaluate
from estimator_harness.storage.directory import RunDirectory

CONFIG = {
    "max_steps": 30,
    "validate_every": 10,
    "metric": "few/auc",
    "mode": "max",
    "hyperparameters": {"global_batch_size": 16},
    "data": {"validation": 203, "unused": 1, "paths": {"test": "a"}},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return eh.train(SEVERAL_SETS, CONFIG, run_dir=tmp_path_factory.mktemp("sets") / "run")


def stock(run, count, checkpoint="latest"):
    values = run.estimator(checkpoint).evaluate(lambda: records(count).batch(16))
    return {name: float(value) for name, value in values.items() if name != "global_step"}


def test_each_set_has_the_metrics_of_stock_evaluate(run):
    expected = stock(run, 203) | {f"few/{k}": v for k, v in stock(run, 37).items()}
    assert run.metrics == pytest.approx(expected, abs=1e-6)
    assert event_steps(f"{run.run_dir}/eval", "few/auc") == [10, 20, 30]
    history = pd.DataFrame(run.history("validation")).set_index("step")
    assert (list(history.index), set(history["few/count"])) == ([10, 20, 30], {37})
    assert run.best_step == history["few/auc"].idxmax()
    assert set(pd.DataFrame(run.history())["kind"]) == {"train", "validation"}
    with pytest.raises(eh.UsageError, match="'train', 'validation' or None"):
        run.history("eval")


def test_a_resume_changes_nothing(run, run_dir):
    eh.train(SEVERAL_SETS, {**CONFIG, "max_steps": 10}, run_dir=run_dir)
    resumed = eh.train(SEVERAL_SETS, CONFIG, run_dir=run_dir)
    assert largest_difference(resumed, run) == 0
    assert resumed.history("validation") == run.history("validation")


@pytest.mark.slow_unless_local
def test_two_workers_validate_each_set_and_the_chief_alone_hears(run, two_workers, tmp_path):
    config = {**CONFIG, "data": {**CONFIG["data"], "log": str(tmp_path / "log")}}
    many = two_workers.train(SEVERAL_SETS, config, tmp_path / "run").run
    for name in ("count", "auc", "few/count", "few/auc", "few/median"):
        assert many.metrics[name] == pytest.approx(run.metrics[name], abs=1e-5)
    assert (tmp_path / "log").read_text() == "10 37\n20 37\n30 37\n"


def files_in(run):
    return {p: p.read_bytes() for p in Path(run.run_dir).rglob("*") if p.is_file()}


def test_evaluate_scores_other_data_and_leaves_the_run_alone(run, capsys):
    before = files_in(run)
    assert command("evaluate", run.run_dir, "--set=data.validation=50", "--json") == 0
    found = json.loads(capsys.readouterr().out)["metrics"]
    assert files_in(run) == before
    expected = stock(run, 50)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (found["count"], found["few/count"]) == (50, 37)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.validaton=50", "Did you mean 'validation'?"),
        ("data.paths.test=b", "has not read data.paths.test"),
        ("data.unused=2", "has not read data.unused"),
        ("hyperparameters.dropout=0.5", "can set only data.KEY"),
    ],
)
def test_evaluate_refuses_what_has_no_effect(assignment, message, run, capsys):
    assert command("evaluate", run.run_dir, f"--set={assignment}") == 2
    shown = capsys.readouterr()
    assert message in shown.err and not shown.out


def by_name(data):
    """After a use of all keys, as in logging them, and through a copy, as in `params`."""
    json.dumps(data)
    return copy.deepcopy({**data})["paths"].get("rows", 203)


def over_defaults(data):
    return {"rows": 203, **data["paths"]}["rows"]


@pytest.mark.parametrize("rows_of", [by_name, over_defaults])
def test_a_nested_key_counts_only_if_the_model_uses_it(rows_of, run, monkeypatch):
    def build_validation_spec(self):
        return self.first(rows_of(self.context.get_data_config()))

    def evaluated(*assignments):
        return evaluate(RunDirectory(run.run_dir), SeveralSets, "latest", assignments)

    monkeypatch.setattr(SeveralSets, "build_validation_spec", build_validation_spec)
    monkeypatch.setattr(SeveralSets, "build_extra_validation_specs", lambda self: {})
    assert evaluated("data.paths.rows=50").metrics["count"] == 50
    with pytest.raises(eh.UsageError, match=r"data\.paths\.tset.*Did you mean 'paths.test'"):
        evaluated("data.paths.rows=50", "data.paths.tset=b")


@pytest.mark.parametrize(
    ("specs", "metric", "message"),
    [
        ([], "loss", "must return a dict of names to EvalSpecs"),
        ({"a/b": batches}, "loss", "without a slash"),
        ({"a": None}, "loss", "must return a tf.estimator.EvalSpec"),
        ({"a": batches}, "b/auc", "Did you mean 'a/auc'?"),
        ({"a": lambda: batches().take(0)}, "loss", "set 'a': The validation input is empty"),
    ],
)
def test_a_mistake_names_the_set(specs, metric, message, run_dir):
    class Trial(trial_of()):
        def build_extra_validation_specs(self):
            return specs and {name: fn and tf.estimator.EvalSpec(fn) for name, fn in specs.items()}

    with pytest.raises(eh.HarnessError, match=message):
        eh.train(Trial, {"max_steps": 1, "metric": metric}, run_dir=run_dir)
