"""Follows the values of feature columns through the graph, to the variables that they meet."""

import collections
import itertools
import re
from collections.abc import Iterable, Mapping

import tensorflow as tf

from estimator_harness.carrying.blocks import Block, Layout, Layouts
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Variable
from estimator_harness.graphs import ancestry

# These keep each value in its place, as dropout, a cast or a normalization does.
_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Mul", "Add", "AddV2", "BiasAdd", "Sub", "RealDiv", "Select", "SelectV2"}
    | {"Relu", "Tanh", "Sigmoid", "StopGradient", "EnsureShape", "Maximum", "Minimum"}
    | {"Square", "SquaredDifference", "Sqrt", "Rsqrt", "Switch", "Merge"}
)
# These do so if the last axis keeps its size.
_KEEP_LAST_AXIS = ("Reshape", "Squeeze", "ExpandDims")
_READS = ("Identity", "Cast", "ReadVariableOp", "ConcatV2", "Enter", "Switch", "Reshape")
_MIXES = ("MatMul", "BatchMatMul", "Conv", "Einsum")
_GRADIENT = re.compile(r"(^|/)gradient(s|_tape)(_\d+)?/")


class Flow:
    def __init__(self, sources: Mapping[str, Block], variables: Mapping[tf.Operation, Variable]):
        """`sources` has each column's block, by the name of its tensor."""
        self._variables = variables
        # By a tensor's name: the blocks along its last axis, and those whose place has been lost.
        self._placed = {name: [block] for name, block in sources.items()}
        self._lost: dict[str, list[Block]] = {}
        self._layouts: Layouts = collections.defaultdict(Layout)

    def layouts(self, graph: tf.Graph) -> Layouts:
        sources, ops = set(self._placed), graph.get_operations() if self._placed else []
        backward = ancestry.descendants((op for op in ops if _GRADIENT.search(op.name)), ops)
        for op in ops:
            is_reached = any(t.name in self._placed or t.name in self._lost for t in op.inputs)
            if is_reached and op not in backward and sources.isdisjoint(t.name for t in op.outputs):
                self._follow(op)
        return dict(self._layouts)

    def _follow(self, op: tf.Operation) -> None:
        given = [self._placed.get(tensor.name) for tensor in op.inputs]
        blocks = self._through(op, given)
        lost = [block for tensor in op.inputs for block in self._lost.get(tensor.name, ())]
        if self._place_operand(op, given) or (blocks and op.type == "ConcatV2"):
            given = []
        elif blocks:
            for tensor in op.inputs if op.type in _ELEMENTWISE else ():
                self._place_behind(tensor, blocks)
        lost = _distinct([*lost, *(b for own in given if own and own != blocks for b in own)])
        met = [v for v in map(self._variable_behind, op.inputs) if v is not None]
        for variable in met:
            if lost and variable.shape.num_elements() != 1:
                layout = self._layouts[savers.saved_name(variable)]
                layout.unplaced = _distinct([*layout.unplaced, *lost])
        for output in op.outputs:
            if output.dtype.is_floating or output.dtype == tf.variant:
                if blocks and _width(output) == _size(blocks):
                    self._placed[output.name] = blocks
                if lost and not (_sums_each_row(op) or (met and op.type.startswith(_MIXES))):
                    self._lost[output.name] = lost

    def _place_operand(self, op: tf.Operation, given: list[list[Block] | None]) -> bool:
        """Whether the op multiplies the columns with a variable, or writes them to one."""
        if op.type == "MatMul" and given[0] and _is_plain(op):
            return self._place(op.inputs[1], 0, given[0])
        if op.type.startswith("Assign") and given[1]:
            return self._place(op.inputs[0], -1, given[1])
        return False

    def _through(self, op: tf.Operation, given: list[list[Block] | None]) -> list[Block] | None:
        """The blocks along the last axis of the op's output, if they are known."""
        if not op.outputs or not any(given):
            return None
        candidates: Iterable[list[Block] | None] = ()
        if op.type == "ConcatV2":
            candidates = [_joined(op, given)]
        elif op.type in _ELEMENTWISE or op.type in _KEEP_LAST_AXIS or _reduces_rows(op):
            candidates = given
        return next(
            (own for own in candidates if own and _size(own) == _width(op.outputs[0])), None
        )

    def _place_behind(self, tensor: tf.Tensor, blocks: list[Block]) -> None:
        """Finds what makes a tensor that is combined with the columns, value by value."""
        pending, seen = [tensor], set(self._placed)
        while pending:
            tensor = pending.pop()
            if tensor.name in seen or _width(tensor) != _size(blocks) or _size(blocks) == 1:
                continue
            seen.add(tensor.name)
            if tensor.op.type == "MatMul" and _is_plain(tensor.op):
                self._place(tensor.op.inputs[1], -1, blocks)
            elif not self._place(tensor, -1, blocks) and tensor.op.type in _ELEMENTWISE:
                pending += tensor.op.inputs

    def _place(self, tensor: tf.Tensor, axis: int, blocks: list[Block]) -> bool:
        variable = self._variable_behind(tensor)
        shape = variable is not None and savers.saved_shape(variable)
        if not shape or shape[axis] != _size(blocks):
            return False
        self._layouts[savers.saved_name(variable)].axes.setdefault(axis % len(shape), blocks)
        return True

    def _variable_behind(self, tensor: tf.Tensor) -> Variable | None:
        while tensor.op.type in _READS:
            tensor = tensor.op.inputs[0]
        return self._variables.get(tensor.op)


def _width(tensor: tf.Tensor) -> int | None:
    return tensor.shape[-1] if tensor.shape.rank else None if tensor.shape.rank is None else 1


def _size(blocks: list[Block]) -> int:
    return sum(block.rows for block in blocks)


def _distinct(blocks: list[Block]) -> list[Block]:
    return list({id(block): block for block in blocks}.values())


def _is_plain(product: tf.Operation) -> bool:
    return not (product.get_attr("transpose_a") or product.get_attr("transpose_b"))


def _reduces_rows(op: tf.Operation) -> bool:
    axes = tf.get_static_value(op.inputs[1]) if op.type in ("Mean", "Sum") else None
    rank = op.inputs[0].shape.rank
    return axes is not None and bool(rank) and rank - 1 not in axes.ravel() % rank


def _sums_each_row(op: tf.Operation) -> bool:
    """The order of the columns is then of no account."""
    return op.type in ("Mean", "Sum") and not _reduces_rows(op) and op.inputs[0].shape.rank == 2


def _joined(concat: tf.Operation, given: list[list[Block] | None]) -> list[Block]:
    """The blocks of a concatenation, in which other tensors are known by their order."""
    others = (f"(input {number})" for number in itertools.count())
    blocks: list[Block] = []
    for tensor, own in zip(concat.inputs[:-1], given, strict=False):
        blocks += own or [Block(next(others), _width(tensor) or 0)]
    return blocks
