"""What an op depends on, and what it changes."""

import collections
import itertools
import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import op_facts
from estimator_harness.graphs.names import is_collective_op

# Python ops that may keep state. With PyFuncStateless, the user has declared that there is none.
PYTHON_OPS = frozenset({"PyFunc", "EagerPyFunc"})
# The name of a Python op of the harness's own, whose result follows from its arguments alone.
PURE_PYTHON = "harness_pure_python"
# Ops whose names start so are the harness's own, and count as no part of the model.
BOOKKEEPING = "harness_bookkeeping"

_INPUT_PREFIXES = ("IteratorGetNext", "QueueDequeue", "ReaderRead")
_STAGING = re.compile("Stage|Unstage|MapPeek")
_STATE = ("Var", "Mutable")
_SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


def op_of(value: Any) -> tf.Operation:
    if isinstance(value, tf.Operation):
        return value
    if isinstance(value, tf.Tensor):
        return value.op
    if isinstance(value, tf.IndexedSlices):
        return value.values.op
    return tf.compat.v1.get_default_graph().as_graph_element(value).op


def ancestors(
    ops: Iterable[tf.Operation | tf.Tensor],
    *,
    control: bool = True,
    stop_at: Container[tf.Operation] = (),
) -> set[tf.Operation]:
    """The ops that run for `ops`, themselves included.

    Args:
        control: Whether to follow control dependencies too, or only the flow of values.
        stop_at: Ops that are included, but not looked behind.
    """
    found = set(map(op_of, ops))
    pending = list(found)
    while pending:
        op = pending.pop()
        if op in stop_at:
            continue
        parents = [tensor.op for tensor in op.inputs]
        if control:
            parents += op.control_inputs
        for parent in parents:
            if parent not in found and not parent.name.startswith(BOOKKEEPING):
                found.add(parent)
                pending.append(parent)
    return found


def fed_by(
    is_source: Callable[[tf.Operation], bool],
    ops: set[tf.Operation],
    *,
    stop_at: Container[tf.Operation] = (),
) -> set[tf.Operation]:
    """Those of `ops` that a source's value reaches without passing through `stop_at`."""
    return _descendants(
        set(filter(is_source, ops)),
        (op for op in ops if op not in stop_at),
        lambda op: (tensor.op for tensor in op.inputs),
    )


def descendants(sources: Iterable[tf.Operation], ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The sources, and those of `ops` that have one among their inputs, however far back."""
    return _descendants(
        set(sources), ops, lambda op: (*(tensor.op for tensor in op.inputs), *op.control_inputs)
    )


def _descendants(
    found: set[tf.Operation],
    ops: Iterable[tf.Operation],
    parents_of: Callable[[tf.Operation], Iterable[tf.Operation]],
) -> set[tf.Operation]:
    consumers = collections.defaultdict(list)
    for op in ops:
        for parent in parents_of(op):
            consumers[parent].append(op)
    pending = list(found)
    while pending:
        fresh = set(consumers[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def waiting_for(sources: Iterable[tf.Operation], ops: set[tf.Operation]) -> set[tf.Operation]:
    """Those of `ops` that can't run unless one of the sources has, the sources included."""
    return _descendants(set(sources), ops, _needs)


def _needs(op: tf.Operation) -> list[tf.Operation]:
    # TensorFlow may work a shape out beforehand.
    values = () if op.type in _SHAPE_ONLY else op.inputs
    return [*(tensor.op for tensor in values), *op.control_inputs]


def reads_input(op: tf.Operation) -> bool:
    is_python_source = op.type in PYTHON_OPS and not op.inputs
    return op.type.startswith(_INPUT_PREFIXES) or (
        is_python_source and not op.name.startswith(BOOKKEEPING)
    )


def has_hidden_state(op_type: str) -> bool:
    """Whether such ops may share state, or wait for each other, with no handle to show it."""
    is_plugins = not (hasattr(tf.raw_ops, op_type) or op_type.startswith("Harness"))
    return op_facts.is_stateful(op_type) and (is_plugins or bool(_STAGING.search(op_type)))


def handovers(ops: Iterable[tf.Operation]) -> list[tuple[tf.Operation, tf.Operation]]:
    """Each op that fills a queue or a staging area, with each op that may have to wait for it."""
    puts: dict[Any, list[tf.Operation]] = collections.defaultdict(list)
    takes: dict[Any, list[tf.Operation]] = collections.defaultdict(list)
    for op in ops:
        if op.type.startswith(("QueueEnqueue", "QueueDequeue")):
            (puts if "Enqueue" in op.type else takes)[op.inputs[0].op].append(op)
        elif _STAGING.search(op.type) and hasattr(tf.raw_ops, op.type):
            (puts if op.type.endswith("Stage") else takes)[op.get_attr("shared_name")].append(op)
    return [pair for place in puts for pair in itertools.product(puts[place], takes[place])]


def writers(ops: Iterable[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """For each variable or other resource that `ops` may change, the ops that may."""
    found = collections.defaultdict(list)
    for op in ops:
        if op.type not in op_facts.RELAYS:
            for handle in op_facts.written_inputs(op):
                while handle.op.type in op_facts.RELAYS:
                    handle = handle.op.inputs[0]
                found[handle.op].append(op)
    return dict(found)


def state_writers(ops: Iterable[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """Like `writers`, but only for variables and mutable tables."""
    return {state: found for state, found in writers(ops).items() if state.type.startswith(_STATE)}


def initializers() -> set[tf.Operation]:
    """All ops that give the current graph's variables their first values."""
    variables = tf.compat.v1.global_variables() + tf.compat.v1.local_variables()
    return ancestors(
        variable.initializer for variable in variables if variable.initializer is not None
    )


def op_types(ops: Iterable[tf.Operation]) -> set[str]:
    """The types of `ops` and of all ops in the functions that they call.

    An engine's collective ops may call Python, but that is not the model's doing.
    """
    ops = list(ops)
    nodes = (node for op in ops for node in op_facts.nodes_in_functions(op))
    named = [(op.name, op.type) for op in ops]
    named += [(node.name, node.op) for node in nodes if not node.name.startswith(BOOKKEEPING)]
    return {kind for name, kind in named if kind not in PYTHON_OPS or not is_collective_op(name)}


def calls_python(ops: Iterable[tf.Operation]) -> bool:
    return bool(op_types(ancestors(ops)) & PYTHON_OPS)


def control_inputs(op: tf.Operation) -> list[tf.Operation]:
    """Returns them in an order that is the same in every process, unlike TensorFlow's own."""
    return in_order(op.control_inputs)


def in_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Sorts ops into an order that is the same in every process, unlike a set's."""
    return sorted(ops, key=lambda op: op.name)
