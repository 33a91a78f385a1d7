"""Finds the while loops around an op, and changes how many of their iterations run at once."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from estimator_harness.compat.patches import patching
from estimator_harness.compat.private import op_facts

_PARALLEL = "parallel_iterations"
_LOOPS = ("While", "StatelessWhile")
_ONE = attr_value_pb2.AttrValue(i=1)


def may_be_in_loop(graph: tf.Graph) -> bool:
    """Whether the next op of `graph` goes into a v1 loop, or into a function."""
    context = graph._get_control_flow_context()
    return graph.building_function or bool(context and context.GetWhileContext())


def order_loops_in_functions(graph: tf.Graph) -> None:
    """Makes later loops in the unfinished functions around `graph` run one iteration at a time."""
    while graph.building_function:
        if not isinstance(graph._create_op_internal, functools.partial):
            create = functools.partial(_create_op, graph._create_op_internal)
            patching.override(graph, _create_op_internal=create)
        graph = graph.outer_graph


def _create_op(create: Callable[..., tf.Operation], *args: Any, **kwargs: Any) -> tf.Operation:
    op = create(*args, **kwargs)
    if op.type in _LOOPS:
        op._set_attr(_PARALLEL, _ONE)
    return op


def run_iterations_in_order(graph: tf.Graph, around: Callable[[str], bool]) -> None:
    """Changes the loops of `graph` that hold an op whose name `around` accepts.

    A finished function can't be changed. `order_loops_in_functions` is for the loops in those.
    """
    operations, frames, changed = graph.get_operations(), set(), []
    for op in operations:
        if around(op.name) or any(around(node.name) for node in op_facts.nodes_in_functions(op)):
            if op.type in _LOOPS:
                changed.append(op)
            context = op._get_control_flow_context()
            while context is not None:
                frames.add(context.name.encode())
                context = context.outer_context
    entries = (op for op in operations if op.type in ("Enter", "RefEnter"))
    changed += [op for op in entries if op.get_attr("frame_name") in frames]
    for op in changed:
        if op.get_attr(_PARALLEL) != 1:
            op._set_attr(_PARALLEL, _ONE)
