"""A view of the plain graph in which functions, branches and loops are written out.

It has one kind of control flow, TensorFlow 1's Switch and Merge, so that one walk sees every op.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_harness.graphs import ancestry
from estimator_harness.parallel.expansion import Expander

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
BACK_EDGES = ("NextIteration", "RefNextIteration")

# The names of the loops around an op, from the outermost.
Frame = tuple[bytes, ...]
# A side of a Switch: its frame, its predicate and the number of its output.
_Branch = tuple[Frame, "Value", int]


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    node: "Node"
    index: int
    tensor: tf.Tensor

    @property
    def name(self) -> str:
        return f"{self.node.number}:{self.index}"

    def behind(self, *relays: str) -> "Value":
        """The value that ops of these types have handed on."""
        value = self
        while value.node.type in relays and value.node.inputs:
            value = value.node.inputs[0]
        return value


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    op: tf.Operation
    type: str
    # The op of the plain graph that this one is, or is a part of.
    origin: tf.Operation
    # Its place in an order in which only a loop's back edges point to later nodes.
    number: int
    inputs: list[Value]
    controls: list["Node"]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    # The frame and the branches of its outputs. So an Enter is in its loop, and an Exit is not.
    frame: Frame = ()
    branches: frozenset[_Branch] = frozenset()
    is_from_batch: bool = False

    @property
    def is_nested(self) -> bool:
        """Whether it is in a branch or a loop, and so may not run exactly once in a step."""
        return bool(self.frame or self.branches or self.type in SWITCHES)

    def attribute(self, name: str) -> Any:
        return self.op.get_attr(name)


class FlatGraph:
    def __init__(self, batch: Iterable[tf.Tensor], ops: Iterable[tf.Operation]) -> None:
        """Holds `ops`, and all that they need as far back as the batch."""
        self.nodes: list[Node] = []
        self._nodes: dict[tf.Operation, Node] = {}
        self._expander = Expander(tf.compat.v1.get_default_graph())
        self._origins: dict[tf.Operation, tf.Operation] = {}
        self._open_merges: list[Node] = []
        self.batch = [self._add(tensor.op, [], []).outputs[0] for tensor in batch]
        for value in self.batch:
            value.node.is_from_batch = True
        for op in ops:
            self._visit(op)
        self._close_loops()

    def value(self, tensor: tf.Tensor) -> Value:
        tensor = self._expander.resolve(tensor)
        return self._nodes[tensor.op].outputs[tensor.value_index]

    def node(self, op: tf.Operation) -> Node:
        """The node that has run once `op` has."""
        return self._nodes[self._expander.last_op(op)]

    def __contains__(self, op: tf.Operation) -> bool:
        return self._expander.last_op(op) in self._nodes

    def _visit(self, root: tf.Operation) -> None:
        pending = [root]
        while pending:
            op = pending[-1]
            if op in self._nodes or self._expander.is_expanded(op):
                pending.pop()
                continue
            tensors = [self._expander.resolve(tensor) for tensor in op.inputs]
            if op.type in MERGES:
                tensors = [tensor for tensor in tensors if tensor.op.type not in BACK_EDGES]
            controls = [self._expander.last_op(control) for control in ancestry.control_inputs(op)]
            parents = (*(tensor.op for tensor in tensors), *controls)
            if missing := [parent for parent in parents if parent not in self._nodes]:
                pending += reversed(missing)
                continue
            pending.pop()
            inputs = [self._nodes[tensor.op].outputs[tensor.value_index] for tensor in tensors]
            self._add_or_expand(op, inputs, [self._nodes[control] for control in controls])

    def _add_or_expand(self, op: tf.Operation, inputs: list[Value], controls: list[Node]) -> None:
        parts = None
        if any(value.node.is_from_batch for value in inputs):
            parents = [*(value.node for value in inputs), *controls]
            is_nested = any(parent.is_nested for parent in parents)
            parts = self._expander.expand(op, [value.tensor for value in inputs], is_nested)
        if parts is None:
            self._add(op, inputs, controls)
            return
        self._origins.update(dict.fromkeys(parts, self._origins.get(op, op)))
        for part in parts:
            self._visit(part)

    def _add(self, op: tf.Operation, inputs: list[Value], controls: list[Node]) -> Node:
        origin = self._origins.get(op, op)
        node = Node(op, op.type, origin, len(self.nodes), inputs, controls)
        node.outputs = [Value(node, index, tensor) for index, tensor in enumerate(op.outputs)]
        parents = [*(value.node for value in inputs), *controls]
        node.is_from_batch = any(parent.is_from_batch for parent in parents)
        node.frame = max((parent.frame for parent in parents), key=len, default=())
        sides = [*map(_branches_of, inputs), *(control.branches for control in controls)]
        join = frozenset.intersection if node.type in MERGES else frozenset.union
        node.branches = join(*sides) if sides else frozenset()
        if node.type in ENTERS:
            node.frame = (*node.frame, node.attribute("frame_name"))
        if node.type in EXITS:
            node.frame = node.frame[:-1]
            node.branches = frozenset(
                branch for branch in node.branches if len(branch[0]) <= len(node.frame)
            )
        if node.type in MERGES and len(inputs) < len(op.inputs):
            node.is_from_batch = True  # The value that comes round the loop may be from the batch.
            self._open_merges.append(node)
        self._nodes[op] = node
        self.nodes.append(node)
        return node

    def _close_loops(self) -> None:
        while self._open_merges:
            merge = self._open_merges.pop()
            for tensor in merge.op.inputs:
                self._visit(self._expander.resolve(tensor).op)
            merge.inputs = [self.value(tensor) for tensor in merge.op.inputs]


def _branches_of(value: Value) -> frozenset[_Branch]:
    node = value.node
    if node.type in SWITCHES:
        return node.branches | {(node.frame, node.inputs[1], value.index)}
    return node.branches
