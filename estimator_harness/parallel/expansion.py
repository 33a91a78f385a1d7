"""Writes out the ops that stand for several others, in a scratch graph that never runs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import function_bodies, graph_building, op_facts
from estimator_harness.graphs import ancestry
from estimator_harness.parallel import batch_norm

_raw = tf.raw_ops
_PIVOT = "harness_pivot"
# An expansion's tensors for the op's outputs, and the op that marks its end.
_Results = tuple[Sequence[tf.Tensor], tf.Operation]


class Expander:
    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._scratch = tf.Graph()
        self._frames = itertools.count()
        self._aliases: dict[tf.Tensor, tf.Tensor] = {}
        self._last_ops: dict[tf.Operation, tf.Operation] = {}

    def resolve(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor that takes the place of this one."""
        while tensor in self._aliases:
            tensor = self._aliases[tensor]
        return tensor

    def last_op(self, op: tf.Operation) -> tf.Operation:
        """The op that takes the place of this one as a control input."""
        while op in self._last_ops:
            op = self._last_ops[op]
        return op

    def is_expanded(self, op: tf.Operation) -> bool:
        return op in self._last_ops

    def expand(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], is_nested: bool
    ) -> list[tf.Operation] | None:
        """Returns the ops that stand for `op`, or None if it is to be taken as it is."""
        build = self._builder(op)
        if build is None:
            return None
        scratch = self._scratch
        first = scratch.version
        with scratch.as_default(), scratch.name_scope(op.name.rpartition("/")[2]):
            controls = [self._stand_in_op(control) for control in ancestry.control_inputs(op)]
            with tf.control_dependencies(controls):
                arguments = [
                    tf.identity(self._stand_in(tensor, own.shape))
                    for tensor, own in zip(inputs, op.inputs, strict=True)
                ]
                # In a branch or a loop, an op runs when its inputs do, so a constant needs them.
                start = tf.group(arguments if is_nested else [])
            outputs, last = build(op, arguments, start)
        for old, new in zip(op.outputs, outputs, strict=True):
            new.set_shape(old.shape)
            self._aliases[old] = graph_building.describe_like(new, old)
        self._last_ops[op] = last
        parts = scratch.get_operations()[first:]
        return [part for part in parts if not self._is_stand_in(part)]

    def _builder(self, op: tf.Operation) -> Callable[..., _Results] | None:
        kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
        if kind == "PartitionedCall":
            return lambda op, arguments, start: self._call(op.get_attr("f"), arguments, start)
        if kind == "If" and _is_flag(op.inputs[0]):
            return self._branches
        if kind == "While":
            condition = self._function(op.get_attr("cond"))
            if condition.signature.output_arg[0].type == tf.bool:
                return self._loop
        formula = _FORMULAS.get(op.type) or batch_norm.formula_for(op)
        return formula and functools.partial(_by_formula, formula)

    def _stand_in(self, tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        stand_in = _raw.Placeholder(dtype=tensor.dtype.base_dtype, shape=shape)
        self._aliases[stand_in] = tensor
        return graph_building.describe_like(stand_in, tensor)

    def _stand_in_op(self, op: tf.Operation) -> tf.Operation:
        stand_in = tf.no_op()
        self._last_ops[stand_in] = op
        return stand_in

    def _is_stand_in(self, op: tf.Operation) -> bool:
        return op in self._last_ops or (op.type == "Placeholder" and op.outputs[0] in self._aliases)

    def _function(self, reference: tf.compat.v1.NameAttrList) -> Any:
        return op_facts.function_definition(self._graph, reference.name)

    def _call(
        self,
        reference: tf.compat.v1.NameAttrList,
        arguments: Sequence[tf.Tensor],
        pivot: tf.Operation,
    ) -> _Results:
        """Writes out a function's ops. Those without inputs wait for `pivot`."""
        function = self._function(reference)
        nodes, results = function_bodies.nodes_and_results(self._graph, function)
        names = [argument.name for argument in function.signature.input_arg]
        for node in nodes:
            node.attr.pop("_class", None)
            if not node.input and node.name not in names:
                node.input.append(f"^{_PIVOT}")
        nodes.append(tf.compat.v1.NodeDef(name=_PIVOT, op="NoOp"))
        definition = tf.compat.v1.GraphDef(node=nodes, versions=self._graph.graph_def_versions)
        effects = sorted(function.control_ret.values())
        *found, own_pivot = tf.graph_util.import_graph_def(
            definition,
            input_map={f"{name}:0": tensor for name, tensor in zip(names, arguments, strict=True)},
            return_elements=[*results, *effects, *names, _PIVOT],
            name="body",
        )
        self._last_ops[own_pivot] = pivot
        for placeholder, argument in zip(found[len(results + effects) :], arguments, strict=True):
            self._last_ops[placeholder] = argument.op
        done = tf.group(pivot, *found[len(results) : len(results + effects)])
        with tf.control_dependencies([done] if effects else []):
            return [tf.identity(result) for result in found[: len(results)]], done

    def _branches(
        self, op: tf.Operation, arguments: Sequence[tf.Tensor], start: tf.Operation
    ) -> _Results:
        predicate, *arguments = arguments
        switches = [_switch(tensor, predicate) for tensor in (predicate, *arguments)]
        sides = []
        for side, name in enumerate(("else_branch", "then_branch")):
            pivot, *own = (tf.identity(switch[side]) for switch in switches)
            results, done = self._call(op.get_attr(name), own, pivot.op)
            with tf.control_dependencies([done]):
                sides.append([tf.identity(pivot), *results])
        last, *outputs = (_raw.Merge(inputs=pair).output for pair in zip(*sides, strict=True))
        return outputs, last.op

    def _loop(
        self, op: tf.Operation, arguments: Sequence[tf.Tensor], start: tf.Operation
    ) -> _Results:
        body = op.get_attr("body")
        frame = f"harness_loop_{next(self._frames)}"
        unchanged = _unchanged_arguments(self._function(body))
        current = []
        back_edges = {}
        for index, (argument, output) in enumerate(zip(arguments, op.outputs, strict=True)):
            value = _raw.Enter(
                data=argument,
                frame_name=frame,
                is_constant=index in unchanged,
                parallel_iterations=op.get_attr("parallel_iterations"),
            )
            if index not in unchanged:
                back_edges[index] = _raw.Placeholder(dtype=value.dtype)
                value = _raw.Merge(inputs=[value, back_edges[index]]).output
                value.set_shape(output.shape)
            current.append(graph_building.describe_like(value, output))
        counter = min(back_edges)
        (goes_on,), _ = self._call(op.get_attr("cond"), current, current[counter].op)
        goes_on = _raw.LoopCond(input=tf.reshape(goes_on, []) if goes_on.shape.rank else goes_on)
        switches = {index: _switch(current[index], goes_on) for index in back_edges}
        pivot = tf.identity(switches[counter][1])
        with tf.control_dependencies([pivot]):
            inside = [
                tf.identity(switches[index][1] if index in switches else value)
                for index, value in enumerate(current)
            ]
        results, _ = self._call(body, inside, pivot.op)
        outputs = list(arguments)
        for index, back_edge in back_edges.items():
            self._aliases[back_edge] = _raw.NextIteration(data=results[index])
            outputs[index] = _raw.Exit(data=switches[index][0])
        return outputs, outputs[counter].op


def _is_flag(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.bool and tensor.shape.rank in (0, None)


def _switch(data: tf.Tensor, predicate: tf.Tensor) -> list[tf.Tensor]:
    sides = _raw.Switch(data=data, pred=predicate)
    return [graph_building.describe_like(side, data) for side in sides]


def _unchanged_arguments(body: Any) -> set[int]:
    """Returns the indices of the arguments that a loop's body returns as it got them."""
    identities = [node for node in body.node_def if node.op == "Identity"]
    sources = {f"{node.name}:output:0": node.input[0] for node in identities}
    found = set()
    signature = body.signature
    for index, result in enumerate(signature.output_arg):
        name = body.ret[result.name]
        while name in sources:
            name = sources[name]
        if name == signature.input_arg[index].name:
            found.add(index)
    return found


def _by_formula(
    formula: Callable[..., Sequence[tf.Tensor]],
    op: tf.Operation,
    arguments: Sequence[tf.Tensor],
    start: tf.Operation,
) -> _Results:
    with tf.control_dependencies([start]):
        outputs = formula(op, *arguments)
    return outputs, tf.group(outputs)


def _shapes(op: tf.Operation, *tensors: tf.Tensor) -> list[tf.Tensor]:
    return [_raw.Shape(input=tensor, out_type=op.outputs[0].dtype) for tensor in tensors]


# Ops that have no rule of their own, because simpler ones say the same.
_FORMULAS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    "IdentityN": lambda op, *tensors: [tf.identity(tensor) for tensor in tensors],
    "ShapeN": _shapes,
    "Size": lambda op, tensor: [_raw.Prod(input=_shapes(op, tensor)[0], axis=0)],
    "OnesLike": lambda op, x: [_raw.Fill(dims=_raw.Shape(input=x), value=tf.ones([], x.dtype))],
}
