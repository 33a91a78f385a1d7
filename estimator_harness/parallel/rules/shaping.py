"""Rules for ops that rearrange, cut, join and look up values."""

from collections.abc import Hashable

from estimator_harness.parallel.facts import NoRule, OpView
from estimator_harness.parallel.rules.signature import UNIT, Rule, Signature, axes, blanked, without
from estimator_harness.parallel.sizes import MINUS_ONE, ONE, ZERO


def _transpose(op: OpView) -> Signature:
    order = op.ints(1)
    return Signature({0: axes(len(order))}, [[axis % len(order) for axis in order]])


def _expand_dims(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    axis = op.axis(1, len(labels) + 1)
    return Signature({0: labels}, [[*labels[:axis], UNIT, *labels[axis:]]])


def _squeeze(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    dropped = {axis % len(labels) for axis in op.attribute("squeeze_dims")}
    if dropped:
        return Signature({0: labels}, [without(labels, dropped)])
    # It drops every axis of length 1, which in a slice may be that of the rows.
    if any(size.unknowns for size in op.dims(0)):
        raise NoRule
    dropped = {axis for axis, size in enumerate(op.dims(0)) if size == ONE}
    if not dropped:
        raise NoRule
    listed = op.node.op.node_def.attr["squeeze_dims"]
    listed.list.i.extend(sorted(dropped))
    return Signature({0: labels}, [without(labels, dropped)], attributes={"squeeze_dims": listed})


def _any_rank(op: OpView, count: int) -> int:
    ranks = [len(fact.dims) for fact in op.inputs[:count] if fact.dims is not None]
    if not ranks:
        raise NoRule
    return ranks[0]


def _concat(op: OpView) -> Signature:
    count = len(op.inputs) - 1
    rank = _any_rank(op, count)
    labels = blanked(axes(rank), [op.axis(count, rank)])
    return Signature(dict.fromkeys(range(count), labels), [labels])


def _pack(op: OpView) -> Signature:
    labels = axes(_any_rank(op, len(op.inputs)))
    axis = op.attribute("axis") % (len(labels) + 1)
    output = [*labels[:axis], None, *labels[axis:]]
    return Signature(dict.fromkeys(range(len(op.inputs)), labels), [output])


def _unpack(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    output = without(labels, [op.attribute("axis") % len(labels)])
    return Signature({0: labels}, [output] * len(op.node.outputs))


def _split(op: OpView) -> Signature:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    labels = blanked(axes(op.rank(value)), [op.axis(axis, op.rank(value))])
    return Signature({value: labels}, [labels] * len(op.node.outputs))


def _slice(op: OpView) -> Signature:
    dims = op.dims(0)
    if op.node.inputs[1].node.type == "ConcatOffset":  # The gradient of a concatenation.
        cut = [op.source(1)[0].axis(0, len(dims))]
    else:
        spans = enumerate(zip(op.sizes(1), op.sizes(2), dims, strict=True))
        cut = [
            axis
            for axis, (begin, size, length) in spans
            if begin != ZERO or size not in (MINUS_ONE, length)
        ]
    labels = blanked(axes(len(dims)), cut)
    return Signature({0: labels}, [labels], shapes={2: labels})


def _strided_labels(op: OpView, rank: int) -> tuple[list[Hashable], list[Hashable]]:
    """Returns the labels of the tensor that is sliced, and those of the result."""

    def has(mask: str, place: int) -> bool:
        return bool(op.attribute(f"{mask}_mask") >> place & 1)

    begins, strides = op.sizes(1), op.sizes(3)
    places = range(len(begins))
    indexed = sum(not (has("ellipsis", place) or has("new_axis", place)) for place in places)
    source: list[Hashable] = []
    result: list[Hashable] = []
    for place, (begin, stride) in enumerate(zip(begins, strides, strict=True)):
        if has("ellipsis", place):
            skipped = range(len(source), len(source) + rank - indexed)
            source += skipped
            result += skipped
        elif has("new_axis", place):
            result.append(UNIT)
        elif has("shrink_axis", place):
            source.append(None)
        else:
            is_all = (has("begin", place) or begin == ZERO) and has("end", place) and stride == ONE
            source.append(len(source) if is_all else None)
            result.append(source[-1])
    rest = range(len(source), rank)
    return [*source, *rest], [*result, *rest]


def _strided_slice(op: OpView) -> Signature:
    source, result = _strided_labels(op, op.rank(0))
    return Signature({0: source}, [result])


def _strided_slice_gradient(op: OpView) -> Signature:
    source, result = _strided_labels(op, len(op.sizes(0)))
    return Signature({4: result}, [source], shapes={0: source})


def _pad(op: OpView) -> Signature:
    labels = [axis if tuple(pad) == (ZERO, ZERO) else None for axis, pad in enumerate(op.array(1))]
    return Signature({0: labels}, [labels])


def _tile(op: OpView) -> Signature:
    labels = [axis if times == ONE else None for axis, times in enumerate(op.sizes(1))]
    return Signature({0: labels}, [labels])


def _broadcast_to(op: OpView) -> Signature:
    labels = axes(len(op.sizes(1)))
    source = labels[len(labels) - op.rank(0) :]
    return Signature({0: source}, [labels], shapes={1: labels}, broadcasts=True)


def _reverse(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [labels], uncut=[axis % len(labels) for axis in op.ints(1)])


def _reverse_sequence(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    lengths = [labels[op.attribute("batch_dim")]]
    return Signature({0: labels, 1: lengths}, [labels], uncut=[labels[op.attribute("seq_dim")]])


def _one_hot(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    axis = op.attribute("axis") % (len(labels) + 1)
    return Signature({0: labels}, [[*labels[:axis], None, *labels[axis:]]])


def _gather(op: OpView) -> Signature:
    is_variable = op.type == "ResourceGather"
    indices: list[Hashable] = [("index", axis) for axis in range(op.rank(1))]
    batch = 0 if op.type == "Gather" else op.attribute("batch_dims")
    if batch < 0 or (batch and is_variable):
        raise NoRule
    table = [*indices[:batch], *axes(len(op.held_dims(0) if is_variable else op.dims(0)))[batch:]]
    axis = op.axis(2, len(table)) if op.type == "GatherV2" else 0
    output = [*table[:axis], *indices[batch:], *table[axis + 1 :]]
    if is_variable:
        return Signature({1: indices}, [output])
    return Signature({0: blanked(table, [axis]), 1: indices}, [output])


def _gather_nd(op: OpView) -> Signature:
    depth = op.dims(1)[-1].number
    if depth is None:
        raise NoRule
    indices: list[Hashable] = [("index", axis) for axis in range(op.rank(1) - 1)]
    table = blanked(axes(op.rank(0)), range(depth))
    return Signature({0: table, 1: [*indices, None]}, [[*indices, *table[depth:]]])


def _unsorted_segment_sum(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    depth = op.rank(1)
    return Signature({0: labels, 1: labels[:depth]}, [[None, *labels[depth:]]], reduction="Sum")


def _scatter_nd(op: OpView) -> Signature:
    indices = axes(op.rank(0) - 1)
    updates = [*indices, *[None] * (op.rank(1) - len(indices))]
    output = [None] * len(op.sizes(2))
    return Signature({0: [*indices, None], 1: updates}, [output], reduction="Sum")


def _of_matrices(op: OpView) -> Signature:
    labels = axes(op.rank(0))
    return Signature({0: labels}, [labels], uncut=labels[-2:])


RULES: dict[str, Rule] = {
    "Transpose": _transpose,
    "ExpandDims": _expand_dims,
    "Squeeze": _squeeze,
    "ConcatV2": _concat,
    "Pack": _pack,
    "Unpack": _unpack,
    **dict.fromkeys(("Split", "SplitV"), _split),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad", "MirrorPadGrad"), _pad),
    "Tile": _tile,
    "BroadcastTo": _broadcast_to,
    "ReverseV2": _reverse,
    "ReverseSequence": _reverse_sequence,
    "OneHot": _one_hot,
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), _gather),
    "GatherNd": _gather_nd,
    "UnsortedSegmentSum": _unsorted_segment_sum,
    "ScatterNd": _scatter_nd,
    **dict.fromkeys(("MatrixBandPart", "MatrixInverse", "Cholesky"), _of_matrices),
}
