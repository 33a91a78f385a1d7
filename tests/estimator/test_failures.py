"""Whatever ends a run, the steps so far are saved if they are sound, and the run resumes."""

import shutil

import pytest
import tensorflow as tf
from models import (
    TRAIN,
    AtStep,
    batches,
    dropout_model_fn,
    logits_of,
    model_fn,
    records,
    spec_of,
    trial_of,
    v1,
)
from resuming import assert_resumes_exactly
from support import history, largest_difference, weights

import estimator_harness as eh

CONFIG = {"max_steps": 12, "validate_every": 5}


def assert_saves_and_resumes(folder, failing, fixed, error, saved_step, config=CONFIG):
    with pytest.raises(error) as raised:
        eh.train(failing, config, run_dir=folder / "run")
    run = eh.load_run(folder / "run")
    assert (run.state, run.step) == ("failed", saved_step)
    resumed = eh.train(fixed(), config, run_dir=folder / "run")
    straight = eh.train(fixed(), config, run_dir=folder / "straight")
    assert largest_difference(resumed, straight) == 0
    assert history(resumed) == history(straight)
    return raised.value


def counting_early(features, labels, mode):
    """Its counters wait for nothing, so they move in a step whose input fails."""
    calls = v1.get_variable("calls", initializer=0, trainable=False, use_resource=False)

    def minimize(loss):
        update = v1.train.AdamOptimizer(0.01).minimize(loss)
        return tf.group(update, calls.assign_add(1), v1.train.get_global_step().assign_add(1))

    return spec_of(logits_of(features, 0.3 if mode == TRAIN else 0), labels, mode, minimize)


@pytest.mark.parametrize("hooks", [[], [AtStep(-1, None)]], ids=["alone", "watched"])
def test_a_corrupt_record_costs_no_step(hooks, tmp_path):
    path = tmp_path / "rows.tfrecord"

    def write():
        with tf.io.TFRecordWriter(str(path)) as writer:
            for index in range(40):
                writer.write(f"{index:04}".encode())

    def read_rows():
        rows = tf.data.TFRecordDataset(str(path))
        return tf.data.Dataset.zip((rows, records())).map(lambda _, row: row).batch(4)

    def fixed():
        write()
        return trial

    trial = trial_of(counting_early, read_rows, hooks=hooks)
    write()
    path.write_bytes(path.read_bytes().replace(b"0029", b"XXXX"))
    error = assert_saves_and_resumes(tmp_path, trial, fixed, eh.RunError, 7)
    assert isinstance(error, tf.errors.DataLossError)
    assert f"read_rows (which reads {path}), failed at step 8: corrupted record" in str(error)


def test_a_generators_error_shows_its_line_and_costs_no_whole_step(tmp_path):
    def trial_failing_at(bad):
        def numbers():
            yield from (1 // (index - bad) for index in range(99))

        def train_input():
            gate = tf.data.Dataset.from_generator(numbers, tf.int32)
            return tf.data.Dataset.zip((gate, batches().repeat())).map(lambda _, batch: batch)

        def model(features, labels, mode):
            optimizer = contexts[-1].wrap_optimizer(v1.train.AdamOptimizer(0.01))
            step = v1.train.get_global_step()
            return spec_of(logits_of(features), labels, mode, lambda x: optimizer.minimize(x, step))

        return trial_of(model, train_input, contexts=contexts)

    contexts, config = [], {**CONFIG, "accumulate_steps": 2}
    error = assert_saves_and_resumes(
        tmp_path, trial_failing_at(15), lambda: trial_failing_at(-1), eh.RunError, 7, config
    )
    assert "failed at step 8" in str(error) and "1 // (index - bad)" in str(error)


def test_a_check_in_the_model_that_comes_before_all_updates_costs_no_step(tmp_path):
    def trial_failing_at(bad):
        def model(features, labels, mode):
            check = tf.debugging.assert_none_equal(
                v1.train.get_global_step(), tf.cast(bad, "int64")
            )
            with tf.control_dependencies([check]):
                return model_fn({k: tf.identity(v) for k, v in features.items()}, labels, mode)

        return trial_of(model)

    failing, error = trial_failing_at(7), tf.errors.InvalidArgumentError
    assert_saves_and_resumes(tmp_path, failing, lambda: trial_failing_at(-1), error, 7)


class Before(v1.train.SessionRunHook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def before_run(self, run_context):
        if run_context.session.run(v1.train.get_global_step()) == self.step:
            self.action(run_context)


@pytest.mark.parametrize("hook", [Before, AtStep])
def test_a_hook_that_only_watches_costs_no_step(hook, tmp_path):
    failing = trial_of(dropout_model_fn, hooks=[hook(7, lambda _: 1 / 0)])
    fixed = trial_of(dropout_model_fn)
    assert_saves_and_resumes(tmp_path, failing, lambda: fixed, ZeroDivisionError, 7)


@pytest.mark.parametrize("method", ["before_run", "after_run"])
def test_a_step_that_a_hook_has_left_half_done_is_not_saved(method, tmp_path):
    def trial_failing_at(bad):
        def shrink(self, run_context, *_):
            for variable in v1.trainable_variables():
                variable.load(run_context.session.run(variable) * 0.99, run_context.session)
                assert run_context.session.run(v1.train.get_global_step()) != bad

        return trial_of(hooks=[type("Decay", (v1.train.SessionRunHook,), {method: shrink})()])

    failing = trial_failing_at(7)
    assert_saves_and_resumes(tmp_path, failing, lambda: trial_failing_at(-1), AssertionError, 5)


def test_a_resume_does_not_need_the_checkpoint_that_the_run_began_from(tmp_path):
    base = eh.train(trial_of(), {"max_steps": 3}, run_dir=tmp_path / "base")
    folder = str(tmp_path / "base")

    def model(features, labels, mode):
        with v1.variable_scope(v1.get_variable_scope(), use_resource=False):
            logits = logits_of(features, 0.3 if mode == TRAIN else 0)
        names = {name for name, _ in tf.train.list_variables(folder)} & {"hidden", "table"}
        v1.train.init_from_checkpoint(base.checkpoint, {name: name for name in names})
        return spec_of(logits, labels, mode, lambda loss: frozen_but_out(loss))

    def frozen_but_out(loss):
        step, out = v1.train.get_global_step(), v1.trainable_variables("out")
        return v1.train.AdamOptimizer(0.01).minimize(loss, step, out)

    def make():
        return tf.estimator.Estimator(
            model, warm_start_from=v1.estimator.WarmStartSettings(folder, "out")
        )

    trial, expected = trial_of(estimator=make), weights(base)["hidden"]
    straight = eh.train(trial, CONFIG, run_dir=tmp_path / "straight")
    eh.train(trial, {**CONFIG, "max_steps": 5}, run_dir=tmp_path / "run")
    shutil.rmtree(folder)
    resumed = eh.train(trial, CONFIG, run_dir=tmp_path / "run")
    assert largest_difference(straight, resumed) == 0
    assert (weights(resumed)["hidden"] == expected).all()
    assert resumed.estimator().evaluate(batches)["auc"] == resumed.metrics["auc"]


def test_a_saver_that_leaves_the_optimizer_out_resumes(tmp_path):
    def model(features, labels, mode):
        logits = logits_of(features)
        scaffold = v1.train.Scaffold(saver=v1.train.Saver())  # Before there are slots.
        return spec_of(logits, labels, mode, scaffold=scaffold)

    run = assert_resumes_exactly(tmp_path, [7], CONFIG, model_fn=model)
    assert weights(run).keys() == {"table", "hidden", "out", "global_step"}


def test_an_iterator_that_the_model_saves_is_not_moved_twice(tmp_path):
    def train_input():
        iterator = v1.data.make_one_shot_iterator(batches().repeat())
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
        return iterator.get_next()

    assert_resumes_exactly(tmp_path, [7], CONFIG, train_input=train_input)


def with_adam(replicas=None):
    def model(features, labels, mode):
        optimizer, step = v1.train.AdamOptimizer(), v1.train.get_global_step()
        if replicas:
            optimizer = v1.train.SyncReplicasOptimizer(optimizer, replicas)
        spec = spec_of(logits_of(features), labels, mode, lambda x: optimizer.minimize(x, step))
        hooks = [optimizer.make_session_run_hook(True)] if replicas else []
        return spec._replace(training_hooks=hooks)

    return trial_of(model)


def test_sync_replicas_of_one_task_is_the_optimizer_inside_it(tmp_path):
    runs = [eh.train(with_adam(n), {"max_steps": 3}, run_dir=tmp_path / str(n)) for n in (0, 1)]
    assert largest_difference(*runs) == 0


def test_what_waits_for_a_cluster_is_refused(tmp_path):
    with pytest.raises(eh.UsageError, match="aggregates 2 gradients, but there is no cluster"):
        eh.train(with_adam(replicas=2), CONFIG, run_dir=tmp_path / "a")
    with pytest.raises(eh.UsageError, match="GlobalStepWaiterHook"):
        eh.train(trial_of(hooks=[v1.train.GlobalStepWaiterHook(3)]), CONFIG, run_dir=tmp_path / "b")


def test_a_queue_that_a_hook_fills_step_by_step_does_not_hang_a_resume(run_dir):
    class Fill(v1.train.SessionRunHook):
        def before_run(self, run_context):
            run_context.session.run("fill")

    def model(features, labels, mode):
        queue = tf.queue.FIFOQueue(1, tf.float32, [])
        queue.enqueue(1.0, name="fill")
        return spec_of(
            logits_of(features) * (queue.dequeue() if mode == TRAIN else 1), labels, mode
        )

    eh.train(trial_of(model, hooks=[Fill()]), {"max_steps": 3}, run_dir=run_dir)
    run = eh.train(trial_of(model, hooks=[Fill()]), {"max_steps": 6}, run_dir=run_dir)
    assert run.step == 6 and "through a queue" in run.inexact_resume_causes[0]
