"""Checkpoints that are written while training goes on."""

import os
import resource
import threading

import numpy as np
import pytest
import s3_server
import tensorflow as tf
from models import AtStep, Flexible, logits_of, spec_of, trial_of, v1
from support import interrupt_self, largest_difference, saved_steps, wait_until, weights
from tensorflow.python.training import saver as saver_lib

import estimator_harness as eh
from estimator_harness.estimator.checkpointing.snapshot import LARGE_BYTES, Snapshot
from estimator_harness.storage.disk.checkpoints import DiskCheckpoints

CONFIG = {"max_steps": 9, "checkpoint_every": 4, "keep_latest": 1}


def count_everywhere(step):
    """Returns updates after which each kind of state holds the number of steps."""
    zeros = {"initializer": tf.zeros_initializer(), "trainable": False}
    large = v1.get_variable("large", [LARGE_BYTES // 4], **zeros)
    rows = v1.get_variable("rows", [3], **zeros)
    reference = v1.get_variable("reference", [3], use_resource=False, **zeros)
    parts = v1.get_variable("parts", [4], partitioner=v1.fixed_size_partitioner(2), **zeros)
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2, 4, name="dense")
    return tf.group(
        *(each.assign_add(tf.ones(each.shape)) for each in (large, reference, *parts)),
        rows.scatter_add(tf.IndexedSlices(tf.ones(3), [0, 1, 2])),
        table.insert(tf.constant([1], tf.int64), [step]),
    )


def large_model_fn(features, labels, mode):
    def minimize(loss):
        update = v1.train.AdamOptimizer(0.01).minimize(loss)
        return tf.group(update, count_everywhere(v1.train.get_global_step().assign_add(1)))

    return spec_of(logits_of(features), labels, mode, minimize)


class Large(Flexible):
    def minimize(self, loss):
        large = v1.get_variable("large", [LARGE_BYTES // 4], trainable=False)
        return tf.group(super().minimize(loss), large.assign_add(tf.ones(large.shape)))


@pytest.fixture
def gate(monkeypatch):
    """Holds a background write back until it is set."""
    gate, write, calls = threading.Event(), Snapshot.write, []

    def held(*arguments):
        calls.append(None)
        assert gate.wait(60), "training has waited for the write"
        write(*arguments)

    monkeypatch.setattr(Snapshot, "write", held)
    yield gate
    gate.set()
    assert calls, "no snapshot was taken"


def check_is_of_step(run_dir, step):
    DiskCheckpoints(run_dir).verify(step)
    saved = tf.train.load_checkpoint(DiskCheckpoints(run_dir).prefix(step)).get_tensor
    for name in ("large", "rows", "reference", "parts", "global_step"):
        assert set(np.unique(saved(name))) == {step}, name
    assert saved("dense-values").max() == step


def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(run_dir, gate):
    eh.train(trial_of(large_model_fn), {"max_steps": 2}, run_dir=run_dir)
    seen = []

    def look(_):
        seen.append(saved_steps(run_dir))
        gate.set()
        seen.append(tf.train.latest_checkpoint(str(run_dir)))
        check_is_of_step(run_dir, 4)
        seen.append(saved_steps(run_dir))

    trial = trial_of(large_model_fn, hooks=[AtStep(7, look)])
    run = eh.train(trial, {**CONFIG, "keep_best": 0}, run_dir=run_dir)
    assert seen == [[2], str(run_dir / "checkpoints/4/model.ckpt"), [4]]
    assert run.checkpoints == [9]


@pytest.mark.parametrize("is_in_bucket", [False, True])
def test_a_step_that_hangs_does_not_hold_the_checkpoint_up(is_in_bucket, run_dir, request):
    exists = os.path.exists
    if is_in_bucket:
        bucket = request.getfixturevalue("bucket")
        run_dir, exists = f"{bucket.url}/run", bucket.fs.exists
    manifest = f"{run_dir}/checkpoints/4/manifest.json"
    hook = AtStep(5, lambda _: wait_until(lambda: exists(manifest), seconds=60))
    assert eh.train(trial_of(large_model_fn, hooks=[hook]), CONFIG, run_dir=run_dir).step == 9


def test_a_saver_that_writes_more_is_left_to_do_so(run_dir):
    class Builder(saver_lib.BulkSaverBuilder):
        def save_op(self, prefix, saveables):
            return tf.group(super().save_op(prefix, saveables), tf.io.write_file(prefix + ".x", ""))

    def model_fn(features, labels, mode):
        spec = large_model_fn(features, labels, mode)
        return spec._replace(scaffold=v1.train.Scaffold(saver=v1.train.Saver(builder=Builder())))

    eh.train(trial_of(model_fn), {**CONFIG, "keep_latest": 9}, run_dir=run_dir)
    assert (run_dir / "checkpoints/4/model.ckpt.x").exists()


@pytest.mark.parametrize("ending", ["signal", "error", "unsound"])
def test_whatever_ends_the_run_waits_for_the_write(ending, tmp_path, gate):
    def end(context):
        threading.Timer(0.2, gate.set).start()
        if ending == "signal":
            return interrupt_self()
        if ending == "unsound":
            out = v1.trainable_variables()[-1]
            return out.load(np.full(out.shape, np.nan), context.session)
        raise ZeroDivisionError

    config, run_dir = {**CONFIG, "keep_latest": 9}, tmp_path / "run"
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError, eh.HarnessError)):
        eh.train(trial_of(large_model_fn, hooks=[AtStep(6, end)]), config, run_dir=run_dir)
    assert saved_steps(run_dir)[0] == 4
    check_is_of_step(run_dir, 4)
    if ending == "unsound":
        assert saved_steps(run_dir) == [4]
        resumed = eh.train(trial_of(large_model_fn), config, run_dir=run_dir)
        config["async_checkpoints"] = False
        waiting = eh.train(trial_of(large_model_fn), config, run_dir=tmp_path / "waiting")
        assert largest_difference(resumed, waiting) == 0


def test_a_failed_write_ends_the_run_and_the_older_checkpoint_stays(run_dir, gate):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (LARGE_BYTES // 2, limits[1]))
        gate.set()

    eh.train(trial_of(large_model_fn), {"max_steps": 2}, run_dir=run_dir)
    try:
        with pytest.raises(eh.RunError, match="disk is full"):
            eh.train(trial_of(large_model_fn, hooks=[AtStep(6, fill)]), CONFIG, run_dir=run_dir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(run_dir) == [2]
    check_is_of_step(run_dir, 2)


def test_hooks_and_listeners_find_the_weights_when_they_are_called(tmp_path):
    found = []

    class Hook(eh.RunHook):
        def on_checkpoint_end(self, checkpoint_dir):
            found.append(weights(os.path.join(checkpoint_dir, "model.ckpt"))["global_step"])

    class Listener(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            found.append(saved_steps(tmp_path / "listener")[-1])

    eh.train(trial_of(large_model_fn, hooks=[Hook()]), CONFIG, run_dir=tmp_path / "hook")
    trial = trial_of(large_model_fn, train_spec={"saving_listeners": [Listener()]})
    eh.train(trial, CONFIG, run_dir=tmp_path / "listener")
    assert found == [4, 8, 9] * 2


@pytest.mark.local
@pytest.mark.parametrize("is_in_bucket", [False, True])
def test_on_two_workers_each_checkpoint_is_that_of_a_run_that_waits(
    is_in_bucket, two_workers, tmp_path, request
):
    model = f"{__file__}:Large"
    config = {**CONFIG, "checkpoint_every": 2, "validate_every": 4, "keep_latest": 9}
    config |= {"hyperparameters": {"global_batch_size": 16}, "workers": 2}
    waiting = two_workers.train(model, {**config, "async_checkpoints": False}, tmp_path / "waiting")
    run_dir = tmp_path / "run"
    if is_in_bucket:
        bucket = request.getfixturevalue("bucket")
        assert two_workers.train(model, config, f"{bucket.url}/run", **bucket.variables).run
        s3_server.download(bucket, f"{bucket.url}/run", run_dir)
    else:
        assert two_workers.train(model, config, run_dir).run
    ours, theirs = DiskCheckpoints(run_dir), DiskCheckpoints(tmp_path / "waiting")
    assert ours.steps() == waiting.run.checkpoints == [2, 4, 6, 8, 9]
    for step in ours.steps():
        ours.verify(step)
        assert ours.state(step) == theirs.state(step)
        assert ours.checksums(step).keys() == theirs.checksums(step).keys()
        assert largest_difference(ours.prefix(step), theirs.prefix(step)) == 0
