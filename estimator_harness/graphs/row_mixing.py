"""Finds the ops that make one row's value depend on the other rows of its batch.

A slice has an unknown number of rows, so a tensor's rows lie along its first unknown dimension.
Where that guess is wrong, an op is taken to mix rows, which only costs speed.
"""

import re
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from estimator_harness.graphs import ancestry, random_ops
from estimator_harness.graphs.names import is_collective_op

# With the index of the input that has the data, and that of the one that has the axes.
_ALONG_AXES = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm"), (0, 1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Cumsum", "Cumprod", "CumulativeLogsumexp"), (0, 1)),
    "Split": (1, 0),
    "SplitV": (0, 2),
    "ReverseV2": (0, 1),
    "Roll": (0, 2),
}
_ALONG_LAST_AXIS = re.compile(r"(Log)?Softmax|TopKV2|NthElement|.*SoftmaxCrossEntropyWithLogits")
_BROADCASTING = re.compile(
    r"Add(V2)?|Sub|Mul(NoNan)?|(Real)?Div(NoNan)?|SquaredDifference|M(ax|in)imum|Pow|Xlogy"
    r"|SelectV2|(Less|Greater)(Equal)?|(Not)?Equal"
)
_INTO_BINS = re.compile(r".*Segment.*|.*ScatterNd.*|.*Bincount|HistogramFixedWidth")
_OPAQUE = re.compile(r"(Stateful)?PartitionedCall|(Eager)?PyFunc.*")
_REORDERING = frozenset({"ReverseV2", "Roll", "RandomShuffle"})
# The indices that come from these pick each row's own values.
_OWN_INDICES = re.compile(r"Where|Unique.*|Range|Sparse.*")
_OF_SHAPE = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_NORMALIZATION = re.compile(r"(?i)(^|/)moments(_\d+)?/")


class MixesRows(Exception):
    """The loss is no sum of what its rows give alone, or can't be shown to be."""

    def __init__(self, op: tf.Operation, deed: str = "works across the rows of a batch") -> None:
        super().__init__(f"the op '{op.name}' {deed}")


def has_rows(tensor: tf.Tensor) -> bool:
    return not tensor.shape.is_fully_defined()


def check(ops: set[tf.Operation], sources: Collection[tf.Operation]) -> Iterator[tf.Operation]:
    """Raises if a row's value may depend on other rows. Yields the batch normalizations."""
    normalizations = set(filter(_normalizes_batch, ops))
    statistics = {op for op in normalizations if op.type == "Mean"}
    of_shape = {op for op in ops if op.type in _OF_SHAPE}
    from_values = ancestry.fed_by(sources.__contains__, ops, stop_at=of_shape | statistics)
    from_counts = ancestry.fed_by(lambda op: _counts_rows(op, from_values), ops - from_values)
    for op in ancestry.in_order(ops - set(sources)):
        if op in normalizations:
            yield op
        elif op in from_values:
            _check_op(op, from_values, ops)
        elif op.type == "Cast" and op in from_counts and _is_one_float(op.outputs[0]):
            raise MixesRows(op, "puts the batch size into each row")


def _check_op(op: tf.Operation, from_values: set[tf.Operation], ops: set[tf.Operation]) -> None:
    rows = [each for each in op.inputs if each.op in from_values and has_rows(each)]
    if _OPAQUE.fullmatch(op.type) and not is_collective_op(op.name):
        raise MixesRows(op, "calls a function, which may work across the rows of a batch")
    # Whole numbers are mostly the indices of sparse tensors, which are cut and joined freely.
    if not (op.type in _REORDERING or any(each.dtype.is_floating for each in rows)):
        return
    if rows and (_mixes_one(op, rows, ops) or _mixes_several(op, rows)):
        raise MixesRows(op)
    result = op.outputs[0] if op.outputs else None
    if result is not None and (result.shape.rank or 0) > 1 and (result.shape[0] or 0) > 1:
        is_cut_up = op.type == "Reshape" and op.inputs[0].shape.rank and _axis(op.inputs[0]) == 0
        if is_cut_up or not has_rows(result):
            raise MixesRows(op, "has a fixed batch size")


def _mixes_one(op: tf.Operation, rows: list[tf.Tensor], ops: set[tf.Operation]) -> bool:
    """Whether it works along the rows of one tensor."""
    if op.type in _ALONG_AXES:
        data, axes = (op.inputs[index] for index in _ALONG_AXES[op.type])
        return not has_rows(op.outputs[0]) or _takes_axis(axes, data, _axis(data))
    if _ALONG_LAST_AXIS.fullmatch(op.type):
        return any(_axis(each) + 1 == each.shape.rank for each in rows)
    if _INTO_BINS.fullmatch(op.type):
        return not has_rows(op.outputs[0])
    if op.inputs[0] is not rows[0]:
        return False
    if op.type in ("GatherV2", "GatherNd"):
        return _gathers_other_rows(op, ops)
    if op.type == "StridedSlice":
        return not _keeps_axis(op, _axis(rows[0]))
    if op.type in ("Slice", "Pad", "PadV2", "MirrorPad"):
        offsets = tf.get_static_value(op.inputs[1])
        is_moved = offsets is not None and bool(np.any(offsets[_axis(rows[0])]))
        return is_moved or not has_rows(op.outputs[0])
    return op.type in ("L2Loss", "RandomShuffle")


def _mixes_several(op: tf.Operation, rows: list[tf.Tensor]) -> bool:
    """Whether it pairs each row of one tensor with the other rows of a second."""
    if _BROADCASTING.fullmatch(op.type):
        return len({_axis(each) - each.shape.rank for each in rows if each.shape.rank}) > 1
    if op.type == "MatMul" or op.type.startswith("BatchMatMul"):
        return len(rows) > 1 and any(_axis(each) + 2 >= (each.shape.rank or 3) for each in rows)
    if op.type == "Einsum":
        terms, result = op.get_attr("equation").decode().replace("...", ".").split("->")
        pairs = zip(terms.split(","), op.inputs, strict=True)
        labels = {
            "." if term.startswith(".") else term[_axis(each)]
            for term, each in pairs
            if any(each is row for row in rows)
        }
        return len(labels) > 1 or not labels <= set(result)
    if op.type == "ConcatV2" and len(rows) < len(op.inputs) - 1:  # Rows that no batch has given.
        return _takes_axis(op.inputs[-1], rows[0], _axis(rows[0]))
    return False


def _gathers_other_rows(op: tf.Operation, ops: set[tf.Operation]) -> bool:
    data, indices = op.inputs[:2]
    if op.type == "GatherV2" and not _takes_axis(op.inputs[2], data, _axis(data)):
        return False
    ends = {each for each in ops if _OWN_INDICES.fullmatch(each.type)}
    behind = ancestry.ancestors([indices], control=False, stop_at=ends)
    is_reordered = any(
        each.type in (*_REORDERING, "FloorMod", "Sub") or random_ops.is_random(each.type)
        for each in behind
        if op.type == "GatherV2" and (each.type != "Sub" or _reads_range(each))
    )
    return is_reordered or behind.isdisjoint(ends)


def _reads_range(op: tf.Operation) -> bool:
    return any(each.op.type == "Range" for each in op.inputs)


def _keeps_axis(op: tf.Operation, axis: int) -> bool:
    """Whether a StridedSlice has `:` for that axis of its input."""
    masks = {name: op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis")}
    length, rank = op.inputs[1].shape[0] or 0, op.inputs[0].shape.rank
    strides = tf.get_static_value(op.inputs[3])
    entries = [entry for entry in range(length) if not masks["new_axis"] >> entry & 1]
    for place, entry in enumerate(entries):
        if masks["ellipsis"] >> entry & 1:
            continue
        is_after_ellipsis = masks["ellipsis"] & ((1 << entry) - 1)
        if is_after_ellipsis and rank is None:
            continue
        if axis == (rank - len(entries) + place if is_after_ellipsis else place):
            is_open = (masks["begin"] & masks["end"]) >> entry & 1
            return bool(is_open) and strides is not None and strides[entry] == 1
    return True


def _axis(tensor: tf.Tensor) -> int:
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    return sizes.index(None) if None in sizes else 0


def _takes_axis(axes: tf.Tensor, data: tf.Tensor, axis: int) -> bool:
    values, rank = tf.get_static_value(axes), data.shape.rank
    wanted = (axis, axis - rank) if rank else (axis,)
    return values is not None and any(each in wanted for each in np.ravel(values))


def _is_one_float(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and not has_rows(tensor)


def _normalizes_batch(op: tf.Operation) -> bool:
    if op.type.startswith("FusedBatchNorm"):
        return bool(op.get_attr("is_training"))
    is_moment = op.type == "Mean" and bool(_NORMALIZATION.search(op.name))
    return is_moment and _takes_axis(op.inputs[1], op.inputs[0], _axis(op.inputs[0]))


def _counts_rows(op: tf.Operation, from_values: set[tf.Operation]) -> bool:
    if op.type == "Size":
        return op.inputs[0].op in from_values
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return False
    return np.ravel(tf.get_static_value(op.inputs[1])).tolist() == [0]
