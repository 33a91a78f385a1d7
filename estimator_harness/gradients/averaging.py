"""Turns the gradients of one share of a batch into those of the global batch."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import internals
from estimator_harness.errors import UsageError

# A dense tensor, or IndexedSlices.
Gradient = Any


def parts_of(gradient: Gradient) -> list[tf.Tensor]:
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [gradient]


def divided(gradient: Gradient, divisor: Any) -> Gradient:
    values, *indices = parts_of(gradient)
    values = values / tf.cast(divisor, values.dtype)
    return (
        tf.IndexedSlices(values, tf.identity(indices[0]), gradient.dense_shape)
        if indices
        else values
    )


class Accumulator:
    """A step of several batches needs no branch in the graph.

    The loop runs `keep_ops` on all batches but the last, and the model's train_op on that one.
    """

    def __init__(self) -> None:
        self.variables: list[tf.Variable] = []
        self.keep_ops: list[tf.Operation] = []

    def total(self, gradient: Gradient) -> Gradient:
        """Adds the step's earlier batches to `gradient`."""
        if internals.is_in_control_flow():
            raise UsageError(
                "accumulate_steps can't reach gradients inside a tf.cond, a loop or a tf.function. "
                "Take them outside it, with context.gradients."
            )
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        totals = [self._total_of_part(part, is_sparse) for part in parts_of(gradient)]
        return tf.IndexedSlices(*totals, gradient.dense_shape) if is_sparse else totals[0]

    def _total_of_part(self, part: tf.Tensor, is_sparse: bool) -> tf.Tensor:
        with tf.init_scope():
            # Of no fixed shape: a gradient's may be unknown, and sparse rows pile up.
            empty = tf.zeros([0] if is_sparse else [], part.dtype)
            store = tf.compat.v1.Variable(
                empty, False, collections=[], use_resource=True, shape=tf.TensorShape(None)
            )
        if is_sparse:
            flat = tf.concat([store.read_value(), tf.reshape(part, [-1])], 0)
            total = tf.reshape(flat, tf.concat([[-1], tf.shape(part)[1:]], 0))
            total.set_shape(tf.TensorShape([None]).concatenate(part.shape[1:]))
        else:
            flat = total = tf.ensure_shape(store.read_value() + part, part.shape)
        self.variables.append(store)
        self.keep_ops.append(store.assign(flat, read_value=False))
        return total

    def clear(self) -> tf.Operation:
        """An op of its own, so that a hook can fetch a total in mid-step and change nothing."""
        return tf.group(
            [each.assign(each.initial_value, read_value=False) for each in self.variables]
        )


def sum_over_workers(
    gradients: Sequence[Gradient], collective: Collective, *, compress: bool
) -> list[Gradient]:
    def outgoing(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.float16) if compress else tensor

    sums = list(gradients)
    sparse, dense = {}, collections.defaultdict(list)
    for index, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            sparse[index] = gradient
        else:
            dense[gradient.dtype].append(index)
    parts = [part for each in sparse.values() for part in (outgoing(each.values), each.indices)]
    joined = iter(collective.concat(parts))
    for index, gradient in sparse.items():
        values = tf.cast(next(joined), gradient.dtype)
        sums[index] = tf.IndexedSlices(values, next(joined), gradient.dense_shape)
    for dtype, group in dense.items():  # One round for all, since latency rules.
        flat = [tf.reshape(gradients[index], [-1]) for index in group]
        fused = tf.cast(collective.sum(outgoing(tf.concat(flat, 0))), dtype)
        pieces = tf.split(fused, tf.stack([tf.size(each) for each in flat]), num=len(flat))
        for index, piece in zip(group, pieces, strict=True):
            sums[index] = tf.reshape(piece, tf.shape(gradients[index]))
            sums[index].set_shape(gradients[index].shape)
    return sums
