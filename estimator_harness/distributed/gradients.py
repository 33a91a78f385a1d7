"""The one path that gradients take from a loss to an optimizer: accumulate, then average.

    with GradientPath(collective, ...).active() as path:
        ...                        # the model_fn, whose wrapped optimizers call path.reduce
    path.check(train_op)

A step of several batches needs no branch in the graph: the loop runs `accumulate_op` on all
batches but the last, and the model's own train_op on that one.
"""

import collections
import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.distributed.collective import Collective
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, random_ops

# A dense tensor, IndexedSlices or None.
Gradient = Any

_active: contextvars.ContextVar["GradientPath | None"] = contextvars.ContextVar(
    "gradient_path", default=None
)


def active_path() -> "GradientPath | None":
    """The path of the training graph that is being built, if it has anything to do."""
    return _active.get()


def _is_local_source(op: tf.Operation) -> bool:
    """Whether an op's value may differ between workers, or between the batches of a step."""
    return ancestry.reads_input(op) or random_ops.is_random(op.type) or op.type == "Placeholder"


class GradientPath:
    def __init__(self, collective: Collective, *, accumulate_steps: int, compress: bool) -> None:
        self._collective = collective
        self._accumulate_steps = accumulate_steps
        self._compress = compress
        self._reduced: set[tf.Operation] = set()
        self._accumulations: list[tf.Operation] = []
        self.own_variables: list[tf.Variable] = []
        self.reduced_late = False

    @property
    def shares(self) -> int:
        """Into how many batches a global batch is cut."""
        return self._collective.size * self._accumulate_steps

    @property
    def setting(self) -> str:
        """The config that makes this path necessary, for messages."""
        if self._collective.size > 1:
            return f"workers={self._collective.size}"
        return f"accumulate_steps={self._accumulate_steps}"

    @contextlib.contextmanager
    def active(self) -> Iterator["GradientPath"]:
        token = _active.set(self if self.shares > 1 else None)
        try:
            yield self
        finally:
            _active.reset(token)

    def reduce(self, gradients: Sequence[Gradient], *, late: bool = False) -> list[Gradient]:
        """Returns the gradients of the global batch. Those that already are stay as they are.

        Args:
            late: Whether the model has had the gradients in its hands before this call.
        """
        result = [_as_gradient(gradient) for gradient in gradients]
        pending = self._unreduced(result)
        if not pending:
            return result
        self.reduced_late |= late
        with tf.name_scope("harness_gradients"):
            totals = [self._accumulate(result[index]) for index in pending]
            for index, mean in zip(pending, self._average(totals), strict=True):
                result[index] = mean
                self._reduced.update(part.op for part in _parts(mean))
        return result

    def _unreduced(self, gradients: Sequence[Gradient]) -> list[int]:
        ops = {i: ancestry.op_of(each) for i, each in enumerate(gradients) if each is not None}
        if not self._reduced:
            return list(ops)
        behind = ancestry.ancestors(ops.values(), control=False, stop_at=self._reduced)
        reduced = ancestry.fed_by(self._reduced.__contains__, behind) - self._local(behind)
        return [index for index, op in ops.items() if op not in reduced]

    def _local(self, ops: set[tf.Operation]) -> set[tf.Operation]:
        return ancestry.fed_by(_is_local_source, ops, stop_at=self._reduced)

    def _accumulate(self, gradient: Gradient) -> Gradient:
        """Adds the step's earlier batches to `gradient`, and forgets them for the next step."""
        if self._accumulate_steps == 1:
            return gradient
        if internals.is_in_control_flow():
            raise UsageError(
                "accumulate_steps can't reach gradients inside a tf.cond, a loop or a tf.function. "
                "Take them outside it, with context.gradients."
            )
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        totals = [self._accumulate_part(part, is_sparse) for part in _parts(gradient)]
        return tf.IndexedSlices(*totals, gradient.dense_shape) if is_sparse else totals[0]

    def _accumulate_part(self, part: tf.Tensor, is_sparse: bool) -> tf.Tensor:
        with tf.init_scope():
            # Of no fixed shape: a gradient's may be unknown, and sparse rows pile up.
            empty = tf.zeros([0] if is_sparse else [], part.dtype)
            store = tf.compat.v1.Variable(
                empty, False, collections=[], use_resource=True, shape=tf.TensorShape(None)
            )
        if is_sparse:
            flat = tf.concat([store.read_value(), tf.reshape(part, [-1])], 0)
            total = tf.reshape(flat, tf.concat([[-1], tf.shape(part)[1:]], 0))
            total.set_shape(part.shape[:0].concatenate([None]).concatenate(part.shape[1:]))
        else:
            flat = total = tf.ensure_shape(store.read_value() + part, part.shape)
        self.own_variables.append(store)
        self._accumulations.append(store.assign(flat, read_value=False))
        with tf.control_dependencies([total]):
            cleared = store.assign(empty, read_value=False)
        with tf.control_dependencies([cleared]):
            return tf.identity(total)

    def _average(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        means: list[Gradient] = list(gradients)
        dense = collections.defaultdict(list)
        for index, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                values = self._send(self._collective.concat, gradient.values)
                indices = tf.identity(self._collective.concat(gradient.indices))
                means[index] = tf.IndexedSlices(values, indices, gradient.dense_shape)
            elif self._collective.size == 1:
                means[index] = gradient / self.shares
            else:
                dense[gradient.dtype].append(index)
        for group in dense.values():  # One round for all, since latency rules.
            flat = [tf.reshape(gradients[index], [-1]) for index in group]
            fused = self._send(self._collective.sum, tf.concat(flat, 0))
            pieces = tf.split(fused, tf.stack([tf.size(each) for each in flat]), num=len(flat))
            for index, piece in zip(group, pieces, strict=True):
                means[index] = tf.reshape(piece, tf.shape(gradients[index]))
                means[index].set_shape(gradients[index].shape)
        return means

    def _send(self, operation: Any, tensor: tf.Tensor) -> tf.Tensor:
        share = tensor / self.shares  # First, so that the sum stays within float16's range.
        if self._compress and self._collective.size > 1:
            return tf.cast(operation(tf.cast(share, tf.float16)), tensor.dtype)
        return operation(share)

    def local_writers(self, ops: set[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
        """The variables that `ops` change by a value of this one batch, with the ops that do."""
        return ancestry.writers(self._local(ops))

    def check(self, ops: set[tf.Operation]) -> None:
        """Refuses a train_op, given as all its ops, that would train on one share alone."""
        if self.shares == 1:
            return
        local = self.local_writers(ops)
        names = [each.op.name for each in tf.compat.v1.trainable_variables() if each.op in local]
        if names or not self._reduced & ops:
            which = f"'{names[0]}'" if names else "the model"
            raise UsageError(
                f"With {self.setting}, gradients must be averaged, but those that train {which} "
                "are not. Wrap each optimizer: optimizer = context.wrap_optimizer(optimizer)"
            )

    def accumulate_op(self, ops: set[tf.Operation]) -> tf.Operation:
        """What to run in place of a train_op, given as all its ops, until a step's last batch."""
        stores = {store.op for store in self.own_variables}
        written = ancestry.writers(ops)
        accumulations = [op for op in self._accumulations if op.inputs[0].op in written]
        if ancestry.ancestors(accumulations) & self._reduced:
            raise UsageError(
                "accumulate_steps can't be used when one gradient waits for another's update, "
                "because the first is only applied at the end of a step. Group the optimizers' "
                "ops with tf.group, or leave accumulate_steps at 1."
            )
        # Such as batch norm's statistics, which should see every batch.
        side_effects = [
            op
            for resource, writers in self.local_writers(ops).items()
            for op in writers
            if resource not in stores
            and op.graph.is_fetchable(op)
            and not ancestry.ancestors([op]) & self._reduced
        ]
        return tf.group(*accumulations, *ancestry.in_order(side_effects))


def _as_gradient(value: Any) -> Gradient:
    if value is None or isinstance(value, tf.IndexedSlices):
        return value
    return tf.convert_to_tensor(value)


def _parts(gradient: Gradient) -> list[tf.Tensor]:
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [gradient]
