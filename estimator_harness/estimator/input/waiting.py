"""Measures how long a step waits for its batch, with two readings of a clock in its graph."""

from collections.abc import Iterable

import tensorflow as tf

from estimator_harness.compat.private import hidden_ops
from estimator_harness.graphs import ancestry
from estimator_harness.kernels import library


def clocks(step_ops: Iterable[tf.Operation]) -> dict[str, tf.Tensor]:
    """The fetches `asked` and `received`, in seconds. They are missing without the native ops."""
    readers = [op for op in step_ops if ancestry.reads_input(op) and op.graph.is_fetchable(op)]
    if not readers or library.cause_not_to_load():
        return {}
    graph = readers[0].graph
    scope, nodes = hidden_ops.new_scope(graph), tf.compat.v1.GraphDef()
    for name, awaited in (("asked", []), ("received", readers)):
        nodes.node.add(name=scope + name, op="HarnessClock", input=[f"^{r.name}" for r in awaited])
    hidden_ops.add(graph, nodes, readers)
    return {name: graph.get_tensor_by_name(f"{scope}{name}:0") for name in ("asked", "received")}
