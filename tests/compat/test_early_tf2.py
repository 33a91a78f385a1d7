"""Scripts for TensorFlow 2.0 to 2.14. test_old_tensorflows.py holds their meaning to a real 2.1."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from support import COMMAND, run_process

from estimator_harness import UsageError
from estimator_harness.compat.early_tf2 import mode

optimizers = tf.keras.optimizers


@pytest.fixture
def names():
    with mode.enabled():
        yield tf.keras.mixed_precision.experimental


def test_the_names_go_with_the_script():
    with mode.enabled():
        assert type(optimizers.SGD(lr=0.5)) is optimizers.legacy.SGD
    assert type(optimizers.SGD(lr=0.5)) is optimizers.SGD
    assert not hasattr(tf.keras.mixed_precision, "experimental")
    assert not hasattr(optimizers.SGD, "get_updates")


def test_an_optimizer_stays_current_where_that_works(names):
    weight, eager = tf.Variable(1.0), optimizers.SGD(0.25)
    eager.minimize(lambda: weight**2, [weight])
    tf.function(lambda: eager.apply_gradients([(1.0, weight)]))()
    with tf.Graph().as_default():
        decaying = optimizers.SGD(weight_decay=0.1)
    assert (type(eager), type(decaying), weight.numpy()) == (optimizers.SGD, optimizers.SGD, 0.25)


def test_a_later_rate_and_a_loss_scale_are_carried_over(names):
    inner = optimizers.SGD(0.5)
    inner.learning_rate = 0.25
    scaler = tf.keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.Variable(1.0)
        step = scaler.minimize(lambda: weight**2, [weight])
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(step)
        assert session.run([weight, scaler.loss_scale]) == [0.5, 8]


def decaying_model(make, folder):
    def model_fn(features, mode):
        weight, optimizer = tf.Variable(1.0, name="weight"), make()
        optimizer.iterations = tf.compat.v1.train.get_global_step()
        step = tf.group(optimizer.apply_gradients([(features * weight, weight)]))
        return tf.estimator.EstimatorSpec(mode, loss=weight + 0, train_op=step)

    estimator = tf.estimator.Estimator(model_fn, str(folder))
    estimator.train(lambda: tf.data.Dataset.from_tensors(2.0).repeat(), steps=3)
    return estimator.get_variable_value("weight")


def trained_eagerly(optimizer):
    weight = tf.Variable(1.0)
    for _ in range(3):
        optimizer.apply_gradients([(2.0 * weight, weight)])
    return pytest.approx(weight.numpy(), rel=1e-5)


def test_a_current_optimizer_updates_the_weights_in_a_model_fn(names, tmp_path):
    make = functools.partial(optimizers.AdamW, 0.1, weight_decay=0.5)
    assert decaying_model(make, tmp_path) == trained_eagerly(make())


def test_a_checkpoint_of_a_current_optimizer_is_continued(tmp_path):
    make = functools.partial(optimizers.SGD, 0.1, momentum=0.5)
    assert decaying_model(make, tmp_path) == 1  # In stock, it only counts the steps.
    with mode.enabled():
        assert decaying_model(make, tmp_path) == trained_eagerly(make())


def used_already():
    optimizer = optimizers.Adam()
    optimizer.build([tf.Variable(1.0)])
    return optimizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (optimizers.AdamW, "there was no such class then"),
        (lambda: optimizers.Adam(weight_decay=0.1), "had no `weight_decay`"),
        (lambda: optimizers.Adam(lr=0.1, use_ema=True), "arguments of both"),
        (used_already, "already made its variables"),
    ],
)
def test_an_optimizer_that_cannot_become_the_former_one_is_refused(make, reason, names):
    with pytest.raises(UsageError, match=reason):
        make().get_updates(None, [])


def test_a_loss_scale_that_cannot_be_followed_is_refused(names):
    tripling = tf.mixed_precision.experimental.DynamicLossScale(multiplier=3)
    with pytest.raises(UsageError, match="whose multiplier is 2"):
        names.LossScaleOptimizer(optimizers.SGD(), tripling)


def test_autotuning_is_set_by_its_old_names(names):
    options = tf.data.Options()
    options.experimental_optimization.autotune = False
    options.experimental_optimization.autotune_cpu_budget = 3
    found = tf.data.Dataset.range(1).with_options(options).options().autotune
    assert (found.enabled, found.cpu_budget) == (False, 3)


def test_what_has_no_successor_names_the_way_forward(names):
    with pytest.raises(UsageError, match="GradientBoostedTreesLearner"):
        tf.estimator.BoostedTreesRegressor([], 1)
    with pytest.raises(UsageError, match="profiler"):
        tf.data.experimental.latency_stats("input")


SCRIPT = """
import tensorflow as tf
from tensorflow.keras.mixed_precision import experimental as mixed_precision

outside = tf.keras.optimizers.RMSprop(0.1, epsilon=0.5)

def model_fn(features, mode, params):
    weight = tf.Variable(1.0, name="weight")
    loss, optimizer = (weight * features - 6) ** 2, params["make"]()
    optimizer.iterations = tf.compat.v1.train.get_global_step()
    step = tf.group(optimizer.get_updates(loss, [weight]))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

def scaled():
    inner = tf.keras.optimizers.RMSprop(0.1, epsilon=0.5)
    return mixed_precision.LossScaleOptimizer(inner, tf.train.experimental.DynamicLossScale(4))

found = []
for name, make in (("outside", lambda: outside), ("scaled", scaled)):
    estimator = tf.estimator.Estimator(model_fn, name, params={"make": make})
    estimator.train(lambda: tf.data.Dataset.from_tensors(2.0).repeat(), steps=4)
    found.append(float(estimator.get_variable_value("weight")))
print(found)
"""


def test_a_managed_script_trains_with_the_former_formula(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run_process(*COMMAND, "exec", "--managed", "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    weight, squares = 1.0, 0.0
    for _ in range(4):
        gradient = 4 * (2 * weight - 6)
        squares = 0.9 * squares + 0.1 * gradient**2
        weight -= 0.1 * gradient / (np.sqrt(squares) + 0.5)  # Now epsilon is inside the root.
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx([weight] * 2, rel=1e-5)
