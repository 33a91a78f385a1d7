"""Adds a plan's native ops to the graph, with a copy of each op that depends on them."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import hidden_ops, op_facts
from estimator_harness.graphs import ancestry, random_ops
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.kernels import assertions
from estimator_harness.kernels.fusion import Fusion, Input
from estimator_harness.kernels.plan import Element, NoPlan, Plan
from estimator_harness.kernels.values import Values

# These count as stateful, but keep nothing in their kernel, so a copy does the same.
_NO_OWN_STATE = re.compile(
    "Assert|CheckNumerics|DeepCopy|Print|(Eager)?PyFunc|Stack|TensorArray|If$|Case$|While$"
    "|StatefulPartitionedCall|HarnessClock"
)


@dataclasses.dataclass(frozen=True)
class Twin:
    """What the session runs in place of one set of fetches."""

    targets: list[tf.Operation]
    tensors: list[tf.Tensor]
    # The name of the op that each member of each native op stands for.
    origins: dict[str, list[str]]


def build(
    plan: Plan,
    targets: Sequence[tf.Operation],
    tensors: Sequence[tf.Tensor],
    fed: Collection[str],
    threads: int,
    *,
    is_inline: bool,
) -> Twin:
    """`is_inline` says that the ops will run one after another, on the calling thread."""
    if not all(map(_can_copy, plan.affected)):
        raise NoPlan
    # Whether inline or not, so that TensorFlow optimizes the same graph and gives the same bits.
    if all(map(_can_copy, plan.after_readers)):
        plan = dataclasses.replace(plan, affected=[*plan.after_readers, *plan.affected])
    graph = plan.groups[0][0].origin.graph
    builder = _Builder(plan, fed, hidden_ops.new_scope(graph))
    for group in plan.groups:
        builder.add_group(group, threads)
    for op in plan.affected:
        # An iterator's usual op would hand the rest of the run to a thread of its own.
        waits = is_inline and op.type == "IteratorGetNext"
        builder.add_copy(op, "IteratorGetNextSync" if waits else op.type)
    hidden_ops.add(graph, builder.graph_def, builder.originals.values())
    return Twin(
        [graph.get_operation_by_name(builder.op_name(op)) for op in targets],
        [graph.get_tensor_by_name(builder.tensor_name(tensor)) for tensor in tensors],
        {builder.op_name(group[0]): [f.origin.name for f in group] for group in plan.groups},
    )


def _can_copy(op: tf.Operation) -> bool:
    """Not if it draws from a generator in its kernel, or finds its peers by its own name."""
    if is_collective_op(op.name):
        return True
    types = ancestry.op_types([op])
    if any(random_ops.is_random(name) or name.startswith("Horovod") for name in types):
        return all(map(_is_own_collective, op_facts.nodes_in_functions(op))) and len(types) > 1
    has_handle = any(t.dtype == tf.resource or t.dtype != t.dtype.base_dtype for t in op.inputs)
    is_known = op_facts.is_registered(op.type) and not op_facts.is_stateful(op.type)
    return is_known or has_handle or bool(_NO_OWN_STATE.match(op.type))


def _is_own_collective(node: Any) -> bool:
    is_special = random_ops.is_random(node.op) or node.op.startswith("Horovod")
    return not is_special or is_collective_op(node.name)


class _Builder:
    def __init__(self, plan: Plan, fed: Collection[str], scope: str) -> None:
        self.graph_def = tf.compat.v1.GraphDef()
        # The graph's own tensors and ops that the new ones use, by their names as inputs.
        self.originals: dict[str, Element] = {}
        self._plan, self._fed, self._scope = plan, fed, scope
        self._affected = set(plan.affected)
        self._values = Values(fed)
        self._constants: dict[tuple[Any, ...], str] = {}
        # Each fusion's op, its place among the members, and the number of those.
        self._places = {
            fusion: (f"{scope}{number}_{fusion.kernel}", place, len(group))
            for number, group in enumerate(plan.groups)
            for place, fusion in enumerate(group)
        }

    def op_name(self, op: tf.Operation | Fusion) -> str:
        op = self._plan.owners.get(op, op)
        if isinstance(op, Fusion):
            return self._places[op][0]
        return self._scope + op.name if op in self._affected else str(op.name)

    def tensor_name(self, tensor: tf.Tensor) -> str:
        if tensor.name in self._fed:
            return str(tensor.name)
        if tensor.name in self._plan.outputs:
            fusion, number = self._plan.outputs[tensor.name]
            name, place, count = self._places[fusion]
            return f"{name}:{number * count + place}"
        return f"{self.op_name(tensor.op)}:{tensor.value_index}"

    def add_group(self, group: Sequence[Fusion], threads: int) -> None:
        first = group[0]
        lists = zip(*(fusion.inputs for fusion in group), strict=True)
        inputs = [self._input(given) for members in lists for given in members]
        inputs += self._control_inputs([op for fusion in group for op in fusion.control_inputs])
        kind = f"Harness{first.kernel}"
        node = self.graph_def.node.add(name=self.op_name(first), op=kind, input=inputs)
        for name, value in (("N", len(group)), ("threads", threads), ("option", first.option)):
            node.attr[name].i = value
        for name, given in zip(op_facts.input_type_attributes(kind), first.inputs, strict=True):
            if name:
                node.attr[name].type = tf.as_dtype(given.dtype).base_dtype.as_datatype_enum

    def add_copy(self, op: tf.Operation, op_type: str) -> None:
        node = tf.compat.v1.NodeDef()
        node.CopyFrom(op.node_def)
        node.name, node.op = self.op_name(op), op_type
        node.input[:] = [*map(self._input, op.inputs), *self._control_inputs(op.control_inputs)]
        for name in ("_class", "_output_shapes"):  # There is one device, and shapes are inferred.
            node.attr.pop(name, None)
        self.graph_def.node.extend(assertions.without_branch(node, op.graph))

    def _input(self, given: Input) -> str:
        if isinstance(given, np.ndarray):
            return self._constant(given)
        name = self.tensor_name(given)
        if name != given.name:
            return name
        if given.shape.rank == 0 and given.dtype == tf.float32:
            given = self._values.first(given)
        self.originals[given.name] = given
        return str(given.name)

    def _control_inputs(self, ops: Sequence[tf.Operation]) -> list[str]:
        names = {self.op_name(op): op for op in ops}
        self.originals.update({f"^{name}": op for name, op in names.items() if name == op.name})
        return [f"^{name}" for name in sorted(names)]

    def _constant(self, value: np.ndarray) -> str:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            name = self._constants[key] = f"{self._scope}constant_{len(self._constants)}"
            node = self.graph_def.node.add(name=name, op="Const")
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
            node.attr["dtype"].type = node.attr["value"].tensor.dtype
        return self._constants[key]
