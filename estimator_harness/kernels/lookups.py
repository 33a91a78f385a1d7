"""The patterns of the kernels that prepare ids, look rows up and sum their gradients."""

import functools

import numpy as np
import tensorflow as tf

from estimator_harness.kernels import library
from estimator_harness.kernels.fusion import Fusion, Input, Match, Patterns, require

# The kernels whose work two columns on one feature can share.
ON_IDS = ("Hash", "Cross", "FillEmptyRows", "Unique")
# In the order of the kernels' option.
_COMBINERS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
_COMBINER_GRADIENTS = tuple(f"{name}Grad" for name in _COMBINERS)
_NO_COMBINER = -1
_NO_MASK = np.zeros(0, bool)
_NO_SEGMENTS = np.zeros(0, np.int64)
_NO_INTEGERS, _NO_STRINGS = np.zeros(0, np.int32), np.zeros(0, object)
_MAX_CROSSED = 4
_INTEGERS = (tf.int32, tf.int64)
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _hash(match: Match) -> Fusion:
    """Also covers the test for missing values that a hashed column makes of the same strings."""
    (strings,) = match.root.inputs
    require(strings.shape.rank == 1 and library.can_hash())

    def is_missing() -> tf.Tensor:
        equal = match.cover(strings.consumers(), "Equal")
        require(equal.inputs[0] is strings and match.constant(equal.inputs[1]) == b"")
        return equal.outputs[0]

    def feature() -> tf.Tensor:
        matrix, shape = match.operands(strings, "Reshape")
        vector, _ = match.operands(matrix, "ExpandDims")
        require(match.constant(shape) == [-1] and vector.shape.rank == 1)
        return vector

    outputs = [match.root.outputs[0], match.optional(is_missing)]
    buckets = np.array(match.root.get_attr("num_buckets"), np.int64)
    source = match.optional(feature)
    return match.fusion("Hash", [], [strings if source is None else source, buckets], outputs)


def _cross(match: Match) -> Fusion:
    op = match.root
    require(op.get_attr("N") == 0 and 0 < len(op.inputs) <= _MAX_CROSSED and library.can_hash())
    require(op.get_attr("hashed_output") and op.get_attr("num_buckets") > 0)

    def uncast(feature: tf.Tensor) -> tf.Tensor:
        (narrow,) = match.operands(feature, "Cast")
        require(narrow.dtype == tf.int32)
        return narrow

    inputs: list[Input] = [np.array([*map(op.get_attr, ("hash_key", "num_buckets"))], np.int64)]
    for feature in op.inputs:
        require(feature.shape.rank == 2 and feature.shape[1] == 1)
        if feature.dtype == tf.string:
            inputs += [_NO_INTEGERS, feature]
        else:
            narrow = match.optional(functools.partial(uncast, feature))
            inputs += [feature if narrow is None else narrow, _NO_STRINGS]
    inputs += [_NO_INTEGERS, _NO_STRINGS] * (_MAX_CROSSED - len(op.inputs))
    return match.fusion("Cross", [], inputs, [op.outputs[1]])


def _fill_empty_rows(match: Match) -> Fusion:
    """Starts at the slice that takes the rows' numbers from the filled indices."""
    require(_slice_of(match, match.root) == ([0, 0], [0, 1], [1, 1], 1, 1, 0, 0, 2))
    fill = match.take(match.root.inputs[0], "SparseFillEmptyRows")
    indices, ids, shape, default = fill.inputs
    require(ids.dtype in _INTEGERS and match.constant(default) == 0)
    outputs = [match.root.outputs[0], *fill.outputs[1:3]]
    return match.fusion("FillEmptyRows", [], [indices, ids, shape], outputs, origin=fill)


def _slice_of(match: Match, op: tf.Operation) -> tuple[object, ...]:
    return *map(match.constant, op.inputs[1:]), *map(op.get_attr, _SLICE_MASKS)


def _unique(match: Match) -> Fusion:
    (ids,) = match.root.inputs
    require(ids.dtype in _INTEGERS and match.root.get_attr("out_idx") == tf.int32)
    return match.fusion("Unique", [], _with_mask(match, ids), match.root.outputs)


def _masked(match: Match, select: tf.Operation) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and the mask of a Select that sets some rows to zero."""
    mask, zeros, values = select.inputs
    (model,) = match.operands(zeros, "ZerosLike")
    require(mask.shape.rank == 1 and model.dtype == values.dtype)
    # In a gradient, the zeros have the shape of the lookup's result.
    require(model is values or model.op.type in _COMBINERS)
    return values, mask


def _with_mask(match: Match, values: tf.Tensor) -> tuple[tf.Tensor, Input]:
    found = match.optional(lambda: _masked(match, match.take(values, "Select")))
    return found or (values, _NO_MASK)


def _table_and_ids(match: Match, gather: tf.Operation) -> tuple[tf.Tensor, tf.Tensor, Input]:
    """Also returns an empty table, from which TensorFlow infers the shape of the result."""
    table, ids = gather.inputs
    require(gather.get_attr("batch_dims") == 0)
    return table, ids, np.zeros([0, *match.variable_shape(table)[1:]], np.float32)


def _gather(match: Match, gather: tf.Operation, mask: Input) -> Fusion:
    table, ids, example = _table_and_ids(match, gather)

    def unmasked() -> tf.Tensor:
        values, same = _masked(match, match.take(ids, "Select"))
        require(same is mask)
        return values

    if mask is not _NO_MASK:
        ids = unmasked()
        require(ids.shape.rank == 1)
    return match.fusion("Gather", [table], [ids, mask, example], match.root.outputs, origin=gather)


def _combine(match: Match, combiner: tf.Operation, mask: Input) -> Fusion:
    rows, places, segments = combiner.inputs
    gather = match.take(rows, "ResourceGather")
    table, ids, example = _table_and_ids(match, gather)
    require(ids.shape.rank == places.shape.rank == segments.shape.rank == 1)
    (ids,) = match.optional(lambda: match.operands(ids, "Snapshot")) or (ids,)
    inputs = [ids, places, segments, mask, example]
    option = _COMBINERS.index(combiner.type)
    return match.fusion(
        "Combine", [table], inputs, match.root.outputs, option=option, origin=gather
    )


def _masked_lookup(match: Match) -> Fusion:
    values, mask = _masked(match, match.root)
    lookup = match.take(values, "ResourceGather", *_COMBINERS)
    return (_combine if lookup.type in _COMBINERS else _gather)(match, lookup, mask)


def _counted(match: Match, count: tf.Tensor) -> tf.Tensor:
    """The vector of ids whose length is `count`."""
    op = match.take(count, "Size", "StridedSlice")
    if op.type == "StridedSlice":
        require(_slice_of(match, op) == ([0], [1], [1], 0, 0, 0, 0, 1))
        op = match.take(op.inputs[0], "Shape")
    (ids,) = op.inputs
    require(ids.shape.rank == 1 and ids.dtype in _INTEGERS)
    return ids


def _sum_by_place(
    match: Match, gradient: tf.Tensor, inputs: list[Input], count: tf.Tensor, option: int
) -> Fusion:
    (sums,) = match.root.outputs
    require(sums.dtype == tf.float32 and sums.shape.rank and sums.shape[1:].is_fully_defined())
    example = np.zeros([0, *sums.shape[1:]], np.float32)
    gradient, start = match.optional(lambda: _before_split(match, gradient)) or (gradient, 0)
    inputs = [gradient, *inputs, _counted(match, count), example, np.array(start, np.int64)]
    return match.fusion("SumByPlace", [], inputs, [sums], option=option)


def _before_split(match: Match, part: tf.Tensor) -> tuple[tf.Tensor, int]:
    """The gradient of a concatenation of columns, and where this column starts in its rows."""
    require(part.op.type == "SplitV")
    split = match.take(part, "SplitV", output=part.value_index)
    whole = split.inputs[0]
    require(all(tensor.shape.rank == 2 and tensor.shape[1] for tensor in (whole, *split.outputs)))
    widths = [int(tensor.shape[1]) for tensor in split.outputs]
    require(sum(widths) == whole.shape[1])  # So it is the second axis that is split.
    return whole, sum(widths[: part.value_index])


def _sum_repeated(match: Match) -> Fusion:
    gradient, places, count = match.root.inputs
    require(places.shape.rank == 1 and places.dtype in _INTEGERS)

    def without_empty_rows() -> tuple[tf.Tensor, tf.Tensor]:
        mask, left_out, own = match.operands(places, "SelectV2")
        require(match.constant(left_out) == -1 and own.op.type == "Unique")
        # The same mask has chosen among the ids, so it does not broadcast.
        chosen = own.op.inputs[0].op
        require(chosen.type == "Select" and chosen.inputs[0] is mask and mask.shape.rank == 1)
        return own, mask

    places, mask = match.optional(without_empty_rows) or (places, _NO_MASK)
    return _sum_by_place(match, gradient, [places, _NO_SEGMENTS, mask], count, _NO_COMBINER)


def _combiner_gradient(match: Match) -> Fusion:
    gradient, places, segments, count = match.root.inputs
    require(places.shape.rank == segments.shape.rank == 1)
    gradient, mask = _with_mask(match, gradient)
    option = _COMBINER_GRADIENTS.index(match.root.type)
    return _sum_by_place(match, gradient, [places, segments, mask], count, option)


# By the type of the last op of each.
PATTERNS: Patterns = {
    "StringToHashBucketFast": _hash,
    "SparseCross": _cross,
    "StridedSlice": _fill_empty_rows,
    "Unique": _unique,
    "Select": _masked_lookup,
    "ResourceGather": lambda match: _gather(match, match.root, _NO_MASK),
    **dict.fromkeys(_COMBINERS, lambda match: _combine(match, match.root, _NO_MASK)),
    "UnsortedSegmentSum": _sum_repeated,
    **dict.fromkeys(_COMBINER_GRADIENTS, _combiner_gradient),
}
