"""Orders what `races` can't see in a step: hooks' fetches, the input's end and initializers."""

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.graphs import ancestry

_IS_INITIALIZED = ("VarIsInitializedOp", "IsVariableInitialized")
# Grappler makes an Identity of these if the other operand changes nothing, as in `step - 0`.
_FOLDED = ("Add", "AddV2", "Mul", "RealDiv", "Sub")


def read_before_writing(variable: tf.Variable, ops: set[tf.Operation]) -> None:
    """Makes the writes among `ops` wait for the reads that wait for nothing.

    With `tf.group(update, step.assign(step + 1))`, a learning rate nearly always sees the old
    step, and otherwise the new one, as the threads happen to run.
    """
    writers = ancestry.writers(ops).get(variable.op, [])
    sources = [variable.op]
    readers = set()
    while sources:
        source = sources.pop()
        for op in source.outputs[0].consumers():
            if op not in ops or op in writers or not _waits_only_for(op, source):
                continue
            if op.type in ("Identity", *_FOLDED):  # It may hand on the variable, and not its value.
                sources.append(op)
            if op.type != "Identity":
                readers.add(op)
    for writer in writers:
        if not op_facts.is_in_v1_loop(writer):
            for reader in ancestry.in_order(readers):
                graph_edits.add_control_input(writer, reader)


def update_after_reading(ops: set[tf.Operation]) -> None:
    """Makes the first part of an update wait for the batch that its second part needs.

    Sparse Adam decays all rows of its slots before it adds the gradient. It would otherwise decay
    them also in the step that finds the input at its end.
    """
    from_a_batch = ancestry.descendants(filter(ancestry.reads_input, ops), ops)
    for writers in ancestry.state_writers(ops).values():
        early = ancestry.in_order(set(writers) - from_a_batch)
        late = ancestry.in_order(from_a_batch.intersection(writers))
        if not (early and late) or any(map(op_facts.is_in_v1_loop, writers)):
            continue
        for given in late[0].inputs:
            is_plain = given.op.graph.is_fetchable(given.op) and "Switch" not in given.op.type
            if is_plain and given.op in from_a_batch:
                for writer in set(early) & ancestry.ancestors(late[:1]) - ancestry.ancestors(
                    [given]
                ):
                    graph_edits.add_control_input(writer, given.op)
                break


def initializers_after_warm_start() -> list[tf.Operation]:
    """Returns the initializers that read a warm-started variable, and so must run again.

    A moving average otherwise gets the cold value or the warm one, as the threads happen to run.
    """
    ops = ancestry.initializers()
    restored = ancestry.fed_by(lambda op: op.type == "RestoreV2", ops)
    initializers = {
        variable.op: ancestry.op_of(variable.initializer)
        for variable in tf.compat.v1.global_variables()
    }
    warm = {variable for variable, op in initializers.items() if op in restored}
    checks = [op for op in ops if op.type in _IS_INITIALIZED and op.inputs[0].op in warm]
    dependent = ancestry.waiting_for(checks, ops) - restored
    return [op for op in initializers.values() if op in dependent]


def _waits_only_for(op: tf.Operation, source: tf.Operation) -> bool:
    others = [tensor.op for tensor in op.inputs if tensor.op is not source]
    is_free = not any(other.control_inputs for other in (op, *others))
    is_plain = op.graph.is_fetchable(op) and not op.type.endswith(("Switch", "Enter"))
    return is_free and is_plain and all(other.type == "Const" for other in others)
