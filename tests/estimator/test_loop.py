import threading

import numpy as np
import pytest
import tensorflow as tf
from models import TRAIN, AtStep, batches, logits_of, model_fn, records, spec_of, trial_of, v1
from support import event_steps, history, largest_difference, steps, weights

import estimator_harness as eh


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("build_estimator", "tf.estimator.Estimator"),
        ("build_train_spec", "tf.estimator.TrainSpec"),
        ("build_validation_spec", "tf.estimator.EvalSpec"),
        ("build_serving_input_receiver_fns", "dict"),
    ],
)
def test_a_wrong_type_is_named(method, expected, run_dir):
    trial = type("Wrong", (trial_of(),), {method: lambda self: [1]})
    with pytest.raises(eh.UsageError, match=f"Wrong.{method} returned a list.*{expected}"):
        eh.train(trial, run_dir=run_dir)
    assert not (run_dir / "run.json").exists()


def test_the_context_gives_the_config_to_a_trial_with_its_own_init(run_dir):
    seen = {}

    class OwnInit(trial_of()):
        def __init__(self, context):
            seen["context"] = context

    config = {
        "hyperparameters": {"global_batch_size": 8, "depth": 2},
        "data": {"path": "a"},
        "seed": 7,
        "max_steps": 1,
    }
    eh.train(OwnInit, config, run_dir=run_dir)
    context = seen["context"]
    assert isinstance(context, eh.TrialContext)
    assert (context.get_hparam("depth"), context.get_data_config()) == (2, {"path": "a"})
    assert (context.get_trial_seed(), context.get_per_slot_batch_size()) == (7, 8)
    assert (context.distributed.rank, context.distributed.size) == (0, 1)
    with pytest.raises(eh.UsageError, match="Did you mean 'depth'"):
        context.get_hparam("dept")


def test_overrides_are_announced_and_the_rest_of_the_config_is_kept(tmp_path, capsys):
    seen = []

    def model(features, labels, mode, config):
        seen.append(config)
        v1.summary.scalar("own", tf.reduce_mean(labels))
        return model_fn(features, labels, mode)

    theirs = tf.estimator.RunConfig(
        str(tmp_path / "theirs"),
        tf_random_seed=5,
        save_checkpoints_steps=3,
        save_summary_steps=4,
        log_step_count_steps=5,
        session_config=v1.ConfigProto(operation_timeout_in_ms=54321),
    )
    estimator = tf.estimator.Estimator(model, config=theirs)
    config = {"max_steps": 12, "seed": 0}
    run = eh.train(trial_of(estimator=lambda: estimator), config, run_dir=tmp_path / "run")

    said = capsys.readouterr().err
    assert all(name in said for name in ("model_dir", "tf_random_seed=5"))
    assert run.checkpoints == [3, 6, 9, 12]
    assert {(each.model_dir, each.tf_random_seed) for each in seen} == {(run.run_dir, 0)}
    assert seen[0].session_config.operation_timeout_in_ms == 54321
    assert event_steps(run.run_dir, "own") == [1, 5, 9]
    assert event_steps(run.run_dir, "loss") == steps(run, "train") == [5, 10, 12]
    assert not (tmp_path / "theirs").exists()
    assert estimator.model_dir == theirs.model_dir


def test_every_hook_finishes_a_step_before_it_is_saved(run_dir):
    calls = []

    class Stamp(v1.train.SessionRunHook):
        def __init__(self, name):
            self.name = name

        def begin(self):
            self.op = v1.global_variables("stamps")[0].assign_add(1)

        def after_run(self, run_context, run_values):
            calls.append(self.name)
            run_context.session.run(self.op)

    def model(features, labels, mode):
        v1.get_variable("stamps", initializer=0, trainable=False)
        hooks = {"training_hooks": [Stamp("model")], "training_chief_hooks": [Stamp("chief")]}
        return spec_of(logits_of(features), labels, mode, **hooks)

    run = eh.train(trial_of(model, hooks=[Stamp("spec")]), {"max_steps": 5}, run_dir=run_dir)
    assert calls == ["chief", "spec", "model"] * 5
    assert weights(run)["stamps"] == 15


def test_the_reported_loss_is_the_mean_that_a_hook_sees(tmp_path):
    losses = []

    class Watch(v1.train.SessionRunHook):
        def before_run(self, run_context):
            return v1.train.SessionRunArgs(run_context.original_args.fetches[1])

        def after_run(self, run_context, run_values):
            losses.append(run_values.results)

    watched = eh.train(trial_of(hooks=[Watch()]), {"max_steps": 130}, run_dir=tmp_path / "a")
    unwatched = eh.train(trial_of(), {"max_steps": 130}, run_dir=tmp_path / "b")
    means = [row["metrics"]["loss"] for row in history(watched, "train")]
    assert means == pytest.approx([np.mean(losses[:100]), np.mean(losses[100:])])
    assert history(watched) == history(unwatched)
    assert largest_difference(watched, unwatched) == 0


@pytest.mark.parametrize("way", ["hook", "context", "stock hook", "listener", "coordinator"])
def test_a_stop_request_validates_and_saves(way, run_dir):
    contexts = []

    class Listener(tf.estimator.CheckpointSaverListener):
        def after_save(self, session, step):
            return step == 7

    class Coordinating(AtStep):
        def after_create_session(self, session, coord):
            self.action = lambda _: coord.request_stop()

    parts = {
        "hook": {"hooks": [AtStep(7, lambda run_context: run_context.request_stop())]},
        "context": {"hooks": [AtStep(7, lambda _: contexts[0].set_stop_requested(True))]},
        "stock hook": {"hooks": [v1.train.StopAtStepHook(last_step=7)]},
        "listener": {"train_spec": {"saving_listeners": [Listener()]}},
        "coordinator": {"hooks": [Coordinating(7, None)]},
    }[way]
    config = {"max_steps": 50, "checkpoint_every": 7}
    run = eh.train(trial_of(contexts=contexts, **parts), config, run_dir=run_dir)
    assert (run.state, run.step, run.stop_reason) == ("completed", 7, "stop_requested")
    assert steps(run, "validation") == run.checkpoints == [7]


def test_stock_early_stopping_fires_through_the_original_estimator(run_dir, capsys):
    estimator = tf.estimator.Estimator(model_fn)
    hook = tf.estimator.experimental.stop_if_higher_hook(
        estimator, "accuracy", 0.1, run_every_secs=None, run_every_steps=1
    )
    trial = trial_of(estimator=lambda: estimator, hooks=[hook])
    assert eh.train(trial, {"max_steps": 90, "validate_every": 10}, run_dir=run_dir).step == 11
    eh.train(trial, {"max_steps": 2, "validate_every": None}, run_dir=run_dir.parent / "once")
    assert capsys.readouterr().err.count("Set validate_every") == 1


def test_max_steps_comes_from_the_config_then_the_spec_then_the_input(tmp_path, capsys):
    limited = trial_of(train_spec={"max_steps": 20})
    assert eh.train(limited, {"max_steps": 15}, run_dir=tmp_path / "a").step == 15
    assert eh.train(limited, run_dir=tmp_path / "b").step == 20
    run = eh.train(trial_of(), run_dir=tmp_path / "c")
    assert (run.step, run.stop_reason, steps(run, "validation")) == (13, "input_ended", [13])
    assert "input ended at step 13" in capsys.readouterr().err


def test_plain_tensors_end_with_a_validation_and_a_checkpoint(run_dir, capsys):
    trial = trial_of(train_input=lambda: v1.data.make_one_shot_iterator(batches()).get_next())
    run = eh.train(trial, {"max_steps": 99}, run_dir=run_dir)
    assert (run.state, run.checkpoints, steps(run, "validation")) == ("completed", [13], [13])
    assert "input ended at step 13" in capsys.readouterr().err


@pytest.mark.parametrize(
    "empty", [lambda: batches().take(0), lambda: batches().filter(lambda *_: False)]
)
def test_an_empty_input_is_an_error(empty, run_dir):
    with pytest.raises(eh.RunError, match="training input is empty"):
        eh.train(trial_of(train_input=empty), {"max_steps": 5}, run_dir=run_dir)
    assert eh.load_run(run_dir).state == "failed"


@pytest.mark.parametrize("hooks", [[], [AtStep(0, None)]])
def test_a_nan_loss_ends_the_run_at_its_step(hooks, run_dir):
    def poisoned():
        def poison(index, batch):
            return batch[0], batch[1] * tf.where(tf.equal(index, 5), np.nan, 1.0)

        return batches().enumerate().map(poison)

    with pytest.raises(eh.RunError, match="NaN at step 6"):
        config = {"max_steps": 99, "checkpoint_every": 4}
        eh.train(trial_of(train_input=poisoned, hooks=hooks), config, run_dir=run_dir)
    run = eh.load_run(run_dir)
    assert (run.state, run.checkpoints) == ("failed", [4])
    assert "NaN" in run.error


@pytest.mark.parametrize("hooks", [[], [AtStep(-1, None)]])
def test_a_train_op_that_leaves_the_global_step_alone_is_an_error(hooks, run_dir):
    def model(features, labels, mode):
        return spec_of(logits_of(features), labels, mode, v1.train.AdamOptimizer().minimize)

    with pytest.raises(eh.RunError, match="does not advance the global step"):
        eh.train(trial_of(model, hooks=hooks), {"max_steps": 10**6}, run_dir=run_dir)


def test_an_error_in_the_model_is_the_users_own(run_dir):
    def model(features, labels, mode):
        return model_fn(features, labels, mode) if mode == TRAIN else {}["oops"]

    with pytest.raises(KeyError, match="oops"):
        eh.train(trial_of(model), {"max_steps": 10**9}, run_dir=run_dir)
    assert eh.load_run(run_dir).error == "KeyError: 'oops'"


def test_the_seed_reaches_keras_numpy_and_the_shuffle(tmp_path):
    def model(features, labels, mode):
        noise = np.random.normal()
        return spec_of(tf.keras.layers.Dense(1)(features["x"] + noise)[:, 0], labels, mode)

    trial = trial_of(model, lambda: records().shuffle(50).batch(8))
    first, again, other = (
        eh.train(trial, {"max_steps": 5, "seed": seed}, run_dir=tmp_path / str(index))
        for index, seed in enumerate([1, 1, 2])
    )
    assert largest_difference(first, again) == 0
    assert largest_difference(first, other) > 0.01


def test_a_profile_is_recorded_and_changes_nothing(tmp_path):
    plain = eh.train(trial_of(), {"max_steps": 30}, run_dir=tmp_path / "plain")
    run = eh.train(
        trial_of(), {"max_steps": 30, "profile_steps": [11, 13]}, run_dir=tmp_path / "run"
    )
    (trace,) = (tmp_path / "run/plugins/profile").rglob("*.xplane.pb")
    assert b"ResourceApplyAdam" in trace.read_bytes()
    assert largest_difference(plain, run) == 0
    assert all(
        run.seconds[phase] > 0 for phase in ("startup", "steps", "validation", "checkpoints")
    )


def test_a_listener_can_swap_weights_for_each_save(run_dir):
    class Swap(tf.estimator.CheckpointSaverListener):
        def before_save(self, session, step):
            self.variable = v1.trainable_variables("out")[0]
            self.kept = session.run(self.variable)
            self.variable.load(self.kept * 0 + 7, session)

        def after_save(self, session, step):
            self.variable.load(self.kept, session)

    trial = trial_of(train_spec={"saving_listeners": [Swap()]})
    run = eh.train(trial, {"max_steps": 9, "validate_every": 2, "keep_best": 0}, run_dir=run_dir)
    plain = weights(eh.train(trial_of(), {"max_steps": 9}, run_dir=run_dir.parent / "plain"))
    assert largest_difference(run, {**plain, "out": plain["out"] * 0 + 7}) == 0


def test_the_coordinator_is_heeded_when_no_hook_watches_steps(run_dir):
    class Later(v1.train.SessionRunHook):
        def after_create_session(self, session, coord):
            threading.Timer(1, coord.request_stop).start()

    run = eh.train(trial_of(hooks=[Later()]), {"max_steps": 10**9}, run_dir=run_dir)
    assert run.stop_reason == "stop_requested"


def test_an_op_that_determinism_refuses_names_the_key(run_dir):
    def model(features, labels, mode):
        with tf.control_dependencies([tf.function(lambda: tf.timestamp())()]):
            return model_fn(features, labels, mode)

    with pytest.raises(eh.RunError, match="`deterministic`"):
        eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
    assert (
        eh.train(trial_of(model), {"max_steps": 1, "deterministic": False}, run_dir=run_dir).step
        == 1
    )
