"""Finds the while loops around an op, and changes how many of their iterations run at once."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from estimator_harness.compat import internals

_PARALLEL = "parallel_iterations"


def may_be_in_loop(graph: tf.Graph) -> bool:
    """Whether the next op of `graph` goes into a v1 loop, or into a function."""
    context = graph._get_control_flow_context()
    return graph.building_function or bool(context and context.GetWhileContext())


def run_iterations_in_order(graph: tf.Graph, around: Callable[[str], bool]) -> None:
    """Changes the loops of `graph` that hold an op whose name `around` accepts.

    A loop inside a function is left as it is, since a function can't be changed.
    """
    operations, frames, changed = graph.get_operations(), set(), []
    for op in operations:
        if around(op.name) or any(around(node.name) for node in internals.nodes_in_functions(op)):
            if op.type in ("While", "StatelessWhile"):
                changed.append(op)
            context = op._get_control_flow_context()
            while context is not None:
                frames.add(context.name.encode())
                context = context.outer_context
    entries = (op for op in operations if op.type in ("Enter", "RefEnter"))
    changed += [op for op in entries if op.get_attr("frame_name") in frames]
    for op in changed:
        if op.get_attr(_PARALLEL) != 1:
            op._set_attr(_PARALLEL, attr_value_pb2.AttrValue(i=1))
