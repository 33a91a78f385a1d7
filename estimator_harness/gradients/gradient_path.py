"""The one path that gradients take: unscale, agree on overflow, apply.

with GradientPath(...).active() as path:
    ...                    # the model_fn, whose wrapped optimizers call `take` and `apply`
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private.optimizers import ScaleSetting
from estimator_harness.compat.tf_types import Variable
from estimator_harness.errors import UsageError
from estimator_harness.gradients.loss_scale import LossScale, all_finite, state_variable
from estimator_harness.graphs import ancestry

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
Pairs: TypeAlias = list[tuple[Gradient, Variable]]

_active: contextvars.ContextVar["GradientPath | None"] = contextvars.ContextVar(
    "gradient_path", default=None
)


def active_path() -> "GradientPath | None":
    """The path of the training graph that is being built."""
    return _active.get()


def take(
    compute: Callable[[tf.Tensor | None], Iterable[Any]], *, has_own_scale: bool = False
) -> Pairs:
    """Returns the gradients of the loss without its scale.

    Args:
        compute: Returns the pairs, for the loss times its argument unless that is None.
        has_own_scale: Whether a stock loss-scale optimizer sees to the scaling.
    """
    path = active_path()
    return path.take(compute, has_own_scale) if path else list(compute(None))


def is_shard(variable: Variable) -> bool:
    """Whether a variable holds this worker's part of a table, whose gradient is its own."""
    return getattr(variable, "is_shard", False)


class GradientPath:
    def __init__(
        self, collective: Collective, scale_setting: Callable[[], ScaleSetting | None]
    ) -> None:
        self.workers = collective.size
        self.scales_in_function = False
        # The loss scale in force, ours or a stock optimizer's.
        self.reported_scale: Variable = None
        self._collective = collective
        self.scale_setting = scale_setting
        self._scale: LossScale | None = None
        # For each op that gives an unscaled gradient, a flag that says whether all gradients taken
        # with it are finite.
        self._is_finite: dict[tf.Operation, tf.Tensor] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator["GradientPath"]:
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """Lets an optimizer call its base class, or an optimizer inside it, undisturbed."""
        token = _active.set(None)
        try:
            yield
        finally:
            _active.reset(token)

    def take(
        self, compute: Callable[[tf.Tensor | None], Iterable[Any]], has_own_scale: bool
    ) -> Pairs:
        setting = None if has_own_scale else self.scale_setting()
        if setting and self._scale is None:
            self._scale = LossScale(setting)
            self.reported_scale = self._scale.variable
        scale = self._scale.value if self._scale and setting else None
        self.scales_in_function |= bool(setting) and _is_in_function()
        with self._suspended():
            pairs = _converted(compute(scale))
        return self._watch(pairs, scale) if setting or has_own_scale else pairs

    def apply(
        self, update: Callable[[Pairs], Any], given: Iterable[Any], has_own_scale: bool
    ) -> Any:
        """Calls `update` with the gradients, unless they have overflowed."""
        pairs = _converted(given)
        is_scaled = not has_own_scale and self.scale_setting() is not None
        if is_scaled and not all(
            self._finite_flags([(gradient, variable)])
            for gradient, variable in pairs
            if gradient is not None
        ):
            raise UsageError(
                "The optimizer got gradients that went round the loss scale, and small ones would "
                "round to zero. Take them with context.gradients(loss, variables), or with the "
                "wrapped optimizer's own minimize, after the precision has been set. To add up the "
                "gradients of several batches, set accumulate_steps."
            )
        if has_own_scale and not self._finite_flags(pairs):
            pairs = self._watch(pairs, None)
        with self._suspended():
            if not is_scaled:
                return update(pairs)
            return _unless_overflowed(
                tf.reduce_all(self._finite_flags(pairs)), lambda: update(pairs)
            )

    @property
    def watched(self) -> set[tf.Operation]:
        """The ops that give the gradients whose overflows are counted."""
        return set(self._is_finite)

    def _watch(self, pairs: Pairs, scale: tf.Tensor | None) -> Pairs:
        """Takes our own scale out of the gradients, and notes whether they are finite."""
        with tf.name_scope("harness_gradients"):
            pairs = [
                (None if gradient is None else _divided(gradient, scale), variable)
                for gradient, variable in pairs
            ]
            present = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
            if present:
                has_shards = any(is_shard(variable) for _, variable in present)
                is_finite = self._agree_on_finite([gradient for gradient, _ in present], has_shards)
                parts = (part for gradient, _ in present for part in _parts_of(gradient))
                self._is_finite.update((part.op, is_finite) for part in parts)
        return pairs

    def _agree_on_finite(self, gradients: Iterable[Gradient], has_shards: bool) -> tf.Tensor:
        # A table's gradient may overflow in one worker's shard alone.
        is_finite = all_finite([_parts_of(gradient)[0] for gradient in gradients])
        if has_shards and self.workers > 1:
            is_finite = tf.equal(
                self._collective.all_reduce(tf.cast(is_finite, tf.int32)), self.workers
            )
        return is_finite

    def _behind(self, pairs: Pairs) -> set[tf.Operation]:
        ops = (ancestry.op_of(gradient) for gradient, _ in pairs if gradient is not None)
        return ancestry.ancestors(ops, control=False, stop_at=self._is_finite)

    def _finite_flags(self, pairs: Pairs) -> list[tf.Tensor]:
        flags = {self._is_finite[op].op for op in self._behind(pairs) if op in self._is_finite}
        return [op.outputs[0] for op in ancestry.in_order(flags)]

    def count_overflows(self, train_op: tf.Operation, ops: set[tf.Operation]) -> tf.Tensor | None:
        """Adjusts the scale after `train_op`, and returns the number of overflows in a row."""
        flags = {flag.op for op, flag in self._is_finite.items() if op in ops}
        if not flags:
            return None
        streak = state_variable("overflows_in_a_row", 0)
        with tf.control_dependencies([train_op]):
            is_finite = tf.reduce_all([op.outputs[0] for op in ancestry.in_order(flags)])
            updates = [self._scale.update(is_finite)] if self._scale else []
            count = tf.where(is_finite, 0, streak + 1)
        with tf.control_dependencies([*updates, streak.assign(count, read_value=False)]):
            return tf.identity(count)


def _is_in_function() -> bool:
    return tf.compat.v1.get_default_graph().building_function


def _parts_of(gradient: tf.Tensor | tf.IndexedSlices) -> list[tf.Tensor]:
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return [gradient.values, gradient.indices] if is_sparse else [gradient]


def _divided(gradient: tf.Tensor | tf.IndexedSlices, scale: tf.Tensor | None) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = _divided(gradient.values, scale)
        return tf.IndexedSlices(values, tf.identity(gradient.indices), gradient.dense_shape)
    return tf.identity(gradient) if scale is None else gradient / tf.cast(scale, gradient.dtype)


def _converted(pairs: Iterable[Any]) -> Pairs:
    converted = []
    for gradient, variable in pairs:
        if not isinstance(gradient, tf.IndexedSlices | None):
            gradient = tf.convert_to_tensor(gradient)
        converted.append((gradient, variable))
    return converted


def _unless_overflowed(is_finite: tf.Tensor, update: Callable[[], Any]) -> tf.Operation:
    global_step = tf.compat.v1.train.get_global_step()
    scope = tf.compat.v1.get_default_graph().get_name_scope()
    counts_steps = False

    def apply() -> tf.Tensor:
        nonlocal counts_steps
        graph = tf.compat.v1.get_default_graph()
        with graph.name_scope(f"{scope}/" if scope else None):  # Slots keep their usual names.
            result = tf.group(update())
        handle = graph.capture(global_step.handle) if graph.building_function else global_step
        counts_steps = handle.op in ancestry.writers(ancestry.ancestors([result]))
        with tf.control_dependencies([result]):
            return tf.constant(True)

    def skip() -> tf.Tensor:
        # A skipped step counts too, where the update would have counted it.
        with tf.control_dependencies([global_step.assign_add(1)] if counts_steps else []):
            return tf.constant(False)

    return tf.cond(is_finite, apply, skip).op
