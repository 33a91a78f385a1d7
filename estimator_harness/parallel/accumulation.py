"""Computes a worker's slices one after another, in a loop inside the step."""

import tensorflow as tf

from estimator_harness.compat.private import graph_building, graph_edits
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, copying
from estimator_harness.parallel.flat_graph import ENTERS


class Accumulation:
    """Outside the loop, the ops that depend on `index` compute the worker's first slice."""

    def __init__(self, rank: int, turns: int) -> None:
        self._first = rank * turns
        self._turns = turns
        self.index = tf.compat.v1.placeholder_with_default(self._first, [])
        # The ops that run only once in a step, because they have effects or combine all slices.
        self.once: set[tf.Operation] = set()
        # Those that run in each turn, whether or not they depend on the slice.
        self.in_each_turn = {self.index.op}
        # The end of each loop, and the ops whose values it reads as they are at that time.
        self._loops: dict[tf.Operation, set[tf.Operation]] = {}
        # The outputs of all the loops.
        self.totals: list[tf.Tensor] = []

    def __call__(
        self, terms: list[tf.Tensor], pieces: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Adds up the terms of all turns, and joins their pieces."""
        results = [*terms, *pieces]
        needed = copying.needed_ops((result.op for result in results), self.once.__contains__)
        sources = [op for op in needed if op in self.in_each_turn or op.type in ENTERS]
        varying = ancestry.descendants(sources, needed)
        body = [op for op in needed if op in varying and op is not self.index.op]
        calls_python = any(ancestry.op_types([op]) & ancestry.PYTHON_OPS for op in body)
        if calls_python or ancestry.state_writers(body):
            raise UsageError(
                "With accumulate_steps, a branch or a loop of the model runs once for each part of "
                "a batch, but this one changes a variable or calls Python. Do that outside it, or "
                "leave accumulate_steps at 1."
            )
        inputs, controls = copying.inputs_of(body)

        def turn(index: tf.Tensor, *totals: tf.Tensor) -> list[tf.Tensor]:
            def replace(tensor: tf.Tensor) -> tf.Tensor:
                return index if tensor is self.index else tf.identity(tensor)

            own = copying.copy_ops(body, results, replace, name="slice")
            added = [total + term for total, term in zip(totals[: len(terms)], own, strict=False)]
            joined = [
                _appended(total, piece)
                for total, piece in zip(totals[len(terms) :], own[len(terms) :], strict=True)
            ]
            return [index + 1, *added, *joined]

        empties = [tf.zeros([], term.dtype) for term in terms]
        empties += [tf.zeros([0], piece.dtype) for piece in pieces]
        with tf.control_dependencies(controls):
            _, *totals = graph_building.functional_while(
                lambda index, *_: index < self._first + self._turns,
                turn,
                [tf.constant(self._first), *empties],
                [tf.TensorShape([]), *[tf.TensorShape(None)] * len(results)],
            )
        self.once.update(total.op for total in totals)
        self._loops[totals[0].op] = set(map(_aliased, inputs))
        self.totals += totals
        return totals[: len(terms)], totals[len(terms) :]

    def hold_back_updates(self, step: list[tf.Tensor | tf.Operation]) -> None:
        """Delays updates until the last loop, which must see the variables as they were."""
        if len(self._loops) < 2:
            return
        later = ancestry.descendants((total.op for total in self.totals), ancestry.ancestors(step))
        updates = ancestry.state_writers(later)
        for loop, variables in self._loops.items():
            early = ancestry.ancestors([loop])
            for variable in ancestry.in_order(variables & updates.keys()):
                if not early.isdisjoint(updates[variable]):
                    raise UsageError(
                        "accumulate_steps can't be used when a gradient waits for an update of "
                        f"'{variable.name}', because the batch's parts are then computed twice. "
                        "Group the updates with tf.group, or leave accumulate_steps at 1."
                    )
                for update in updates[variable]:
                    graph_edits.add_control_input(update, loop)


def _aliased(tensor: tf.Tensor) -> tf.Operation:
    """Looks behind Identity ops, which hand on a variable's memory and not its value."""
    while tensor.op.type in ("Identity", "RefIdentity"):
        tensor = tensor.op.inputs[0]
    return tensor.op


def _appended(total: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
    """Appends a piece. The first total is empty, and must be given the shape of a piece's rows."""
    shape = tf.concat([tf.shape(total)[:1], tf.shape(piece)[1:]], 0)
    return tf.concat([tf.reshape(total, shape), piece], 0)
