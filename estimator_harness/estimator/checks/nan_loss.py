"""Keeps what a step needs to explain a NaN loss, and then finds where the NaN came from."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.compat.tf_types import Session
from estimator_harness.graphs import ancestry, provenance

_GUARD = f"{ancestry.BOOKKEEPING}_nan"
_READS = ("ReadVariableOp", "ResourceGather", "VariableV2")


class NanTracer:
    """Made while the graph can still be changed. A step must run `op`.

    Each step leaves its batch in a variable, which copies nothing. With `guards`, the updates also
    wait until the loss is known not to be NaN, so that the weights are still those that made it so.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        batch: Mapping[str, tf.Tensor],
        step_ops: set[tf.Operation],
        *,
        guards: bool,
    ) -> None:
        self._loss, self.guards = loss, guards
        self._ops = ancestry.ancestors([loss], stop_at={t.op for t in batch.values()})
        self._batch = {
            name: tensor
            for name, tensor in batch.items()
            if tensor.op in self._ops and tensor.dtype.is_numpy_compatible
        }
        with loss.graph.name_scope(f"{_GUARD}/"):
            self.op = self._keep_batch() if self._batch else tf.no_op()
            if guards:
                self._guard(step_ops)

    def _keep_batch(self) -> tf.Operation:
        tensors = list(self._batch.values())
        handle = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=_GUARD)
        self._kept = tf.raw_ops.OptionalGetValue(
            optional=tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.variant),
            output_types=[tensor.dtype for tensor in tensors],
            output_shapes=[tf.TensorShape(None)] * len(tensors),
        )
        value = tf.raw_ops.OptionalFromValue(components=tensors)
        return tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _guard(self, step_ops: set[tf.Operation]) -> None:
        with tf.control_dependencies([self.op]):
            check = tf.raw_ops.Assert(condition=tf.equal(self._loss, self._loss), data=[_GUARD])
        # What does not depend on the batch can't have been spoilt by it.
        later = ancestry.descendants(filter(ancestry.reads_input, step_ops), step_ops)
        needed = ancestry.ancestors([self._loss])
        puts = [put for put, take in ancestry.handovers(step_ops) if take in needed]
        later -= needed | ancestry.ancestors(puts)
        for writer in {op for ops in ancestry.state_writers(later).values() for op in ops}:
            if not op_facts.is_in_v1_loop(writer):
                graph_edits.add_control_input(writer, check)

    @staticmethod
    def has_stopped(error: tf.errors.OpError) -> bool:
        return f"[{_GUARD}]" in error.message

    def last_batch(self, session: Session) -> dict[str, Any]:
        with contextlib.suppress(tf.errors.OpError):
            if self._batch:
                return dict(zip(self._batch, session.run(self._kept), strict=True))
        return {}

    def cause(self, session: Session, batch: Mapping[str, Any]) -> str | None:
        """A sentence on the first value that is not finite, if the batch gives one again."""
        feeds = {self._batch[name]: value for name, value in batch.items()}
        ops = self._ops
        if not self.guards:  # The step has changed the weights.
            ops = ops - ancestry.descendants((op for op in ops if op.type in _READS), ops)
        tensors = [
            tensor
            for op in filter(ops.__contains__, self._loss.graph.get_operations())
            for tensor in op.outputs
            if tensor.dtype.is_floating and op.graph.is_fetchable(op) and "Switch" not in op.type
        ]
        with graph_edits.adding_ops(self._loss.graph):
            # 2 for a NaN, 1 for an infinite value, and 0 for neither.
            checks = {t.name: _badness(t) for t in tensors}
        try:
            badness = session.run(checks, feeds)
        except tf.errors.OpError:
            return None
        start = (
            self._loss if self.guards else max(tensors, key=lambda t: badness[t.name], default=None)
        )
        if start is None or not badness.get(start.name):
            return None
        return self._describe(_origin(start, badness), badness, batch)

    def _describe(
        self, tensor: tf.Tensor, badness: Mapping[str, int], batch: Mapping[str, Any]
    ) -> str:
        op, value = tensor.op, "NaN" if badness[tensor.name] == 2 else "infinite"
        for name in (name for name in batch if self._batch[name] is tensor):
            place = ", ".join(map(str, np.argwhere(~np.isfinite(np.atleast_1d(batch[name])))[0]))
            return f"The input's '{name}' is {value} at [{place}]. Fix the data or the input_fn."
        if op.type in _READS:
            name = op.inputs[0].op.name if op.inputs else op.name
            return (
                f"The variable '{name}' is {value}, so an earlier update has overflowed. Lower the "
                "learning rate, or clip the gradients."
            )
        line = provenance.user_line(op)
        place = "" if op.name in line else f", at {line}"
        return (
            f"The first value that is not finite comes from the {op.type} op '{op.name}'{place}. "
            "Keep its inputs in range, or lower the learning rate."
        )


def _badness(tensor: tf.Tensor) -> tf.Tensor:
    is_bad = ~tf.reduce_all(tf.math.is_finite(tensor))
    return tf.cast(is_bad, tf.int32) + tf.cast(tf.reduce_any(tf.math.is_nan(tensor)), tf.int32)


def _origin(tensor: tf.Tensor, badness: Mapping[str, int]) -> tf.Tensor:
    """Walks back along the worst inputs, so that a mask's harmless infinity is not blamed."""
    seen = {tensor.name}
    while True:
        inputs = [t for t in tensor.op.inputs if badness.get(t.name) and t.name not in seen]
        if not inputs:
            return tensor
        tensor = max(inputs, key=lambda given: badness[given.name])
        seen.add(tensor.name)
