import numpy as np
import pytest
import tensorflow as tf
from models import EVAL, Y, batches, logits_of, model_fn, records, spec_of, trial_of, v1
from support import event_steps, history, steps

import estimator_harness as eh
from estimator_harness.estimator.validation import validator
from estimator_harness.estimator.validation.graph import BATCH_WEIGHT


def singles():
    return records().batch(1)


def endless():
    return singles().repeat()


def test_each_validation_equals_evaluate_on_a_graph_built_once(run_dir):
    modes = []

    def model(features, labels, mode):
        modes.append(mode)
        return model_fn(features, labels, mode)

    config = {"max_steps": 25, "validate_every": 10, "checkpoint_every": 10, "keep_latest": 9}
    run = eh.train(trial_of(model, name="held_out"), config, run_dir=run_dir)
    assert modes.count(EVAL) == 1
    assert steps(run, "validation") == event_steps(run_dir / "eval_held_out", "auc") == [10, 20, 25]
    for row in history(run, "validation"):
        expected = run.estimator(row["step"]).evaluate(batches)
        assert {**row["metrics"], "global_step": row["step"]} == expected


@pytest.mark.parametrize(
    ("data", "spec", "config", "count"),
    [
        (singles, {}, {}, 203),
        (singles, {"steps": None}, {}, 203),
        (singles, {"steps": 7}, {}, 7),
        (singles, {"steps": 7}, {"validation_steps": 100}, 100),
        (endless, {}, {}, 100),
        (endless, {"steps": None}, {"validation_steps": 300}, 300),
    ],
)
def test_how_much_is_validated(data, spec, config, count, run_dir):
    trial = trial_of(validation_input=data, **spec)
    assert eh.train(trial, {"max_steps": 1, **config}, run_dir=run_dir).metrics["count"] == count


def test_an_endless_set_with_no_steps_is_refused_before_training(run_dir):
    with pytest.raises(eh.UsageError, match=r"never ends.*validation_steps"):
        eh.train(
            trial_of(validation_input=endless, steps=None), {"max_steps": 10**9}, run_dir=run_dir
        )


def test_a_set_that_turns_out_endless_hits_the_cap(run_dir, monkeypatch):
    monkeypatch.setattr(validator, "MAX_BATCHES", 500)
    trial = trial_of(validation_input=lambda: endless().filter(lambda *_: True))
    with pytest.raises(eh.RunError, match=r"500 batches.*validation_steps"):
        eh.train(trial, {"max_steps": 3}, run_dir=run_dir)
    run = eh.train(trial, {"max_steps": 3, "validation_steps": 9}, run_dir=run_dir)
    assert run.metrics["count"] == 9


def test_a_failed_validation_does_not_cost_the_training_before_it(run_dir):
    with pytest.raises(eh.RunError, match="validation input is empty"):
        eh.train(
            trial_of(validation_input=lambda: batches().take(0)), {"max_steps": 9}, run_dir=run_dir
        )
    assert eh.load_run(run_dir).checkpoints == [9]
    assert steps(eh.train(trial_of(), {"max_steps": 9}, run_dir=run_dir), "validation") == [9]


def test_an_unknown_metric_is_refused_before_training(run_dir):
    with pytest.raises(eh.UsageError, match="Did you mean 'accuracy'"):
        eh.train(
            trial_of(), {"max_steps": 10**9, "metric": "acuracy", "mode": "max"}, run_dir=run_dir
        )


def test_hooks_see_each_validation_whole(run_dir, capsys):
    calls = []

    class Log(v1.train.SessionRunHook):
        def begin(self):
            calls.append("begin")
            self.op = tf.constant(1)

        def after_run(self, run_context, run_values):
            calls.append(run_context.session.run(self.op))

        def end(self, session):
            calls.append("end")

    class Trial(trial_of()):
        def build_validation_spec(self):
            return tf.estimator.EvalSpec(batches, hooks=[Log()])

    eh.train(Trial, {"max_steps": 2, "validate_every": 1}, run_dir=run_dir)
    assert calls == ["begin", *[1] * 13, "end"] * 2
    assert capsys.readouterr().err.count("because it has hooks") == 1


def listed(folder):
    return tf.data.Dataset.list_files(f"{folder}/*", shuffle=False).map(tf.io.read_file)


def read_whole(folder):
    return tf.data.Dataset.from_tensors(tf.io.read_file(f"{folder}/a"))


def read_in_a_map(folder):
    return tf.data.Dataset.range(1).map(lambda _: tf.io.read_file(f"{folder}/a"))


@pytest.mark.parametrize(
    ("texts", "counts"), [(listed, [1, 5]), (read_whole, [1, 2]), (read_in_a_map, [1, 2])]
)
def test_each_validation_reads_the_files_as_they_are(texts, counts, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a").write_text("1")

    class Writer(eh.RunHook):
        def on_validation(self, *_):
            (folder / "a").write_text("2")
            (folder / "b").write_text("3")

    def model(features, labels, mode):
        spec = model_fn(features, labels, mode)
        count = v1.metrics.true_positives(tf.ones_like(labels), tf.ones_like(labels))
        return spec._replace(eval_metric_ops={"count": count})

    def data():
        sizes = texts(folder).map(lambda text: tf.strings.to_number(text, tf.int64))
        return sizes.flat_map(records().take).batch(9)

    trial = trial_of(model, validation_input=data, hooks=[Writer()])
    run = eh.train(trial, {"max_steps": 2, "validate_every": 1}, run_dir=tmp_path / "run")
    assert [row["metrics"]["count"] for row in history(run, "validation")] == counts


def test_an_evaluate_that_drops_the_checkpoint_still_scores_it(tmp_path):
    class Forgetful(tf.estimator.Estimator):
        def _assert_members_are_not_overridden(self):
            pass

        def evaluate(self, input_fn, **_):
            return super().evaluate(input_fn)

    run = eh.train(
        trial_of(estimator=lambda: Forgetful(model_fn)), {"max_steps": 9}, run_dir=tmp_path
    )
    assert run.metrics["auc"] == run.estimator().evaluate(batches)["auc"]


def test_batches_can_be_weighted(tmp_path):
    def model(features, labels, mode):
        v1.add_to_collection(BATCH_WEIGHT, tf.cast(tf.size(labels), tf.float32))
        return model_fn(features, labels, mode)

    weighted = eh.train(
        trial_of(model, batches, lambda: records().batch(200)),
        {"max_steps": 9},
        run_dir=tmp_path / "a",
    )
    per_record = weighted.estimator().evaluate(singles)["loss"]
    assert weighted.metrics["loss"] == pytest.approx(per_record, rel=1e-5)


def test_make_metric_reduces_over_all_batches(run_dir):
    class Positives(eh.MetricReducer):
        def __init__(self):
            self.total = 0

        def accumulate(self, metric):
            self.total += metric["labels"].sum()
            return self.total

        def cross_slot_reduce(self, per_slot_metrics):
            return sum(per_slot_metrics)

    contexts = []

    def metrics(labels, probability):
        make = contexts[-1].make_metric
        return {
            "positives": make({"labels": labels}, Positives(), np.int64),
            "median": make(probability, lambda parts: np.median(np.concatenate(parts)), np.float32),
            "nested": ({"a": tf.constant(1), "b": tf.constant([1, 2])}, tf.no_op()),
            "sizes": make([tf.size(labels)], lambda parts: [size for (size,) in parts], np.int32),
        }

    trial = trial_of(
        lambda features, labels, mode: spec_of(logits_of(features), labels, mode, metrics=metrics),
        contexts=contexts,
    )
    run = eh.train(trial, {"max_steps": 4, "validate_every": 2}, run_dir=run_dir)
    estimator = run.estimator()
    median = np.median([each["probability"] for each in estimator.predict(batches)])
    assert run.metrics["median"] == pytest.approx(median)
    assert run.metrics["positives"] == estimator.evaluate(batches)["positives"] == Y.sum()
    assert run.metrics["sizes"] == [16] * 12 + [11]
