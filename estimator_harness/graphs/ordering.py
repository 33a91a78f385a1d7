"""Settles a race that many train_ops have: reading the global step while they count it."""

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs import ancestry


def read_before_writing(variable: tf.Variable, ops: set[tf.Operation]) -> None:
    """Makes the writes among `ops` wait for the reads that wait for nothing.

    With `tf.group(update, step.assign(step + 1))`, a learning rate nearly always sees the old
    step, and otherwise the new one, as the threads happen to run.
    """
    writers = ancestry.writers(ops).get(variable.op, [])
    sources, readers = [variable.op], set()
    while sources:
        source = sources.pop()
        for op in source.outputs[0].consumers():
            if op not in ops or op in writers or not _waits_only_for(op, source):
                continue
            if op.type == "Identity":  # It hands on the variable itself, and not its value.
                sources.append(op)
            else:
                readers.add(op)
    for writer in writers:
        if not internals.is_in_v1_loop(writer):
            for reader in ancestry.in_order(readers):
                internals.add_control_input(writer, reader)


def _waits_only_for(op: tf.Operation, source: tf.Operation) -> bool:
    others = [each.op for each in op.inputs if each.op is not source]
    is_free = not any(each.control_inputs for each in (op, *others))
    is_plain = op.graph.is_fetchable(op) and not op.type.endswith(("Switch", "Enter"))
    return is_free and is_plain and all(each.type == "Const" for each in others)
