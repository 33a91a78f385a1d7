"""Computes a worker's slices one after another, in a loop inside the step."""

import tensorflow as tf

from estimator_harness.compat import graph_building
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, copying


class Accumulation:
    """Outside the loop, the ops that depend on `index` compute the worker's first slice."""

    def __init__(self, rank: int, turns: int) -> None:
        self._first, self._turns = rank * turns, turns
        self.index = tf.compat.v1.placeholder_with_default(self._first, [])
        # The ops that run once in a step, because they have effects or are of all slices.
        self.once: set[tf.Operation] = set()
        # Those that run in each turn, whether or not they depend on the slice.
        self.in_each_turn = {self.index.op}

    def __call__(
        self, terms: list[tf.Tensor], pieces: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Adds up the terms of all turns, and joins their pieces."""
        results = [*terms, *pieces]
        needed = copying.needed_ops((each.op for each in results), self.once.__contains__)
        varying = ancestry.descendants(self.in_each_turn.intersection(needed), needed)
        body = [op for op in needed if op in varying and op is not self.index.op]
        if any(ancestry.op_types([op]) & ancestry.PYTHON_OPS for op in body) or (
            ancestry.state_writers(body)
        ):
            raise UsageError(
                "With accumulate_steps, a branch or a loop of the model runs once for each part of "
                "a batch, but this one changes a variable or calls Python. Do that outside it, or "
                "leave accumulate_steps at 1."
            )
        _, controls = copying.inputs_of(body)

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

        empties = [tf.zeros([], each.dtype) for each in terms]
        empties += [tf.zeros([0], each.dtype) for each in pieces]
        with tf.control_dependencies(controls):
            _, *totals = graph_building.functional_while(
                lambda index, *_: index < self._first + self._turns,
                turn,
                [tf.constant(self._first), *empties],
                [tf.TensorShape([]), *[tf.TensorShape(None)] * len(results)],
            )
        self.once.update(each.op for each in totals)
        return totals[: len(terms)], totals[len(terms) :]


def _appended(total: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
    """The first total is empty, and has not the shape of a piece's rows."""
    shape = tf.concat([tf.shape(total)[:1], tf.shape(piece)[1:]], 0)
    return tf.concat([tf.reshape(total, shape), piece], 0)
