"""Follows the small integer tensors with which a graph computes its shapes and axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.parallel.facts import MAX_ELEMENTS, NoRule, OpView
from estimator_harness.parallel.sizes import MINUS_ONE, ONE, ZERO, Dims, Size, product

_Array = np.ndarray[Any, Any]
# For an op that is told its result's shape, the input that tells it.
_SHAPE_INPUTS = {
    **dict.fromkeys(("Fill", "StridedSliceGrad", "Conv2DBackpropInput", "AvgPoolGrad"), 0),
    **dict.fromkeys(("RandomUniform", "RandomStandardNormal", "TruncatedNormal"), 0),
    **dict.fromkeys(("StatelessRandomUniform", "StatelessRandomUniformV2"), 0),
    **dict.fromkeys(("StatelessRandomNormal", "StatelessRandomNormalV2"), 0),
    **dict.fromkeys(("BroadcastTo", "SparseToDense"), 1),
    "ScatterNd": 2,
}


def evaluate(op: OpView, index: int) -> _Array | None:
    """The Sizes in an output, with None for each that is unknown."""
    tensor = op.node.outputs[index].tensor
    if op.type not in _EVALUATORS or tensor.dtype not in (tf.int32, tf.int64):
        return None
    if (tensor.shape.num_elements() or 0) > MAX_ELEMENTS:
        return None
    try:
        result = _EVALUATORS[op.type](op)
    # The last two come from a mistake in a branch that never runs.
    except (NoRule, IndexError, ValueError):
        return None
    array = np.array(result[index] if op.type == "Unpack" else result, object)
    return array if array.size <= MAX_ELEMENTS else None


def result_dims(op: OpView) -> list[Size | None] | None:
    """The shape of an op's first output, if its inputs spell it out."""
    try:
        if op.type in _SHAPE_INPUTS:
            return list(op.sizes(_SHAPE_INPUTS[op.type]))
        if op.type == "Reshape":
            return _reshaped(op.inputs[0].dims, op.sizes(1))
        if op.type == "Tile":
            return [size * times for size, times in zip(op.dims(0), op.sizes(1), strict=True)]
        if op.type == "Range" and op.sizes(0) + op.sizes(2) == (ZERO, ONE):
            return list(op.sizes(1))
    except NoRule:
        pass
    return None


def _reshaped(dims: Dims | None, target: Dims) -> list[Size | None]:
    given = product(size for size in target if size != MINUS_ONE)
    rest = None if dims is None else product(dims).divided_by(given)
    return [rest if size == MINUS_ONE else size for size in target]


def _of_numbers(values: Any) -> _Array:
    values = np.asarray(values)
    return np.array([Size(int(value)) for value in values.flat], object).reshape(values.shape)


def _add(first: Size, second: Size) -> Size | None:
    if ZERO in (first, second):
        return second if first == ZERO else first
    if first.unknowns != second.unknowns:
        return None
    return Size(first.factor + second.factor) * Size(1, first.unknowns)


def _if_numbers(function: Callable[[int, int], int]) -> Callable[[Size, Size], Size | None]:
    def apply(first: Size, second: Size) -> Size | None:
        is_known = not (first.unknowns or second.unknowns)
        return Size(function(first.factor, second.factor)) if is_known else None

    return apply


def _divide(first: Size, second: Size) -> Size | None:
    if second == ZERO:
        return None
    return first.divided_by(second) or _if_numbers(int.__floordiv__)(first, second)


def _binary(function: Callable[[Size, Size], Size | None], op: OpView) -> Any:
    return np.frompyfunc(function, 2, 1)(op.array(0), op.array(1))


def _strided_slice(op: OpView) -> Any:
    def has(mask: str, place: int) -> bool:
        return bool(op.attribute(f"{mask}_mask") >> place & 1)

    index: list[Any] = []
    for place, (begin, end, stride) in enumerate(zip(*map(op.ints, (1, 2, 3)), strict=True)):
        if has("ellipsis", place):
            index.append(...)
        elif has("new_axis", place):
            index.append(None)
        elif has("shrink_axis", place):
            index.append(begin)
        else:
            start = None if has("begin", place) else begin
            stop = None if has("end", place) else end
            index.append(slice(start, stop, stride))
    return op.array(0)[tuple(index)]


def _slice(op: OpView) -> Any:
    spans = zip(op.ints(1), op.ints(2), strict=True)
    index = tuple(slice(begin, None if size < 0 else begin + size) for begin, size in spans)
    return op.array(0)[index]


def _stitch(op: OpView) -> Any:
    count = len(op.inputs) // 2
    found: dict[int, Size] = {}
    for index in range(count):
        found.update(zip(op.ints(index), op.sizes(count + index), strict=True))
    return [found.get(place) for place in range(max(found, default=-1) + 1)]


def _product(op: OpView) -> Any:
    if op.rank(0) != 1 or not op.ints(1):
        raise NoRule
    total = product(op.sizes(0))
    return [total] if op.attribute("keep_dims") else total


def _range(op: OpView) -> Any:
    values = range(*(op.ints(index)[0] for index in range(3)))
    if len(values) > MAX_ELEMENTS:
        raise NoRule
    return _of_numbers(values)


def _fill(op: OpView) -> Any:
    if np.prod(op.ints(0)) > MAX_ELEMENTS:
        raise NoRule
    return np.full(op.ints(0), op.sizes(1)[0], object)


def _concat(op: OpView) -> Any:
    last = len(op.inputs) - 1
    return np.concatenate([op.array(index) for index in range(last)], op.ints(last)[0])


def _gather(op: OpView) -> Any:
    if op.attribute("batch_dims"):
        raise NoRule
    return op.array(0).take(np.reshape(op.ints(1), op.array(1).shape).astype(int), op.ints(2)[0])


_BINARY: dict[str, Callable[[Size, Size], Size | None]] = {
    "Add": _add,
    "AddV2": _add,
    "Sub": lambda first, second: _add(first, second * MINUS_ONE),
    "Mul": Size.__mul__,
    "FloorDiv": _divide,
    "FloorMod": _if_numbers(lambda first, second: first % (second or 1)),
    "Maximum": _if_numbers(max),
    "Minimum": _if_numbers(min),
}
_EVALUATORS: dict[str, Callable[[OpView], Any]] = {
    **{name: functools.partial(_binary, function) for name, function in _BINARY.items()},
    **dict.fromkeys(("Identity", "Cast", "StopGradient", "Snapshot"), lambda op: op.array(0)),
    "Const": lambda op: _of_numbers(tf.make_ndarray(op.attribute("value"))),
    "Shape": lambda op: op.dims(0),
    "Rank": lambda op: Size(op.rank(0)),
    "Size": lambda op: product(op.dims(0)),
    "Pack": lambda op: np.stack([op.array(i) for i in range(len(op.inputs))], op.attribute("axis")),
    "Unpack": lambda op: np.moveaxis(op.array(0), op.attribute("axis"), 0),
    "ConcatV2": _concat,
    "Reshape": lambda op: op.array(0).reshape(op.ints(1)),
    "ExpandDims": lambda op: np.expand_dims(op.array(0), op.ints(1)[0]),
    "Squeeze": lambda op: op.array(0).squeeze(tuple(op.attribute("squeeze_dims")) or None),
    "Transpose": lambda op: op.array(0).transpose(op.ints(1)),
    "GatherV2": _gather,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Fill": _fill,
    "Range": _range,
    "DynamicStitch": _stitch,
    "Prod": _product,
    "InvertPermutation": lambda op: _of_numbers(np.argsort(op.ints(0))),
}
