"""Embedding lookups with the result and the gradient of `safe_embedding_lookup_sparse`.

The gradient has exactly stock's slices, with each id once and in stock's order, since clipping by a
global norm would see any other arrangement.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import column_ops
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Variable
from estimator_harness.graphs.column_ids import FilledIds

# Each combiner's op, and that of its gradient.
COMBINERS = {
    "sum": (tf.raw_ops.SparseSegmentSum, tf.raw_ops.SparseSegmentSumGrad),
    "mean": (tf.raw_ops.SparseSegmentMean, tf.raw_ops.SparseSegmentMeanGrad),
    "sqrtn": (tf.raw_ops.SparseSegmentSqrtN, tf.raw_ops.SparseSegmentSqrtNGrad),
}


def look_up(parts: list[Variable], batch: FilledIds, combiner: str, max_norm: Any) -> tf.Tensor:
    is_one_variable = len(parts) == 1 and type(parts[0]) is savers.ResourceVariable
    if not is_one_variable or max_norm is not None or batch.weights is not None:
        rows = tf.range(tf.size(batch.ids)) if batch.rows is None else batch.rows
        combined = column_ops.combine(
            parts, batch.ids, rows, batch.weights, combiner=combiner, max_norm=max_norm
        )
        return _zero_empty_rows(combined, batch, in_gradient=True)
    if batch.rows is None:
        return _zero_empty_rows(_one_per_row(parts[0], batch), batch, in_gradient=False)
    return _zero_empty_rows(_combined(parts[0], batch, combiner), batch, in_gradient=True)


def _one_per_row(table: Variable, batch: FilledIds) -> tf.Tensor:
    def slices(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids, places = tf.unique(batch.ids)
        if batch.is_empty is not None:  # The sum leaves a negative place out.
            places = tf.where(batch.is_empty, -1, places)
        return tf.math.unsorted_segment_sum(gradient, places, tf.size(ids)), ids

    return _gather(table, batch.ids, slices)


def _combined(table: Variable, batch: FilledIds, combiner: str) -> tf.Tensor:
    forward, backward = COMBINERS[combiner]
    ids, places = tf.unique(batch.ids)
    # Given a gather of a Unique, TensorFlow's optimizer would copy the whole table at each step.
    rows = _gather(table, tf.raw_ops.Snapshot(input=ids), lambda gradient: (gradient, ids))
    combined = forward(data=rows, indices=places, segment_ids=batch.rows)

    def gradient(_: tf.Operation, of_combined: Any) -> tuple[Any, ...]:
        of_rows = backward(
            grad=of_combined, indices=places, segment_ids=batch.rows, output_dim0=tf.size(ids)
        )
        return of_rows, None, None

    column_ops.set_gradient(combined.op, gradient)
    return combined


def _gather(
    table: Variable, ids: tf.Tensor, slices: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> tf.Tensor:
    """Gathers rows. `slices` turns their gradient into the values and indices of the table's."""
    rows = tf.raw_ops.ResourceGather(resource=table.handle, indices=ids, dtype=table.dtype)
    rows.set_shape(ids.shape.concatenate(table.shape[1:]))

    def gradient(_: tf.Operation, of_rows: Any) -> tuple[Any, ...]:
        values, indices = slices(tf.convert_to_tensor(of_rows))
        values.set_shape([None, *table.shape[1:]])
        return tf.IndexedSlices(values, indices, tf.constant(table.shape.as_list())), None

    column_ops.set_gradient(rows.op, gradient)
    return rows


def _zero_empty_rows(values: tf.Tensor, batch: FilledIds, *, in_gradient: bool) -> tf.Tensor:
    if batch.is_empty is None:
        return values
    zeros = tf.raw_ops.ZerosLike(x=values)

    def zeroed(tensor: Any) -> tf.Tensor:
        return tf.raw_ops.Select(condition=batch.is_empty, x=zeros, y=tf.convert_to_tensor(tensor))

    result = zeroed(values)
    column_ops.set_gradient(
        result.op, lambda _, gradient: (None, None, zeroed(gradient) if in_gradient else gradient)
    )
    return result
