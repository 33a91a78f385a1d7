"""Gives an order to each two ops of a step that use one variable, if either of them writes it.

In `tf.group(minimize_op, ema.apply(variables))`, an average sees the old weights or the new ones,
as the threads happen to run. The order chosen here is the one that such a race usually ends in:
what needs no batch goes first, then a read before a write, and then the op that was made first.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.graphs import ancestry

# A variable or a table, the op that should go first, and the op that should follow it.
_Conflict = tuple[tf.Operation, tf.Operation, tf.Operation]

# These hand on a handle, or a reference variable's own memory, and not a copy of its value.
_VIEWS = ("ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")
# These do so for some shapes, and read the variable for others.
_SOMETIMES_VIEWS = (
    "BroadcastTo",
    "Slice",
    "Split",
    "SplitV",
    "StridedSlice",
    "Transpose",
    "Unpack",
)
_NO_VALUE = (
    *("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"),
    *("IsVariableInitialized", "VarIsInitializedOp"),
)
_COUNTING = ("AssignAdd", "AssignSub")


def settle(ops: set[tf.Operation], *, is_shared: bool) -> list[str]:
    """Adds the waits that `ops` lack. Returns the names of the variables whose race is left.

    `is_shared` says that the user's code may also run some of the ops by themselves. Such a run
    would take along whatever they wait for, so they then wait only for what has no effect.
    """
    made = [op for op in next(iter(ops)).graph.get_operations() if op in ops]
    writers = ancestry.state_writers(ops)
    conflicts = _conflicts(writers, {op: n for n, op in enumerate(made)})
    readers = list(filter(ancestry.reads_input, made))
    effects = {*readers, *(op for op in made if op.type == "Placeholder")}
    effects.update(itertools.chain(*ancestry.writers(ops).values()))
    order = _Order(made, effects, conflicts)
    if not order.open_conflicts:
        return []
    batches, all_effects = order.bits(readers), order.bits(effects)
    at_start = ancestry.initializers()
    weights = {variable.op for variable in tf.compat.v1.trainable_variables()}

    def can_wait(state: tf.Operation, first: tf.Operation, then: tf.Operation) -> bool:
        if _is_nested(first) or op_facts.is_in_v1_loop(then):
            return False
        # A hook may feed an op in place of its inputs, which it hardly does for a weight's update.
        brought_anyway = order.built[then] if state in weights else 0
        is_harmless = not order.upto[first] & all_effects & ~brought_anyway
        return is_harmless or not (is_shared or then in at_start)

    left = []
    for state, *pair in order.open_conflicts:
        if order.has(*pair):
            continue
        first, then = sorted(pair, key=lambda op: bool(order.upto[op] & batches))
        if _is_nested(first):
            first, then = then, first
        if can_wait(state, first, then):
            graph_edits.add_control_input(then, first)
            order.add(first, then)
        else:
            left.append((state, first, then))
    return sorted({state.name for state, *pair in left if not order.has(*pair)})


class _Order:
    """Knows which of some ops wait for each other, with one bit for each of them."""

    def __init__(
        self, ops: list[tf.Operation], effects: set[tf.Operation], conflicts: list[_Conflict]
    ) -> None:
        tracked = {*effects, *(op for _, *pair in conflicts for op in pair)}
        self._bit = {op: 1 << n for n, op in enumerate(tracked)}
        # Each op and those that it waits for: as the model was built, and with the added waits.
        self.built = self.upto = _spread(ops, self._bit)
        self.open_conflicts = [conflict for conflict in conflicts if not self.has(*conflict[1:])]
        self.upto = {op: self.built[op] for _, *pair in self.open_conflicts for op in pair}

    def bits(self, ops: Iterable[tf.Operation]) -> int:
        return sum(self._bit[op] for op in ops)

    def has(self, one: tf.Operation, other: tf.Operation) -> bool:
        return bool(self.upto[one] & self._bit[other] or self.upto[other] & self._bit[one])

    def add(self, first: tf.Operation, then: tf.Operation) -> None:
        bit, gained = self._bit[then], self.upto[first]
        self.upto.update({op: bits | gained for op, bits in self.upto.items() if bits & bit})


def _spread(ops: list[tf.Operation], bits: dict[tf.Operation, int]) -> dict[tf.Operation, int]:
    """Gives each op its own bit and those of all that it waits for."""
    children = collections.defaultdict(list)
    for op in ops:
        for parent in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            children[parent].append(op)
    for put, take in ancestry.handovers(ops):
        children[put].append(take)
    found = {op: bits.get(op, 0) for op in ops}
    # An op is visited again if a loop, or an edit of the graph, leads back to it.
    pending = collections.OrderedDict.fromkeys(ops)
    while pending:
        op, _ = pending.popitem(last=False)
        for child in children[op]:
            if found[op] & ~found[child]:
                found[child] |= found[op]
                pending[child] = None
    return found


def _conflicts(
    by_state: dict[tf.Operation, list[tf.Operation]], place: dict[tf.Operation, int]
) -> list[_Conflict]:
    """Those of a read come first. `place` numbers all ops of the step, as they were made."""
    of_reads: list[_Conflict] = []
    of_writes: list[_Conflict] = []
    for state in sorted(by_state, key=place.__getitem__):
        writers = sorted(set(by_state[state]), key=place.__getitem__)
        # From the last one back, because to wait for that is often to wait for them all.
        users = set(_users(state, place.keys())) - set(writers)
        readers = sorted(users, key=place.__getitem__, reverse=True)
        for n, writer in enumerate(writers):
            of_reads += ((state, reader, writer) for reader in readers)
            earlier = (op for op in reversed(writers[:n]) if not (_counts(op) and _counts(writer)))
            of_writes += ((state, op, writer) for op in earlier)
    return of_reads + of_writes


def _counts(writer: tf.Operation) -> bool:
    """Integers add up to the same in any order."""
    is_read = any(tensor.consumers() for tensor in writer.outputs)
    return writer.type.startswith(_COUNTING) and writer.inputs[1].dtype.is_integer and not is_read


def _users(state: tf.Operation, ops: Collection[tf.Operation]) -> Iterator[tf.Operation]:
    """Leaves out those in a branch or a loop."""
    views = [state.outputs[0]]
    for view in views:
        for op in dict.fromkeys(op for op in view.consumers() if op in ops):
            if op.type.endswith(("Switch", "Enter", "Merge")) or op.type in _NO_VALUE:
                continue
            is_data = op.inputs[op.type == "Split"] is view
            # An assignment's result is the reference itself.
            is_reference = any(tensor.dtype != tensor.dtype.base_dtype for tensor in op.outputs)
            if is_data and (op.type in (*_VIEWS, *_SOMETIMES_VIEWS) or is_reference):
                views += op.outputs
            is_unused = op.type == "ReadVariableOp" and not op.outputs[0].consumers()
            if not (is_data and op.type in _VIEWS) and not is_unused:
                yield op


def _is_nested(op: tf.Operation) -> bool:
    """Nothing can wait for an op in a v1 branch or loop."""
    is_let_in = any(name.endswith(("Switch", "Enter")) for name in op_facts.relays_of_state(op))
    return is_let_in or not op.graph.is_fetchable(op) or op_facts.is_in_v1_loop(op)
