"""Rules for ops that compute shapes. They track which items depend on the batch."""

import math
from collections.abc import Sequence

from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Count,
    Entries,
    Indices,
    Layout,
    Padded,
    Positions,
    Size,
    Sizes,
    repeated_rows,
)
from estimator_harness.serving.layouts.node import Node, NoRule, require, table


def _shape_of(node: Node) -> tuple[Size, ...]:
    layout = node.inputs[0]
    rank = node.rank(0)
    static = node.op.inputs[0].shape.as_list()
    if isinstance(layout, Sizes):
        return (len(layout.items),) if rank else ()
    if isinstance(layout, Padded):
        return (Count(ROWS), layout.width, *static[2:])
    if not isinstance(layout, Entries | Positions | Indices):
        raise NoRule
    return (Count(layout.axis), *static[1:])


def _product(node: Node, sizes: Sequence[Size]) -> Size:
    if len(sizes) == 1:
        return sizes[0]
    numbers = [size for size in sizes if isinstance(size, int)]
    others = [size for size in sizes if not isinstance(size, int)]
    factor = math.prod(numbers)
    if len(others) == 1 and isinstance(others[0], Count):
        per_row = others[0].axis.per_row
        if per_row and factor > 0:
            return Count(repeated_rows(per_row * factor))
    node.require_same(*others)
    return None if others else factor


def _shape(node: Node) -> list[Layout]:
    return [Sizes(_shape_of(node))]


def _size(node: Node) -> list[Layout]:
    return [Sizes((_product(node, _shape_of(node)),))]


def _prod(node: Node) -> list[Layout]:
    require(node.rank(0) == 1 and node.constant(1).size == 1)
    return [Sizes((_product(node, node.sizes(0)),))]


def _mul(node: Node) -> list[Layout]:
    require(node.rank(0) == node.rank(1) == 0)
    return [Sizes((_product(node, node.sizes(0) + node.sizes(1)),))]


def _pack(node: Node) -> list[Layout]:
    require(node.rank(0) == 0)
    return [Sizes(tuple(node.sizes(index)[0] for index in range(len(node.inputs))))]


def _unpack(node: Node) -> list[Layout]:
    return [Sizes((size,)) for size in node.sizes(0)]


def _concat(node: Node) -> list[Layout]:
    parts = map(node.sizes, range(len(node.inputs) - 1))
    return [Sizes(tuple(size for part in parts for size in part))]


def _reshape(node: Node) -> list[Layout]:
    require(node.op.outputs[0].shape.rank in (0, 1))
    node.require_others_shared(0)
    return [Sizes(node.sizes(0))]


def _slice(node: Node) -> list[Layout]:
    require(node.rank(0) == 1)
    begin, size = node.constant(1).item(), node.constant(2).item()
    return [Sizes(node.sizes(0)[begin : None if size == -1 else begin + size])]


def _strided_slice(node: Node) -> list[Layout]:
    attribute = node.op.get_attr
    require(node.rank(0) == 1)
    require(not attribute("ellipsis_mask") and not attribute("new_axis_mask"))
    begin, end, stride = (node.constant(index).item() for index in (1, 2, 3))
    if attribute("shrink_axis_mask"):
        return [Sizes((node.sizes(0)[begin],))]
    begin = None if attribute("begin_mask") else begin
    end = None if attribute("end_mask") else end
    return [Sizes(node.sizes(0)[begin:end:stride])]


def _gather(node: Node) -> list[Layout]:
    sizes = node.sizes(0)
    places = node.constant(1)
    require(places.ndim <= 1 and all(0 <= place < len(sizes) for place in places.ravel()))
    return [Sizes(tuple(sizes[place] for place in places.ravel()))]


# For ops that measure a tensor.
RULES = table({"Shape": _shape, "Size": _size})
# For ops whose inputs are all sizes, or shared.
ARITHMETIC = table(
    {
        "Prod": _prod,
        "Mul": _mul,
        "Pack": _pack,
        "Unpack": _unpack,
        "ConcatV2": _concat,
        "ExpandDims Reshape Squeeze": _reshape,
        "Slice": _slice,
        "StridedSlice": _strided_slice,
        "GatherV2": _gather,
    }
)
