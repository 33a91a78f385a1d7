"""Gives an order to each two ops of a step that use one variable, if either of them writes it.

In `tf.group(minimize_op, ema.apply(variables))`, an average sees the old weights or the new ones,
as the threads happen to run. The order chosen here is the one that such a race usually ends in:
what needs no batch goes first, then a read before a write, and then the op that was made first.
"""

import collections
import itertools
from collections.abc import Iterator

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.graphs import ancestry

# Each tensor waits for its op. Feeding it True takes that wait out of a run, and the op with it.
Gates = dict[tf.Tensor, tf.Operation]

# These hand on a handle, or a reference variable's own memory, and not a copy of its value.
_VIEWS = ("ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")
_NO_VALUE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")


def settle(ops: set[tf.Operation]) -> Gates:
    """Adds the waits that `ops` lack. Nothing can wait for an op in a v1 branch or loop.

    A wait that would make another run change the model, or take a batch, goes through a gate.
    """
    made = [op for op in next(iter(ops)).graph.get_operations() if op in ops]
    place = {op: n for n, op in enumerate(made)}
    pairs = sorted(_conflicts(ops, place), key=lambda pair: (pair[0], place[pair[2]]))
    readers = [op for op in made if ancestry.reads_input(op)]
    effects = [*readers, *(op for op in made if op.type == "Placeholder")]
    effects += itertools.chain(*ancestry.writers(ops).values())
    order = _Order(made, {*effects, *(op for _, *pair in pairs for op in pair)})
    batches, all_effects = order.bits(readers), order.bits(effects)
    gates: Gates = {}
    for _, first, then in pairs:
        if order.has(first, then):
            continue
        needs_batch = [bool(order.upto[op] & batches) for op in (first, then)]
        if needs_batch == [True, False] or (needs_batch[1] == needs_batch[0] and _is_nested(first)):
            first, then = then, first
        if _is_nested(first) or op_facts.is_in_v1_loop(then):
            continue
        is_harmless = not order.upto[first] & all_effects & ~order.built[then]
        graph_edits.add_control_input(then, first if is_harmless else _gate(first, gates))
        order.add(first, then)
    return gates


class _Order:
    """Knows which of some ops wait for each other, with one bit for each of them."""

    def __init__(self, ops: list[tf.Operation], tracked: set[tf.Operation]) -> None:
        self._bit = {op: 1 << n for n, op in enumerate(tracked)}
        children = collections.defaultdict(list)
        for op in ops:
            for parent in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
                children[parent].append(op)
        found = {op: self._bit.get(op, 0) for op in ops}
        # An op is visited again if a loop, or an edit of the graph, leads back to it.
        pending = collections.OrderedDict.fromkeys(ops)
        while pending:
            op, _ = pending.popitem(last=False)
            for child in children[op]:
                if found[op] & ~found[child]:
                    found[child] |= found[op]
                    pending[child] = None
        # Each op and those that it waits for, as the model was built and with the added waits.
        self.built = {op: found[op] for op in tracked}
        self.upto = dict(self.built)

    def bits(self, ops: list[tf.Operation]) -> int:
        return sum(self._bit[op] for op in set(ops))

    def has(self, one: tf.Operation, other: tf.Operation) -> bool:
        return bool(self.upto[one] & self._bit[other] or self.upto[other] & self._bit[one])

    def add(self, first: tf.Operation, then: tf.Operation) -> None:
        bit, gained = self._bit[then], self.upto[first]
        self.upto.update({op: bits | gained for op, bits in self.upto.items() if bits & bit})


def _conflicts(
    ops: set[tf.Operation], place: dict[tf.Operation, int]
) -> Iterator[tuple[bool, tf.Operation, tf.Operation]]:
    """Yields whether both ops write, the one that should go first, and the other."""
    by_state = ancestry.state_writers(ops)
    for state in sorted(by_state, key=place.__getitem__):
        writers = sorted(set(by_state[state]), key=place.__getitem__)
        # From the last one back, because to wait for that is often to wait for them all.
        readers = sorted(_users(state, ops) - set(writers), key=place.__getitem__, reverse=True)
        for n, writer in enumerate(writers):
            yield from ((False, reader, writer) for reader in readers)
            yield from ((True, earlier, writer) for earlier in reversed(writers[:n]))


def _users(state: tf.Operation, ops: set[tf.Operation]) -> set[tf.Operation]:
    found, views = set(), [state]
    for view in views:
        for op in ops.intersection(view.outputs[0].consumers()):
            if op.type in _VIEWS and op.inputs[0].op is view:
                views.append(op)
            elif not op.type.endswith(("Switch", "Enter", "Merge", "Initialized", "InitializedOp")):
                found.add(op)
    return {op for op in found if op.type not in _NO_VALUE}


def _is_nested(op: tf.Operation) -> bool:
    """An imported graph shows its branches and loops only by their ops."""
    is_let_in = any(tensor.op.type.endswith(("Switch", "Enter")) for tensor in op.inputs)
    return is_let_in or not op.graph.is_fetchable(op) or op_facts.is_in_v1_loop(op)


def _gate(first: tf.Operation, gates: Gates) -> tf.Operation:
    with first.graph.as_default(), tf.name_scope("harness_gate"):
        with tf.control_dependencies([first]):
            gate = tf.constant(True)
        gates[gate] = first
        # A feed replaces only the uses of a value, and Grappler removes a use that has no effect.
        return tf.raw_ops.Assert(condition=gate, data=[gate])
