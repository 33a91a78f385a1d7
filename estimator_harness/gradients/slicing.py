"""One worker's rows of a batch that every worker has read."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs.row_draws import Rows

_BATCHED = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)


class BatchSlices:
    """Cuts each tensor of a batch along its first dimension.

    A batch with fewer rows than there are workers, or whose tensors differ in length, is not cut.
    Every worker then computes all of it, and rank 0's result counts alone.
    """

    def __init__(self, batch: Any, rank: int, workers: int, *, is_enabled: bool) -> None:
        parts = [each for each in tf.nest.flatten(batch) if _has_rows(each)]
        # Whether the model could have relied on a size that the slices don't have.
        self.had_fixed_size = any(each.shape.rank and each.shape[0] for each in parts)
        # Why no batch is cut, if none is.
        self.cause_not_to_cut: str | None = None
        # The ops that give the slices.
        self.ops: set[tf.Operation] = set()
        self._uneven_ops: set[tf.Operation] = set()
        with tf.name_scope("harness_slices"):
            # No constant, from which TensorFlow would infer shapes that `keep_whole` makes false.
            self._is_enabled = tf.compat.v1.placeholder_with_default(True, [])
            lengths = tf.stack([_length(each) for each in parts] or [tf.constant(0, tf.int64)])
            rows = tf.reduce_max(lengths)
            is_cut = self._is_enabled & (rows >= workers) & tf.equal(tf.reduce_min(lengths), rows)
            self._is_cut = is_cut
            self._begin = tf.where(is_cut, rows * rank // workers, 0 * rows)
            self._end = tf.where(is_cut, rows * (rank + 1) // workers, rows)
            self.rows = Rows(self._begin, self._end, rows, self.ops, self._uneven_ops)
            # How much this worker's rows count in a sum over the workers: 1 or 0.
            self.weight = tf.cast(is_cut | tf.constant(rank == 0), tf.float64)
            self.batch = tf.nest.map_structure(self._cut, batch) if is_enabled else batch
        if not is_enabled:
            self.keep_whole("the model can't be built without a fixed batch size")
        elif not parts:
            self.keep_whole("the input_fn returns no batch")

    def keep_whole(self, cause: str) -> None:
        """Leaves every batch uncut, for the ops that have been built already too."""
        if self.cause_not_to_cut is None:
            self.cause_not_to_cut = cause
            with internals.beside(self._is_enabled.op):
                internals.replace_input(self._is_enabled.op, 0, tf.constant(False))

    def _cut(self, value: Any) -> Any:
        if not _has_rows(value):
            return value
        if isinstance(value, tf.SparseTensor):
            piece = self._cut_sparse(value)
        elif value.shape.rank is None:  # It may turn out to be a scalar.
            piece = tf.cond(self._is_cut, lambda: value[self._begin : self._end], lambda: value)
        else:
            piece = value[self._begin : self._end]
        ops = [each.op for each in tf.nest.flatten(piece, expand_composites=True)]
        self.ops.update(ops)
        self._uneven_ops.update(() if isinstance(piece, tf.Tensor) else ops)
        return piece

    def _cut_sparse(self, value: tf.SparseTensor) -> tf.SparseTensor:
        row = value.indices[:, 0]
        is_own = (row >= self._begin) & (row < self._end)
        rank = value.shape.rank or tf.size(value.dense_shape)
        indices = tf.boolean_mask(value.indices, is_own)
        indices -= self._begin * tf.one_hot(0, rank, dtype=tf.int64)
        rows = tf.minimum(self._end, value.dense_shape[0]) - self._begin
        shape = tf.concat([[rows], value.dense_shape[1:]], 0)
        piece = tf.SparseTensor(indices, tf.boolean_mask(value.values, is_own), shape)
        if value.shape.rank:
            piece.set_shape([None, *value.shape[1:]])
        return piece


def _has_rows(value: Any) -> bool:
    is_data = isinstance(value, _BATCHED) and value.dtype not in (tf.resource, tf.variant)
    return is_data and value.shape.rank != 0


def _length(value: Any) -> tf.Tensor:
    """0 for a scalar."""
    if isinstance(value, tf.RaggedTensor):
        return value.nrows(tf.int64)
    return tf.concat([tf.shape(value, out_type=tf.int64), [0]], 0)[0]
