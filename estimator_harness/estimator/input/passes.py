"""Counts the batches in one pass over a training input, to tell how often the run repeated it."""

import contextlib
import time

import tensorflow as tf

from estimator_harness.compat.private import datasets
from estimator_harness.compat.tf_types import Session
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.graphs import ancestry

# Reading such an input once more could have effects.
_HAS_EFFECTS = (*ancestry.PYTHON_OPS, "Cache", "Snapshot", "Assign", "LookupTableInsert", "Print")
_MAX_SECS = 10


class PassCounter:
    """Made while the graph can still be changed."""

    def __init__(self, source: ModelInput) -> None:
        self._length = self._start = None
        if source.dataset is None or not source.may_end:
            return
        if (op := datasets.dataset_op(source.dataset)) is None:
            return
        if not any(name.startswith(_HAS_EFFECTS) for name in _types_behind(op)):
            self._length = source.dataset.cardinality()
            self._start = datasets.make_initializer(source.iterator, source.dataset)
            self._next = tf.group(source.tensors)

    def passes(self, session: Session, batches: int, run_seconds: float) -> float | None:
        """Call it after the last step, since it may move the input. None if it is not known."""
        if self._length is None:
            return None
        with contextlib.suppress(tf.errors.OpError):
            length = int(session.run(self._length))
            if length == tf.data.UNKNOWN_CARDINALITY:
                length = self._count(session, min(_MAX_SECS, 1 + run_seconds / 10))
            if length > 0:
                return round(batches / length, 2)
        return None

    def _count(self, session: Session, seconds: float) -> int:
        session.run(self._start)
        take, count, deadline = session.make_callable(self._next), 0, time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                take()
                count += 1
        except tf.errors.OutOfRangeError:
            return count
        return 0


def _types_behind(op: tf.Operation) -> set[str]:
    return ancestry.op_types(ancestry.ancestors([op]))
