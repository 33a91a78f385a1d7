"""Classic mistakes get a warning, and their correct forms get none."""

import pytest
import tensorflow as tf
from models import adam, batches, logits_of, spec_of, trial_of, v1

import estimator_harness as eh
from estimator_harness.estimator.checks import mistakes
from estimator_harness.graphs import ancestry


def v1_batch_norm(x, labels, is_right):
    x = v1.layers.batch_normalization(x, training=True)
    return tf.reduce_mean(x**2), v1.get_collection(v1.GraphKeys.UPDATE_OPS) * is_right


def keras_batch_norm(x, labels, is_right):
    layer = tf.keras.layers.BatchNormalization()
    return tf.reduce_mean(layer(x, training=True) ** 2), layer.updates * is_right


def moving_average(x, labels, is_right):
    update = tf.train.ExponentialMovingAverage(0.9).apply(v1.trainable_variables())
    return tf.reduce_mean(x**2), [update] * is_right


def regularizer(x, labels, is_right):
    x = x * v1.get_variable("scale", [], regularizer=tf.nn.l2_loss)
    return tf.reduce_mean(x) + (v1.losses.get_regularization_loss() if is_right else 0), []


def softmax_twice(x, labels, is_right):
    logits = x if is_right else tf.nn.softmax(x)
    return v1.losses.sparse_softmax_cross_entropy(tf.cast(labels, tf.int32), logits), []


def column_against_row(x, labels, is_right):
    return tf.reduce_mean(((x[:, 0] if is_right else x[:, :1]) - labels) ** 2), []


@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (v1_batch_norm, "never runs, so 'batch_normalization/moving_mean', like 1 more, will"),
        (keras_batch_norm, "moving_mean"),
        (moving_average, "w/ExponentialMovingAverage"),
        (regularizer, "get_regularization_loss"),
        (softmax_twice, "gets the result of a softmax"),
        (column_against_row, "every prediction with every label"),
    ],
)
def test_a_mistake_in_training(build, warning):
    def warnings(is_right):
        with tf.Graph().as_default():
            v1.train.create_global_step()
            features, labels = v1.data.make_one_shot_iterator(batches()).get_next()
            loss, updates = build(features["x"] @ v1.get_variable("w", [4, 2]), labels, is_right)
            ops = ancestry.ancestors([adam(loss), loss, tf.group(updates)])
            return list(mistakes.in_training(loss, ops, has_hooks=False))

    assert warnings(is_right=True) == []
    (found,) = warnings(is_right=False)
    assert warning in found


@pytest.mark.parametrize("is_right", [True, False])
def test_a_run_warns_of_updates_that_no_hook_runs_and_of_dropout(is_right, run_dir, capsys):
    class Updating(v1.train.SessionRunHook):
        def before_run(self, run_context):
            return v1.train.SessionRunArgs(v1.get_collection(v1.GraphKeys.UPDATE_OPS) * is_right)

    def model(features, labels, mode):
        rate = tf.constant(0.0 if is_right else 0.5)
        return spec_of(tf.nn.dropout(logits_of(features, batch_norm=True), rate), labels, mode)

    eh.train(trial_of(model, hooks=[Updating()]), {"max_steps": 2}, run_dir=run_dir)
    said = capsys.readouterr().err
    assert said.count("never runs") == said.count("Dropout is on in validation") == (not is_right)
