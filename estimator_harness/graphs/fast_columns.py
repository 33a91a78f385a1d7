"""Makes feature columns build fewer ops, for the same variables, results and gradients.

    with fast_columns.active():
        spec = model_fn(...)

Each shortcut takes the arguments of a stock function, and returns None for any that it does not
recognize. None of them makes a random op, so every other op keeps its seed.
"""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import column_ops
from estimator_harness.compat.tf_types import FeatureColumn, Variable
from estimator_harness.graphs import column_ids, lookups
from estimator_harness.graphs.column_ids import ColumnIds


def active(is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    if not is_wanted:
        return contextlib.nullcontext()
    known = ColumnIds()
    return column_ops.taking_shortcuts(
        lookup=functools.partial(_lookup, known),
        sparse_reshape=_sparse_reshape,
        bucket_ids=functools.partial(_bucket_ids, known),
        indicator=functools.partial(_indicator, known),
        flatten=_flatten,
        sum_repeated=_sum_repeated,
        fraction_of_zeros=_fraction_of_zeros,
    )


def _is_matrix(sparse: Any) -> bool:
    return isinstance(sparse, tf.SparseTensor) and sparse.shape.rank == 2


def _lookup(
    known: ColumnIds,
    table: Variable,
    ids: Any,
    sparse_weights: Any = None,
    *,
    combiner: str,
    name: str,
    max_norm: Any = None,
) -> tf.Tensor | None:
    parts = column_ops.parts_of(table)
    weights = None if sparse_weights is None else sparse_weights.values
    if not parts or not _is_matrix(ids) or combiner not in lookups.COMBINERS:
        return None
    dtypes = {operand.dtype.base_dtype for operand in (*parts, weights) if operand is not None}
    if dtypes != {tf.float32} or not parts[0].shape.is_fully_defined():
        return None
    with tf.compat.v1.name_scope(name):
        batch = known.single(ids) if weights is None else None
        batch = batch or column_ids.filled(ids, weights, combiner)
        result = lookups.look_up(parts, batch, combiner, max_norm)
        # An op that never runs, for which TensorFlow works out as much of the shape as for stock.
        result.set_shape([tf.raw_ops.Fill(dims=ids.dense_shape, value=0).shape[0], None])
    return result


def _sparse_reshape(sparse: Any, shape: Any) -> tf.SparseTensor | None:
    """Skips a linear model's reshape to `[rows, -1]`, which changes nothing in a matrix."""
    is_list = isinstance(shape, list) and len(shape) == 2 and isinstance(shape[1], int)
    return sparse if is_list and shape[1] == -1 and _is_matrix(sparse) else None


def _bucket_ids(known: ColumnIds, column: FeatureColumn, buckets: tf.Tensor) -> Any:
    if tuple(column.source_column.shape) != (1,) or buckets.shape[1:] != [1]:
        return None
    return column_ops.without_weights(known.as_sparse(tf.reshape(buckets, [-1])))


def _indicator(known: ColumnIds, _: object, pair: Any, size: Any) -> tf.Tensor | None:
    is_plain = pair.weight_tensor is None and _is_matrix(pair.id_tensor)
    batch = known.single(pair.id_tensor) if is_plain else None
    if batch is None:
        return None
    nothing = tf.constant(-1, batch.ids.dtype)
    ids = batch.ids if batch.is_empty is None else tf.where(batch.is_empty, nothing, batch.ids)
    return tf.one_hot(ids, size)


def _flatten(_: object, column: FeatureColumn, tensor: Any) -> tf.Tensor | None:
    is_flat = isinstance(tensor, tf.Tensor) and tensor.shape.rank == 2
    is_flat = is_flat and tensor.shape.as_list()[1] == column.variable_shape.num_elements()
    # Not the feature itself, whose gradient would include that of its other uses.
    return tf.identity(tensor) if is_flat else None


def _sum_repeated(values: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Skips an optimizer's summing of repeated ids, if the ids come straight from a Unique."""
    source = tf.convert_to_tensor(indices)
    while source.op.type in ("Identity", "Reshape"):
        source = source.op.inputs[0]
    return (values, indices) if source.op.type == "Unique" and source.value_index == 0 else None


def _fraction_of_zeros(variables: Any) -> tf.Tensor | None:
    """Builds a linear model's summary without stock's two conditionals for each variable."""
    variables = tf.nest.flatten(variables)
    if not all(variable.shape.num_elements() for variable in variables):
        return None
    with tf.compat.v1.name_scope("zero_fraction"):
        size = sum(variable.shape.num_elements() for variable in variables)
        zeros = size - tf.add_n([tf.math.count_nonzero(variable) for variable in variables])
        return tf.cast(zeros, tf.float32) / float(size)
