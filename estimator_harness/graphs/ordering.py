"""Settles races that stock graphs often have, in the way that they usually end."""

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.graphs import ancestry

_IS_INITIALIZED = ("VarIsInitializedOp", "IsVariableInitialized")
# These hand on a reference variable's own memory, and not a copy of its value.
_VIEWS = ("ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")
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


def use_before_updating(ops: set[tf.Operation]) -> None:
    """Makes each update of a trainable reference variable wait for the ops that use its old value.

    `minimize` sees to that for gradients. After a plain `tf.gradients`, a layer's kernel may be
    updated while the gradient of the layer below is still being computed from it.
    """
    variables = [variable.op for variable in tf.compat.v1.trainable_variables()]
    variables = [op for op in variables if op.type == "VariableV2"]
    if not variables:
        return
    writers = ancestry.writers(ops)
    all_writers = [writer for variable in variables for writer in writers.get(variable, ())]
    # No update comes before any of these, so waiting for them makes no cycle.
    early = ops - ancestry.descendants(all_writers, ops)
    users = {variable: _users(variable, early) for variable in variables}
    bits = {op: 1 << n for n, op in enumerate({op for found in users.values() for op in found})}
    # For each op, the users that it already waits for.
    awaited: dict[tf.Operation, int] = {}
    for op in filter(ops.__contains__, variables[0].graph.get_operations()):
        awaited[op] = bits.get(op, 0)
        for parent in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            awaited[op] |= awaited.get(parent, 0)
    # A hook may run another writer by itself, which must not come to take a batch.
    from_a_batch = ancestry.descendants(filter(ancestry.reads_input, ops), ops)
    for variable in variables:
        for writer in from_a_batch.intersection(writers.get(variable, ())):
            for user in () if op_facts.is_in_v1_loop(writer) else users[variable]:
                if not awaited[writer] & bits[user]:
                    graph_edits.add_control_input(writer, user)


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


def _users(variable: tf.Operation, ops: set[tf.Operation]) -> list[tf.Operation]:
    """Leaves out those in a branch or a loop, for which an op outside it can't wait."""
    found, views = set(), [variable]
    for view in views:
        for op in ops.intersection(view.outputs[0].consumers()):
            if op.type in _VIEWS and op.inputs[0].op is view:
                views.append(op)
            elif op.graph.is_fetchable(op) and not op.type.endswith(("Switch", "Enter", "Merge")):
                found.add(op)
    return ancestry.in_order(op for op in found if not op_facts.is_in_v1_loop(op))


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
