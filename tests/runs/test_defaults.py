"""What a config leaves out follows from the metric's name and from the Estimator's own settings."""

import shutil

import pytest
import tensorflow as tf
from models import batches, model_fn, raw_receiver, trial_of, v1
from resuming import interrupted_at
from support import TESTS, steps

import estimator_harness as eh
from estimator_harness.commands import search
from estimator_harness.config.schema import Config
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.trials import admission
from estimator_harness.trials.request import TrialRequest


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "accuracy val_acc holdout/AUC precision@5 recall_at_10 f1_score accuracy_top_5"),
        ("min", "loss average_loss mean_squared_error error_rate rmse precision_loss"),
        (None, "count label/mean accuracy_gap neg_log_loss false_positives_at_recall"),
    ],
)
def test_the_mode_follows_from_the_name_or_is_required(mode, names, run_dir):
    for name in names.split():
        assert Config.from_mapping({"metric": name, "mode": "max"}).mode == "max"
        request = TrialRequest.resolve("digits", [{"metric": name}], run_dir)
        if mode:
            assert Config.from_mapping({"metric": name}).mode == request.config.mode == mode
            continue
        with pytest.raises(eh.UsageError, match="Set 'mode'"):
            Config.from_mapping({"metric": name})
        with pytest.raises(eh.UsageError, match="Set 'mode'"):
            admission.check_config(request)


@pytest.mark.parametrize("metric", ["accuracy", "count"])
def test_a_run_of_format_1_keeps_the_defaults_that_it_began_with(metric, run_dir):
    shutil.copytree(TESTS / "released/format-1", run_dir)
    recorded = run_dir / "config.yaml"
    recorded.write_text(recorded.read_text().replace("metric: loss", f"metric: {metric}"))
    given = {"metric": metric, "hyperparameters": {"global_batch_size": 12, "kind": "words"}}
    config = admission.check_config(TrialRequest.resolve(trial_of(), [given], run_dir)).config
    assert (config.seed, config.mode, config.keep_latest) == (0, "min", 2)
    assert config.auto_keys == set()


def with_saver(features, labels, mode):
    spec = model_fn(features, labels, mode)
    return spec._replace(scaffold=v1.train.Scaffold(saver=v1.train.Saver(max_to_keep=4)))


def estimator_of(model=model_fn, **settings):
    return lambda: tf.estimator.Estimator(model, config=tf.estimator.RunConfig(**settings))


@pytest.mark.parametrize(
    ("model", "most"), [(model_fn, 3), (model_fn, None), (with_saver, 2)], ids=["3", "all", "saver"]
)
def test_an_interrupted_run_keeps_the_checkpoints_that_stock_does(model, most, tmp_path, run_dir):
    settings = {"save_checkpoints_steps": 3, "keep_checkpoint_max": most}
    stock = estimator_of(model, model_dir=str(tmp_path / "stock"), **settings)()
    stock.train(lambda: batches().repeat(), max_steps=20)
    kept = [int(each.stem.rpartition("-")[2]) for each in tmp_path.glob("stock/*.index")]

    estimator, config = estimator_of(model, **settings), {"max_steps": 20}
    interrupted_at(17, run_dir, config, estimator=estimator)
    run = eh.train(trial_of(estimator=estimator), config, run_dir=run_dir)
    assert run.checkpoints == sorted(set(kept) - {0})


def test_keys_win_over_the_run_config_and_a_resume_keeps_them(run_dir):
    trial = trial_of(estimator=estimator_of(save_checkpoints_steps=3, keep_checkpoint_max=None))
    config = {"max_steps": 8, "checkpoint_every": 2, "keep_latest": 3, "keep_best": 0}
    assert eh.train(trial, config, run_dir=run_dir).checkpoints == [4, 6, 8]
    config = {"max_steps": 12, "keep_best": 0}
    assert eh.train(trial, config, run_dir=run_dir).checkpoints == [8, 10, 12]


def test_one_checkpoint_of_each_period_is_kept(run_dir, monkeypatch):
    hours = iter(range(1, 100))  # One passes between two checkpoints.
    monkeypatch.setattr(Stopwatch, "hours", property(lambda _: next(hours)))
    estimator = estimator_of(
        save_checkpoints_steps=1, keep_checkpoint_max=1, keep_checkpoint_every_n_hours=3
    )
    run = eh.train(trial_of(estimator=estimator), {"max_steps": 8}, run_dir=run_dir)
    assert run.checkpoints == [3, 6, 8]


def stopping_trial(**settings):
    estimator = estimator_of(**settings)()
    hook = tf.estimator.experimental.stop_if_lower_hook(estimator, "loss", 100.0)
    return trial_of(estimator=lambda: estimator, hooks=[hook])


def test_what_acts_on_validations_gets_one_at_each_checkpoint(tmp_path):
    config = {"max_steps": 9}
    stopped = eh.train(stopping_trial(save_checkpoints_steps=4), config, run_dir=tmp_path / "hook")
    assert (stopped.step, stopped.stop_reason) == (5, "stop_requested")
    best = tf.estimator.BestExporter(serving_input_receiver_fn=raw_receiver)
    cases = [({"exporters": [best]}, [4, 8, 9]), ({"throttle_secs": 0}, [4, 8, 9]), ({}, [9])]
    for number, (eval_spec, validated) in enumerate(cases):
        trial = trial_of(estimator=estimator_of(save_checkpoints_steps=4), **eval_spec)
        run = eh.train(trial, config, run_dir=tmp_path / str(number))
        assert steps(run, "validation") == validated


def test_a_stop_that_the_clock_would_decide_is_refused(run_dir):
    with pytest.raises(eh.UsageError, match=r"stop_if_\* hook.*Set validate_every"):
        eh.train(stopping_trial(), {"max_steps": 9}, run_dir=run_dir)
    assert eh.load_run(run_dir).checkpoints == []


def test_a_grid_is_searched_whole():
    ranges = {"hidden_units": {"type": "int", "min": 1, "max": 40}}
    for given, trials in (({}, 40), ({"max_trials": 5}, 5)):
        config = {"hyperparameters": ranges, "search": {"method": "grid", **given}}
        assert search.resolve("digits", [config], None).config.search.max_trials == trials
    ranges["hidden_units"]["max"] = 10_001
    with pytest.raises(eh.UsageError, match="10,001 points"):
        search.resolve("digits", [{"hyperparameters": ranges, "search": {"method": "grid"}}], None)
