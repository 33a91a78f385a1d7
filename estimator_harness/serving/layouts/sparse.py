"""Rules for the parsers, and for sparse and ragged ops, of which feature columns are made."""

import tensorflow as tf

from estimator_harness.serving import example_features
from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Axis,
    Count,
    Entries,
    Indices,
    Layout,
    Longest,
    Padded,
    Positions,
    RowSplits,
    Sizes,
)
from estimator_harness.serving.layouts.node import Node, require, table


def _sparse_tensor(axis: Axis) -> list[Layout]:
    """Returns the layouts of a sparse tensor that is as wide as its longest row."""
    return [Indices(axis, ROWS), Entries(axis), Sizes((Count(ROWS), Longest(axis)))]


def _axis_of_sparse(node: Node, indices: int, values: int, shape: int) -> Axis:
    """Demands that these inputs are a sparse tensor with a row for each of the batch's."""
    layout = node.of_kind(indices, Indices)
    require(layout.into == ROWS and node.sizes(shape)[:1] == (Count(ROWS),))
    return node.common_axis(layout.axis, node.of_kind(values, Entries).axis)


def _parse(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    require(node.layout(0) == Entries(ROWS) and node.rank(0) == 1)
    features = example_features.of_parser(node.op)
    require(features)
    layouts: dict[str, Layout] = {}
    for feature in features:
        if node.op in node.parsers:
            axis = Axis("feature", feature=feature.name)
        else:
            axis = Axis((node.op.name, feature.name))
        found: list[Layout]
        if feature.kind == "sparse":
            found = _sparse_tensor(axis)
        elif feature.kind == "ragged":
            found = [Entries(axis), RowSplits(axis)]
        else:
            found = [Padded(Longest(axis)) if feature.shape is None else Entries(ROWS)]
        layouts |= zip((tensor.name for tensor in feature.tensors), found, strict=True)
    return [layouts[tensor.name] for tensor in node.op.outputs]


def _split_strings(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    require(node.layout(0) == Entries(ROWS))
    return _sparse_tensor(Axis(node.op.name))


def _cross(node: Node) -> list[Layout]:
    count = node.op.get_attr("N")
    for index in range(count):
        _axis_of_sparse(node, index, count + index, 2 * count + index)
    dense = range(3 * count, len(node.inputs))
    require(all(node.layout(index) == Entries(ROWS) for index in dense))
    return _sparse_tensor(Axis(node.op.name))


def _where(node: Node) -> list[Layout]:
    # Named after the mask, since a weighted column finds its entries once for ids and for weights.
    return [Indices(Axis(("where", node.op.inputs[0].name)), node.of_kind(0, Entries).axis)]


def _unique(node: Node) -> list[Layout]:
    """Rows share the distinct values, so nothing but a gather leads back from those to rows."""
    distinct = Axis(node.op.name)
    return [Entries(distinct), Positions(node.of_kind(0, Entries).axis, distinct)]


def _reshape(node: Node) -> list[Layout]:
    indices = node.of_kind(0, Indices)
    before, after = node.sizes(1), node.sizes(2)
    require(indices.into == ROWS and before[:1] == after[:1] == (Count(ROWS),))
    if len(before) == len(after) == 2 and after[1] in (before[1], -1):
        return [indices, Sizes(before)]
    node.require_same(*before[1:], *after[1:])
    return [indices, Sizes((Count(ROWS), *(None for _ in after[1:])))]


def _fill_empty_rows(node: Node) -> list[Layout]:
    node.require_shared(3)
    axis = Axis(("filled", _axis_of_sparse(node, 0, 1, 2)), has_every_row=True)
    return [Indices(axis, ROWS), Entries(axis), Entries(ROWS)]


def _reorder(node: Node) -> list[Layout]:
    _axis_of_sparse(node, 0, 1, 2)
    return _sparse_tensor(Axis(node.op.name))[:2]


def _slice(node: Node) -> list[Layout]:
    _axis_of_sparse(node, 0, 1, 2)
    require(node.constant(3)[0] == 0 and node.counted_axis(2) == node.counted_axis(4))
    shape = Sizes((Count(ROWS), *(None for _ in node.sizes(4)[1:])))
    return [*_sparse_tensor(Axis(node.op.name))[:2], shape]


def _to_dense(node: Node) -> list[Layout]:
    _axis_of_sparse(node, 0, 2, 1)
    node.require_shared(3)
    _, *widths = node.sizes(1)
    if len(widths) == 1 and isinstance(widths[0], Longest):
        return [Padded(widths[0], tf.get_static_value(node.op.inputs[3]))]
    node.require_same(*widths)
    return [Entries(ROWS)]


def _ragged_to_dense(node: Node) -> list[Layout]:
    axis = node.of_kind(1, Entries).axis
    partition = node.op.get_attr("row_partition_types")
    if partition == [b"ROW_SPLITS"]:
        axis = node.common_axis(node.of_kind(3, RowSplits).axis, axis)
    else:
        require(partition == [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"])
        require(node.sizes(3) == (Count(ROWS),) and node.layout(4) == Positions(axis, ROWS))
    node.require_shared(2)
    shape = node.constant(0).tolist() if node.rank(0) else [-1, -1]
    require(len(shape) > 1 and shape[0] == -1)
    return [Padded(Longest(axis)) if shape[1] == -1 else Entries(ROWS)]


def _scatter(node: Node) -> list[Layout]:
    _axis_of_sparse(node, 0, 1, 2)
    return [Entries(node.counted_axis(2))]


def _by_segment(node: Node) -> list[Layout]:
    """Combines each row's entries."""
    ids = 2 if node.op.type.startswith("Sparse") else 1  # The sparse ones gather first.
    if ids == 1:
        axis = node.of_kind(0, Entries).axis
    elif node.is_shared(0):
        axis = node.of_kind(1, Entries).axis
    else:
        positions = node.of_kind(1, Positions)
        node.common_axis(positions.into, node.of_kind(0, Entries).axis)
        axis = positions.axis
    rows = node.of_kind(ids, Positions)
    require(rows.into == ROWS and node.rank(ids) == 1)
    node.common_axis(rows.axis, axis)
    if len(node.inputs) > ids + 1:
        require(node.sizes(ids + 1) == (Count(ROWS),))
    else:  # The result ends with the last row that has an entry.
        require(axis.has_every_row)
    return [Entries(ROWS)]


_BY_SEGMENT = """
    SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum
    SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum SparseSegmentMeanWithNumSegments
    SparseSegmentSqrtNWithNumSegments SparseSegmentSumWithNumSegments
    UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum
"""

RULES = table(
    {
        "ParseExample ParseExampleV2": _parse,
        "StringSplit StringSplitV2": _split_strings,
        "SparseCross": _cross,
        "Where": _where,
        "Unique": _unique,
        "SparseReshape": _reshape,
        "SparseFillEmptyRows": _fill_empty_rows,
        "SparseReorder": _reorder,
        "SparseSlice": _slice,
        "SparseToDense": _to_dense,
        "RaggedTensorToTensor": _ragged_to_dense,
        "ScatterNd": _scatter,
        _BY_SEGMENT: _by_segment,
    }
)
