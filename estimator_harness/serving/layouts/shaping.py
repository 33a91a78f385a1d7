"""Rules for ops that reshape, cut, join or gather tensors."""

import math

import numpy as np

from estimator_harness.serving.layouts import dense
from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Axis,
    Channels,
    Count,
    Entries,
    Indices,
    Layout,
    Positions,
    Squeezed,
    TransposedIndices,
    repeated_rows,
)
from estimator_harness.serving.layouts.node import Node, NoRule, require, table


def _moved(node: Node, index: int = 0) -> Entries | Positions:
    """The layout of an input whose values only move within their entries."""
    layout = node.layout(index)
    if not isinstance(layout, Entries | Positions):
        raise NoRule
    return layout


def _on_axis(layout: Entries | Positions | Indices, axis: Axis) -> Layout:
    return Entries(axis) if isinstance(layout, Entries) else type(layout)(axis, layout.into)


def _identity(node: Node) -> list[Layout]:
    return list(node.inputs)


def _cast(node: Node) -> list[Layout]:
    if node.op.outputs[0].dtype.name in ("int32", "int64"):  # These hold any position or size.
        return _identity(node)
    return dense.elementwise(node)


def _only_column(node: Node) -> Entries | Positions:
    """Like `_moved`, but it also takes the indices of a vector, which are positions."""
    layout = node.inputs[0]
    if isinstance(layout, Indices) and node.op.inputs[0].shape[1:] == [1]:
        return Positions(layout.axis, layout.into)
    return _moved(node)


def _reshape(node: Node) -> list[Layout]:
    if isinstance(node.inputs[0], Channels):
        axis = node.counted_axis(1)
        require(axis.per_row)
        return [Entries(axis)]
    layout = _only_column(node)
    sizes = node.sizes(1)
    require(sizes)
    first, *rest = sizes
    if first == 1 and rest and isinstance(rest[0], Count):
        require(isinstance(layout, Entries) and layout.axis.per_row and rest[0].axis.per_row)
        node.require_same(*rest[1:])
        return [Channels(rest[0].axis)]
    node.require_same(*rest)
    if first == Count(layout.axis):
        return [layout]
    if isinstance(first, Count):
        require(layout.axis.per_row and first.axis.per_row)
        return [_on_axis(layout, first.axis)]
    if layout.axis.per_row and first is not None and first == node.fixed_batch_size:
        return [_on_axis(layout, ROWS)]
    known = [size for size in rest if isinstance(size, int) and size > 0]
    before = node.op.inputs[0].shape[1:].num_elements()
    after = math.prod(known)
    require(first == -1 and known == rest and before)
    if before == after:
        return [layout]
    per_row, remainder = divmod((layout.axis.per_row or 0) * before, after)
    require(per_row and not remainder)
    return [_on_axis(layout, repeated_rows(per_row))]


def _expand_dims(node: Node) -> list[Layout]:
    require(node.constant(1) % (node.rank(0) + 1))
    return [_moved(node)]


def _squeeze(node: Node) -> list[Layout]:
    if axes := node.op.get_attr("squeeze_dims"):
        require(all(axis % node.rank(0) for axis in axes))
        return [_only_column(node)]
    require(node.layout(0) == Entries(ROWS))
    return [Squeezed()]


def _transpose(node: Node) -> list[Layout]:
    layout = node.inputs[0]
    order = node.constant(1).tolist()
    if isinstance(layout, TransposedIndices) and order == [1, 0]:
        return [layout.indices]
    require(order[:1] == [0])
    return [_moved(node)]


def _tile(node: Node) -> list[Layout]:
    if not node.is_shared(0):
        layout = _moved(node)
        multiples = node.sizes(1)
        require(multiples[:1] == (1,))
        node.require_same(*multiples)
        return [layout]
    axis = node.counted_axis(1)
    length = node.op.inputs[0].shape[:1].num_elements()
    if length == 1:
        return [Entries(axis)]
    require(axis == ROWS and length)
    return [Entries(repeated_rows(length))]


def _fill(node: Node) -> list[Layout]:
    node.require_shared(1)
    return [Entries(node.counted_axis(0))]


def _range(node: Node) -> list[Layout]:
    require(node.constant(0) == 0 and node.constant(2) == 1)
    axis = node.counted_axis(1)
    return [Positions(axis, axis)]


def _pad(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    require(not node.constant(1)[0].any())
    return [node.of_kind(0, Entries)]


def _concat(node: Node) -> list[Layout]:
    first = node.layout(0)
    count = len(node.inputs) - 1
    require(node.constant(count) % node.rank(0))
    axes = [node.of_kind(index, Entries).axis for index in range(1, count)]
    if not isinstance(first, Entries | Indices):
        raise NoRule
    node.common_axis(first.axis, *axes)
    return [first]


def _pack(node: Node) -> list[Layout]:
    first = _moved(node)
    dimension = node.op.get_attr("axis") % (node.rank(0) + 1)
    axes = [node.of_kind(index, Entries).axis for index in range(1, len(node.inputs))]
    node.common_axis(first.axis, *axes)
    if isinstance(first, Positions):
        require(node.rank(0) == 1)
        indices = Indices(first.axis, first.into)
        return [indices if dimension else TransposedIndices(indices)]
    require(dimension)
    return [first]


def _unpack(node: Node) -> list[Layout]:
    require(node.op.get_attr("axis") % node.rank(0))
    return [_moved(node)] * len(node.op.outputs)


def _split(node: Node) -> list[Layout]:
    data, axis = (1, 0) if node.op.type == "Split" else (0, 2)
    node.require_others_shared(data)
    require(node.constant(axis) % node.rank(data))
    return [_moved(node, data)] * len(node.op.outputs)


def _slice(node: Node) -> list[Layout]:
    layout = _moved(node)
    begin, size = node.sizes(1), node.sizes(2)
    require(begin[0] == 0 and size[0] in (-1, Count(layout.axis)))
    node.require_same(*begin[1:], *size[1:])
    return [layout]


def _strided_slice(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    strides = node.constant(3)

    def has(mask: str, place: int) -> bool:
        return bool(node.op.get_attr(f"{mask}_mask") >> place & 1)

    if has("ellipsis", 0):  # It must stand for the first dimension at least.
        named = sum(not has("new_axis", place) for place in range(1, len(strides)))
        require(named < node.rank(0))
    else:
        require(has("begin", 0) and has("end", 0) and strides[0] == 1)
        require(not has("new_axis", 0) and not has("shrink_axis", 0))
    layout = node.layout(0)
    if not isinstance(layout, Indices):
        return [_moved(node)]
    require(len(strides) == 2 and strides[1] == 1)
    require(not node.op.get_attr("ellipsis_mask") and not node.op.get_attr("new_axis_mask"))
    begin = 0 if has("begin", 1) else node.constant(1)[1]
    require(begin >= 0)
    if begin > 0:
        return [Entries(layout.axis)]
    if has("shrink_axis", 1):
        return [Positions(layout.axis, layout.into)]
    require(node.op.outputs[0].shape[1:].num_elements())
    return [layout]


def _gather(node: Node) -> list[Layout]:
    has_axis = node.op.type == "GatherV2"
    dimension = node.constant(2) if has_axis else np.array(0)
    if dimension < 0:
        dimension = dimension + node.rank(0)
    if node.op.type != "Gather" and (batch_dims := node.op.get_attr("batch_dims")):
        require(has_axis and 0 < batch_dims <= dimension)
        axes = [node.of_kind(index, Entries).axis for index in (0, 1)]
        return [Entries(node.common_axis(*axes))]
    if dimension:
        node.require_shared(1)
        return [_moved(node)]
    if node.is_shared(0):  # An embedding's lookup.
        return [node.of_kind(1, Entries)]
    data = node.layout(0)
    positions = node.of_kind(1, Positions)
    if not isinstance(data, Entries | Positions | Indices):
        raise NoRule
    require(node.rank(1) == 1)
    node.common_axis(positions.into, data.axis)
    return [_on_axis(data, positions.axis)]


def _gather_nd(node: Node) -> list[Layout]:
    indices = node.of_kind(1, Indices)
    node.common_axis(indices.into, node.of_kind(0, Entries).axis)
    return [Entries(indices.axis)]


def _partition(node: Node) -> list[Layout]:
    """Splits ids among the parts of a partitioned variable."""
    data = _moved(node)
    count = len(node.op.outputs)
    require(node.layout(1) == Entries(data.axis) and node.rank(1) == 1)
    whole = data.axis, node.op.inputs[1].name, count
    return [_on_axis(data, Axis((whole, part))) for part in range(count)]


def _stitch(node: Node) -> list[Layout]:
    """Undoes `_partition`, if it gets all parts, each with the positions that it came from."""
    count = len(node.inputs) // 2
    axis = node.of_kind(0, Positions).into
    partition = node.op.inputs[0].op
    require(partition.type == "DynamicPartition")
    for part in range(count):
        own = Axis(((axis, partition.inputs[1].name, count), part))
        require(node.layout(part) == Positions(own, axis) and node.rank(part) == 1)
        require(node.layout(count + part) == Entries(own))
    return [Entries(axis)]


RULES = table(
    {
        "EnsureShape Identity IdentityN PlaceholderWithDefault PreventGradient": _identity,
        "Snapshot StopGradient": _identity,
        "Cast": _cast,
        "Reshape": _reshape,
        "ExpandDims": _expand_dims,
        "Squeeze": _squeeze,
        "Transpose": _transpose,
        "Tile": _tile,
        "Fill": _fill,
        "Range": _range,
        "MirrorPad Pad PadV2": _pad,
        "ConcatV2": _concat,
        "Pack": _pack,
        "Unpack": _unpack,
        "Split SplitV": _split,
        "Slice": _slice,
        "StridedSlice": _strided_slice,
        "Gather GatherV2 ResourceGather": _gather,
        "GatherNd": _gather_nd,
        "DynamicPartition": _partition,
        "DynamicStitch ParallelDynamicStitch": _stitch,
    }
)
