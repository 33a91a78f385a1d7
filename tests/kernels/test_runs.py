"""The native kernels in a run: what it records, how it resumes, and its workers."""

from pathlib import Path

import models
import pytest
import support
import tensorflow as tf
from models import v1

import estimator_harness as eh
from estimator_harness.compat.private import sessions
from estimator_harness.estimator import quicker_call
from estimator_harness.kernels import library, twin


class Clicks(eh.EstimatorTrial):
    """Its optimizer is the one whose native bits are not TensorFlow's."""

    def build_estimator(self):
        def model_fn(features, labels, mode):
            ids = tf.feature_column.categorical_column_with_identity("id", 2000)
            column = tf.feature_column.embedding_column(ids, 16)
            rows = v1.feature_column.input_layer(features, [column])
            logits = tf.reduce_sum(tf.tanh(rows) * features["x"][:, :1], 1)
            optimizer, step = v1.train.AdagradOptimizer(0.1), v1.train.get_global_step()
            return models.spec_of(logits, labels, mode, lambda loss: optimizer.minimize(loss, step))

        return tf.estimator.Estimator(model_fn)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(models.batches)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(models.batches)


def train(folder, steps, **config):
    return eh.train(Clicks, {"max_steps": steps, **config}, run_dir=folder)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    return {on: train(folder / str(on), 20, native_kernels=on) for on in (True, False)}


def test_the_key_chooses_the_kernels_and_the_files_hold_stock_ops(straight):
    assert [run.kernels for run in straight.values()] == ["native", "TensorFlow's"]
    assert 0 < support.largest_difference(*straight.values()) < 1e-6
    files = [path for path in Path(straight[True].run_dir).rglob("*") if path.is_file()]
    assert not [path for path in files if b"HarnessAdagrad" in path.read_bytes()]


@pytest.mark.parametrize("began_native", [True, False])
def test_a_run_resumes_on_the_kernels_that_it_began_with(began_native, straight, tmp_path):
    train(tmp_path, 7, native_kernels=began_native)
    resumed = train(tmp_path, 20, native_kernels=True)
    assert support.largest_difference(resumed, straight[began_native]) == 0


def test_steps_on_the_calling_thread_have_the_same_bits(straight, tmp_path, monkeypatch):
    inline = []
    monkeypatch.setattr(quicker_call, "QuickerCall", lambda _, make: inline.append(0) or make())
    assert support.largest_difference(train(tmp_path, 20), straight[True]) == 0
    assert len(inline) == 2  # For the steps and for the validation.


def test_the_calling_thread_flushes_denormals_as_tensorflows_do():
    with tf.Graph().as_default(), v1.Session() as session:
        tiny = tf.Variable(1e-30)
        session.run(tiny.initializer)
        fetches = {"product": tiny * 1e-10}
        inline = sessions.fast_callable(session, fetches, is_inline=True)
        assert library.flushing_denormals(inline) == session.run(fetches) == {"product": 0}
        assert inline()["product"] > 0


def test_a_native_run_is_refused_where_they_are_missing(tmp_path, monkeypatch):
    train(tmp_path / "old", 3)
    monkeypatch.setattr(library, "cause_not_to_run", lambda: "They were not compiled.")
    monkeypatch.delattr(twin, "build")
    with pytest.raises(eh.UsageError, match=r"not compiled\. To go on .* native_kernels to false"):
        train(tmp_path / "old", 5)
    (cause,) = train(tmp_path / "old", 5, native_kernels=False).inexact_resume_causes
    assert cause == "it has left the native kernels at step 3"
    assert train(tmp_path / "new", 2).kernels == "TensorFlow's"


@pytest.mark.slow_unless_local
def test_two_workers_end_as_one(engine, straight, tmp_path):
    both = train(tmp_path, 20, workers=2, engine=engine, auto_wrap=True)
    assert both.kernels == "native"
    assert support.largest_difference(both, straight[True]) < 1e-6
