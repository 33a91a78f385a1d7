"""A categorical column's ids in the form that a lookup needs, with as few ops as the graph allows.

Stock lookups drop negative ids, and give each empty row the id 0, whose result they then set to
zero. That matters: row 0 of the table gets a zero gradient, on which Ftrl and momentum act.
"""

import dataclasses

import tensorflow as tf

from estimator_harness.compat.private import graph_edits

_HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
# What the stock columns apply to each value. None of them fails on one that marks a missing value.
_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "AsString", "LookupTableFindV2", "Add", "AddV2", *_HASHES}
    | {"NotEqual", "Less", "GreaterEqual", "LogicalOr", "SelectV2"}
)


@dataclasses.dataclass(frozen=True)
class FilledIds:
    """At least one id for each row, in the order of the rows."""

    ids: tf.Tensor
    # Each id's row, or None if each row has exactly one id.
    rows: tf.Tensor | None = None
    # Whether each row is empty, or None if no row can be.
    is_empty: tf.Tensor | None = None
    weights: tf.SparseTensor | None = None


class _Unrecognized(Exception):
    pass


class ColumnIds:
    def __init__(self) -> None:
        # The sparse tensors that are known to have one valid id in each row.
        self._one_per_row: set[tuple[str, ...]] = set()

    def as_sparse(self, ids: tf.Tensor) -> tf.SparseTensor:
        """Returns the sparse matrix of `ids`, which holds one valid id for each row."""
        count = tf.size(ids, out_type=tf.int64)
        indices = tf.pad(tf.expand_dims(tf.range(count), 1), [[0, 0], [0, 1]])
        sparse = tf.SparseTensor(indices, ids, tf.stack([count, 1]))
        self._one_per_row.add(_names(sparse))
        return sparse

    def single(self, sparse: tf.SparseTensor) -> FilledIds | None:
        """Returns one id for each row, or None unless the graph shows that no row has more."""
        if _names(sparse) in self._one_per_row or _is_cross_of_single_values(sparse):
            return FilledIds(sparse.values)
        try:
            dense, missing = _dense_source(sparse)
            values = tf.reshape(dense, [-1])
            ids = _for_each_row(sparse.values, sparse.indices, dense, values, {})
        except _Unrecognized:
            return None
        is_empty = tf.equal(values, missing)
        if not _is_never_negative(ids):
            is_empty = tf.logical_or(is_empty, ids < 0)
        ids = tf.raw_ops.Select(condition=is_empty, x=tf.raw_ops.ZerosLike(x=ids), y=ids)
        return FilledIds(ids, None, is_empty)


def filled(sparse: tf.SparseTensor, weights: tf.Tensor | None, combiner: str) -> FilledIds:
    """Returns the filled ids of any sparse matrix. `weights` has a value for each of its ids."""
    indices, ids = sparse.indices, sparse.values
    if weights is not None or not _is_never_negative(ids):
        is_valid = ids >= 0
        # As with stock, this also fails if the numbers of ids and weights differ.
        if weights is not None:
            is_valid &= tf.ones_like(weights, tf.bool) if combiner == "sum" else weights > 0
        kept = tf.reshape(tf.where(is_valid), [-1])
        indices, ids = tf.gather(indices, kept), tf.gather(ids, kept)
        weights = None if weights is None else tf.gather(weights, kept)

    def fill(values: tf.Tensor, default: int) -> tuple[tf.SparseTensor, tf.Tensor]:
        matrix = tf.SparseTensor(indices, values, sparse.dense_shape)
        return tf.sparse.fill_empty_rows(matrix, default)

    whole, is_empty = fill(ids, 0)
    whole_weights = None if weights is None else fill(weights, 1)[0]
    return FilledIds(whole.values, whole.indices[:, 0], is_empty, whole_weights)


def _names(sparse: tf.SparseTensor) -> tuple[str, ...]:
    return sparse.indices.name, sparse.values.name, sparse.dense_shape.name


def _is_never_negative(ids: tf.Tensor) -> bool:
    is_hashed_cross = ids.op.type == "SparseCross" and ids.op.get_attr("num_buckets") > 0
    return is_hashed_cross or ids.op.type in _HASHES


def _has_width_one(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 2 and tensor.shape.as_list()[1] == 1


def _is_cross_of_single_values(sparse: tf.SparseTensor) -> bool:
    """Whether it crosses dense columns of width 1. A cross drops no value of those, not even ""."""
    op = sparse.values.op
    if op.type != "SparseCross" or not (sparse.indices.op is sparse.dense_shape.op is op):
        return False
    is_dense = op.get_attr("N") == 0 and all(map(_has_width_one, op.inputs))
    return is_dense and _is_never_negative(sparse.values)


def _dense_source(sparse: tf.SparseTensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The one-column matrix that a sparse tensor was made of, and the value that was left out."""
    where = sparse.indices.op
    shape = sparse.dense_shape
    if where.type != "Where" or where.inputs[0].op.type != "NotEqual":
        raise _Unrecognized
    dense, missing = where.inputs[0].op.inputs
    if dense.shape.is_fully_defined():
        static = tf.get_static_value(shape)
        has_its_shape = static is not None and static.tolist() == dense.shape.as_list()
    else:
        has_its_shape = shape.op.type == "Shape" and shape.op.inputs[0] is dense
    if not (has_its_shape and _has_width_one(dense) and missing.shape.rank == 0):
        raise _Unrecognized
    return dense, missing


def _for_each_row(
    tensor: tf.Tensor,
    indices: tf.Tensor,
    dense: tf.Tensor,
    values: tf.Tensor,
    copies: dict[tf.Operation, tf.Tensor],
) -> tf.Tensor:
    """Repeats on all `values` what has been computed from those of `dense` at `indices`."""
    op = tensor.op

    def repeated(source: tf.Tensor) -> tf.Tensor:
        is_scalar = source.shape.rank == 0
        return source if is_scalar else _for_each_row(source, indices, dense, values, copies)

    if op.control_inputs:
        raise _Unrecognized
    if op.type == "GatherNd" and op.inputs[0] is dense and op.inputs[1] is indices:
        return values
    if op not in copies:
        if op.type == "Fill" and op.inputs[0].op.type == "Shape":
            copies[op] = tf.fill(tf.shape(repeated(op.inputs[0].op.inputs[0])), op.inputs[1])
        elif op.type in _ELEMENTWISE:
            copies[op] = graph_edits.copy_op(op, [*map(repeated, op.inputs)]).outputs[0]
            copies[op].set_shape(values.shape)
        else:
            raise _Unrecognized
    return copies[op]
