"""Rules for ops that compute on dense tensors, and leave their first dimension alone."""

import numpy as np

from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Axis,
    Channels,
    Entries,
    Layout,
    Padded,
    Squeezed,
)
from estimator_harness.serving.layouts.node import Node, require, table

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Ceil CheckNumerics ClipByValue Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Exp
    Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod
    Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Relu Relu6 RightShift Rint Round
    Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference Sub
    Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike
    AsString DecodeBase64 EncodeBase64 StaticRegexFullMatch StaticRegexReplace StringJoin
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Substr
"""
# Their kernels take the first dimension of their first input for a batch.
_BATCH_FIRST = """
    AvgPool AvgPool3D BiasAdd Conv2D Conv3D DecodeCSV DecodeRaw DepthwiseConv2dNative LRN MaxPool
    MaxPool3D ResizeBicubic ResizeBilinear ResizeNearestNeighbor
"""


def elementwise(node: Node) -> list[Layout]:
    """Broadcasting must pair each entry with itself, or with what all entries share."""
    indices = range(len(node.inputs))
    varying = [index for index in indices if not node.is_shared(index)]
    require(varying)
    ranks = [tensor.shape.rank for tensor in node.op.inputs]
    if len(varying) == 1 and all(ranks[index] == 0 for index in indices if index not in varying):
        layout = node.layout(varying[0])
        require(isinstance(layout, Entries | Squeezed))
        return [layout]
    rank = max(map(node.rank, indices))
    for index in indices:
        if index in varying:
            require(ranks[index] == rank)
        else:
            require(ranks[index] < rank or node.op.inputs[index].shape[0] == 1)
    axes = [node.of_kind(index, Entries).axis for index in varying]
    return [Entries(node.common_axis(*axes))]


def _select(node: Node) -> list[Layout]:
    """Unlike other ops, it lines a vector of conditions up with the first dimension."""
    axes = [node.of_kind(index, Entries).axis for index in (1, 2)]
    if node.is_shared(0):
        require(node.rank(0) == 0)
    else:
        axes.append(node.of_kind(0, Entries).axis)
    return [Entries(node.common_axis(*axes))]


def _batch_first(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    return [node.of_kind(0, Entries)] * len(node.op.outputs)


def _batch_norm(node: Node) -> list[Layout]:
    if not node.op.get_attr("is_training"):
        return _batch_first(node)[:1]
    channels = node.of_kind(0, Channels)  # Each is normalized by its own statistics.
    require(node.op.get_attr("data_format") == b"NCHW")
    require(node.layout(1) == node.layout(2) == Entries(channels.axis))
    return [channels]


def _bincount(node: Node) -> list[Layout]:
    """It counts within each row of a matrix, but across a vector."""
    require(node.rank(0) == 2 and node.op.inputs[2].shape.num_elements() == 0)
    return _batch_first(node)


def _along_last_axis(node: Node) -> list[Layout]:
    require(node.rank(0) > 1)
    return _batch_first(node)


def _along_axes(node: Node) -> list[Layout]:
    require(node.rank(0) and np.all(node.constant(1) % node.rank(0)))
    return _batch_first(node)


def _sum(node: Node) -> list[Layout]:
    padded = node.inputs[0]
    if isinstance(padded, Padded) and padded.fill == 0:
        axes = node.constant(1).ravel() % node.rank(0)
        if 1 in axes and 0 not in axes:  # The padding adds nothing.
            return [Entries(ROWS)]
    return _along_axes(node)


def _one_hot(node: Node) -> list[Layout]:
    node.require_others_shared(0)
    axis = node.op.get_attr("axis")
    padded = node.inputs[0]
    require(axis != 0)
    if isinstance(padded, Padded) and padded.fill == -1 and axis == -1:  # An indicator column.
        return [Padded(padded.width, node.constant(3).item())]
    return [node.of_kind(0, Entries)]


def _table_lookup(node: Node) -> list[Layout]:
    node.require_others_shared(1)
    require(node.rank(2) == 0)
    return [node.of_kind(1, Entries)]


def _matmul(node: Node) -> list[Layout]:
    require(not node.op.get_attr("transpose_a"))
    return _batch_first(node)


def _batch_matmul(node: Node) -> list[Layout]:
    if max(node.rank(0), node.rank(1)) > 2:
        return elementwise(node)
    require(not node.op.get_attr("adj_x"))
    return _batch_first(node)


def _einsum(node: Node) -> list[Layout]:
    """The result's first label must come first in each batched operand, and nowhere else."""
    operands, result = node.op.get_attr("equation").decode().replace("...", ".").split("->")
    label = result[:1]
    axes: list[Axis] = []
    for index, term in enumerate(operands.split(",")):
        if node.is_shared(index):
            require(label not in term)
            continue
        require(term[:1] == label and term.count(label) == 1)
        if label == ".":  # It must stand for a dimension or more, and not be broadcast.
            require(node.rank(index) >= len(term) and not axes)
        axes.append(node.of_kind(index, Entries).axis)
    require(axes)
    return [Entries(node.common_axis(*axes))]


RULES = table(
    {
        _ELEMENTWISE: elementwise,
        _BATCH_FIRST: _batch_first,
        "Select": _select,
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _batch_norm,
        "LogSoftmax Softmax TopKV2": _along_last_axis,
        "All Any ArgMax ArgMin Cumprod Cumsum EuclideanNorm Max Mean Min Prod": _along_axes,
        "ReduceJoin ReverseV2": _along_axes,
        "Sum": _sum,
        "DenseBincount": _bincount,
        "OneHot": _one_hot,
        "LookupTableFindV2": _table_lookup,
        "MatMul": _matmul,
        "BatchMatMul BatchMatMulV2 BatchMatMulV3": _batch_matmul,
        "Einsum": _einsum,
    }
)
