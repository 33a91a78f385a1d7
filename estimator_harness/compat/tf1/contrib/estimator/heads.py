"""The heads that are those of the canned Estimators, with another loss or reduction."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import head

from estimator_harness.compat.tf_types import EstimatorSpec

v1 = tf.compat.v1
# The default of contrib's heads. The canned Estimators' heads, which they are made of, sum.
MEAN = v1.losses.Reduction.SUM_OVER_BATCH_SIZE


def binary_classification_head(
    weight_column: Any = None,
    thresholds: Any = None,
    label_vocabulary: Any = None,
    loss_reduction: str = MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._binary_logistic_head_with_sigmoid_cross_entropy_loss(
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name
    )


def multi_class_head(
    n_classes: int,
    weight_column: Any = None,
    label_vocabulary: Any = None,
    loss_reduction: str = MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._multi_class_head_with_softmax_cross_entropy_loss(
        n_classes, weight_column, label_vocabulary, loss_reduction, loss_fn, name
    )


def regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = MEAN,
    loss_fn: Any = None,
    inverse_link_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._regression_head(
        weight_column, label_dimension, loss_reduction, loss_fn, inverse_link_fn, name
    )


def poisson_regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = MEAN,
    compute_full_loss: bool = True,
    name: str | None = None,
) -> Any:
    def loss_fn(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_poisson_loss(labels, logits, compute_full_loss)

    return regression_head(weight_column, label_dimension, loss_reduction, loss_fn, tf.exp, name)


def logistic_regression_head(
    weight_column: Any = None, loss_reduction: str = MEAN, name: str | None = None
) -> Any:
    def loss_fn(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        labels = head._assert_range(labels, n_classes=2, message="Labels must be in [0, 1].")
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)

    return regression_head(weight_column, 1, loss_reduction, loss_fn, tf.sigmoid, name)


def training_spec(
    predictions: Any, loss: tf.Tensor, optimizer: Any, train_op_fn: Any
) -> EstimatorSpec:
    if (optimizer is None) == (train_op_fn is None):
        raise ValueError("To train, give the head either an optimizer or a train_op_fn.")
    if optimizer is not None:
        train_op_fn = functools.partial(optimizer.minimize, global_step=v1.train.get_global_step())
    train_op = head._append_update_ops(train_op_fn(loss))
    return v1.estimator.EstimatorSpec(v1.estimator.ModeKeys.TRAIN, predictions, loss, train_op)
