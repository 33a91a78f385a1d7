"""Copies a graph with its function calls written out, so that one walk sees every op.

The copy is for inspection only. Branches and loops keep their functions.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import function_bodies
from estimator_harness.graphs import ancestry

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def inlined(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the same tensors in a graph without calls, which is their own if they need none."""
    graph = tensors[0].graph
    ops = ancestry.ancestors(tensors)
    if not any(op.type in _CALLS for op in ops):
        return list(tensors)
    definition = graph.as_graph_def()
    needed = {op.name for op in ops}
    inliner = _Inliner(graph, definition.library.function)
    for node in definition.node:
        if node.name in needed:
            inliner.add(node)
    flat = tf.compat.v1.GraphDef(
        node=inliner.wired_nodes(), library=definition.library, versions=definition.versions
    )
    with tf.Graph().as_default() as copy:
        tf.graph_util.import_graph_def(flat, name="")
    names = (inliner.results.get(tensor.name, tensor.name) for tensor in tensors)
    return [copy.get_tensor_by_name(name) for name in names]


class _Inliner:
    def __init__(self, graph: tf.Graph, functions: Iterable[Any]) -> None:
        self._graph = graph
        self._functions = {function.signature.name: function for function in functions}
        self._nodes: list[tf.compat.v1.NodeDef] = []
        # The tensor that stands for each output of a call.
        self.results: dict[str, str] = {}

    def add(self, node: tf.compat.v1.NodeDef) -> None:
        node.attr.pop("_class", None)  # It may name an op that is left out or renamed.
        if node.op in _CALLS:
            self._add_call(node)
        else:
            self._nodes.append(node)

    def wired_nodes(self) -> list[tf.compat.v1.NodeDef]:
        for node in self._nodes:
            node.input[:] = [self.results.get(_with_index(name), name) for name in node.input]
        return self._nodes

    def _add_call(self, call: tf.compat.v1.NodeDef) -> None:
        function = self._functions[call.attr["f"].func.name]
        signature = function.signature
        scope = f"{call.name}/inlined/"
        nodes, results = function_bodies.nodes_and_results(self._graph, function)
        arguments = {argument.name for argument in signature.input_arg}
        for argument, source in zip(signature.input_arg, call.input, strict=False):
            self._add_identity(scope + argument.name, argument.type, [source])
        for node in nodes:
            if node.name not in arguments:
                node.name = scope + node.name
                node.input[:] = [_in_scope(scope, name) for name in node.input]
                self.add(node)
        # An op with the call's name waits for its side effects, and each result waits for that.
        effects = [name for name in call.input if name.startswith("^")]
        effects += [f"^{scope}{name}" for name in function.control_ret.values()]
        self._nodes.append(tf.compat.v1.NodeDef(name=call.name, op="NoOp", input=effects))
        for index, (output, result) in enumerate(zip(signature.output_arg, results, strict=True)):
            name = f"{call.name}/inlined_result_{index}"
            self._add_identity(name, output.type, [scope + result, f"^{call.name}"])
            self.results[f"{call.name}:{index}"] = f"{name}:0"

    def _add_identity(self, name: str, dtype: int, inputs: list[str]) -> None:
        attributes: Mapping[str, tf.compat.v1.AttrValue] = {"T": tf.compat.v1.AttrValue(type=dtype)}
        self._nodes.append(
            tf.compat.v1.NodeDef(name=name, op="Identity", input=inputs, attr=attributes)
        )


def _in_scope(scope: str, name: str) -> str:
    return f"^{scope}{name[1:]}" if name.startswith("^") else scope + name


def _with_index(name: str) -> str:
    return name if ":" in name else f"{name}:0"
