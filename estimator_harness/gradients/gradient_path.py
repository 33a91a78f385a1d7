"""The one path that gradients take: accumulate, average, unscale, agree on overflow, apply.

with GradientPath(...).active() as path:
    ...                    # the model_fn, whose wrapped optimizers call `take` and `apply`
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import internals
from estimator_harness.compat.optimizers import ScaleSetting
from estimator_harness.errors import UsageError
from estimator_harness.gradients import averaging
from estimator_harness.gradients.loss_scale import LossScale, all_finite, state_variable
from estimator_harness.graphs import ancestry, random_ops

# Gradients, each with its variable. A gradient is a tensor, IndexedSlices or None.
Pairs = list[tuple[Any, Any]]

_active: contextvars.ContextVar["GradientPath | None"] = contextvars.ContextVar(
    "gradient_path", default=None
)


def active_path() -> "GradientPath | None":
    """The path of the training graph that is being built."""
    return _active.get()


def take(
    compute: Callable[[tf.Tensor | None], Iterable[Any]], *, has_own_scale: bool = False
) -> Pairs:
    """Returns the global batch's gradients.

    Args:
        compute: Returns one batch's pairs, for the loss times its argument unless that is None.
        has_own_scale: Whether a stock loss-scale optimizer sees to the scaling.
    """
    path = active_path()
    return path.take(compute, has_own_scale) if path else list(compute(None))


def is_shard(variable: Any) -> bool:
    """Whether a variable holds this worker's part of a table, whose gradient is its own."""
    return getattr(variable, "is_shard", False)


def _is_local_source(op: tf.Operation) -> bool:
    """Whether an op's value may differ between workers, or between the batches of a step."""
    return ancestry.reads_input(op) or random_ops.is_random(op.type) or op.type == "Placeholder"


class GradientPath:
    def __init__(
        self,
        collective: Collective,
        *,
        accumulate_steps: int,
        compress: bool,
        scale_setting: Callable[[], ScaleSetting | None],
    ) -> None:
        self.workers = collective.size
        # Into how many batches a global batch is cut.
        self.shares = collective.size * accumulate_steps
        self.accumulator = averaging.Accumulator()
        # The ops that give gradients of the global batch.
        self.reduced: set[tf.Operation] = set()
        # Whether the model has had gradients in its hands before they were.
        self.reduced_late = False
        # Whether any gradient has come through here.
        self.has_updates = False
        # The names of the variables that wrapped optimizers update in a branch or a function.
        self.updated_in_functions: set[str] = set()
        self.scales_in_function = False
        # The loss scale in force, ours or a stock optimizer's.
        self.reported_scale: Any = None
        self._collective = collective
        self._accumulates = accumulate_steps > 1
        self._compress = compress
        self.scale_setting = scale_setting
        self._scale: LossScale | None = None
        # For the reduced ops of a scaled loss: whether all that were reduced with it are finite.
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
        if self.shares == 1 and not (setting or has_own_scale):
            return pairs
        return self._reduce(pairs, self._unreduced(pairs), scale, is_scaled=has_own_scale)

    def apply(
        self, update: Callable[[Pairs], Any], given: Iterable[Any], has_own_scale: bool
    ) -> Any:
        """Calls `update` with the global batch's gradients, unless they have overflowed."""
        pairs = _converted(given)
        if _is_in_function():
            trained = (variable for gradient, variable in pairs if gradient is not None)
            self.updated_in_functions.update(variable.op.name for variable in trained)
        is_scaled = not has_own_scale and self.scale_setting() is not None
        pending = self._unreduced(pairs) if self.shares > 1 or has_own_scale else []
        if is_scaled and not all(
            self._finite_flags([pair]) for pair in pairs if pair[0] is not None
        ):
            raise UsageError(
                "The optimizer got gradients that went round the loss scale, and small ones would "
                "round to zero. Take them with context.gradients(loss, variables), or with the "
                "wrapped optimizer's own minimize, after the precision has been set. To add up the "
                "gradients of several batches, set accumulate_steps."
            )
        if pending and has_own_scale and self.shares > 1 and internals.is_in_control_flow():
            raise UsageError(
                "Each worker's loss-scale optimizer would decide alone whether to skip a step. "
                "Wrap the outer one: context.wrap_optimizer(LossScaleOptimizer(optimizer))"
            )
        self.reduced_late |= self.shares > 1 and any(not is_shard(pairs[i][1]) for i in pending)
        pairs = self._reduce(pairs, pending, None, is_scaled=has_own_scale)
        with self._suspended():
            if not is_scaled:
                return update(pairs)
            return _unless_overflowed(
                tf.reduce_all(self._finite_flags(pairs)), lambda: update(pairs)
            )

    def _reduce(
        self, pairs: Pairs, pending: Sequence[int], scale: tf.Tensor | None, *, is_scaled: bool
    ) -> Pairs:
        self.has_updates |= bool(pending)
        gradients = {index: pairs[index][0] for index in pending}
        shared = [index for index in pending if not is_shard(pairs[index][1])]
        with tf.name_scope("harness_gradients"):
            for index, gradient in gradients.items():
                if self._accumulates:
                    gradient = self.accumulator.total(gradient)
                # Before the sum, which then stays within float16's range.
                gradients[index] = averaging.divided(gradient, self.shares)
            if self.workers > 1:
                sums = averaging.sum_over_workers(
                    [gradients[index] for index in shared],
                    self._collective,
                    compress=self._compress,
                )
                gradients.update(zip(shared, sums, strict=True))
            if scale is not None:  # After it, since small gradients need the scale if compressed.
                gradients = {i: averaging.divided(each, scale) for i, each in gradients.items()}
            ops = [part.op for each in gradients.values() for part in averaging.parts_of(each)]
            self.reduced.update(ops)
            if gradients and (is_scaled or scale is not None):
                is_finite = self._agree_on_finite(gradients.values(), len(shared) < len(pending))
                self._is_finite.update(dict.fromkeys(ops, is_finite))
        return [
            (gradients.get(i, gradient), variable) for i, (gradient, variable) in enumerate(pairs)
        ]

    def _agree_on_finite(self, gradients: Iterable[Any], has_shards: bool) -> tf.Tensor:
        # An overflow anywhere is in every worker's average, but in one worker's shard alone.
        is_finite = all_finite([averaging.parts_of(gradient)[0] for gradient in gradients])
        if has_shards and self.workers > 1:
            is_finite = tf.equal(self._collective.sum(tf.cast(is_finite, tf.int32)), self.workers)
        return is_finite

    def _behind(self, pairs: Pairs) -> set[tf.Operation]:
        ops = (ancestry.op_of(gradient) for gradient, _ in pairs if gradient is not None)
        return ancestry.ancestors(ops, control=False, stop_at=self.reduced)

    def _finite_flags(self, pairs: Pairs) -> list[tf.Tensor]:
        flags = {self._is_finite[op].op for op in self._behind(pairs) if op in self._is_finite}
        return [op.outputs[0] for op in ancestry.in_order(flags)]

    def _unreduced(self, pairs: Pairs) -> list[int]:
        behind = self._behind(pairs) if self.reduced else set()
        done = ancestry.fed_by(self.reduced.__contains__, behind) - self.local_ops(behind)
        present = ((i, gradient) for i, (gradient, _) in enumerate(pairs) if gradient is not None)
        return [index for index, gradient in present if ancestry.op_of(gradient) not in done]

    def local_ops(self, ops: set[tf.Operation]) -> set[tf.Operation]:
        """Those of `ops` whose value may be of this one batch."""
        return ancestry.fed_by(_is_local_source, ops, stop_at=self.reduced)

    def local_writers(self, ops: set[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
        """The variables that `ops` change by a value of this one batch, with the ops that do."""
        return ancestry.writers(self.local_ops(ops))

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

    def accumulate_op(self, ops: set[tf.Operation]) -> tf.Operation:
        """What to run in place of a train_op, given as all its ops, until a step's last batch."""
        keep_ops = [op for op in self.accumulator.keep_ops if op.inputs[0].op in ops]
        if ancestry.ancestors(keep_ops) & self.reduced:
            raise UsageError(
                "accumulate_steps can't be used when one gradient waits for another's update, "
                "because the first is only applied at the end of a step. Group the optimizers' "
                "ops with tf.group, or leave accumulate_steps at 1."
            )
        # Such as batch norm's statistics, which should see every batch.
        side_effects = [
            op
            for writers in self.local_writers(ops).values()
            for op in writers
            if op.graph.is_fetchable(op) and not ancestry.ancestors([op]) & self.reduced
        ]
        return tf.group(*keep_ops, *ancestry.in_order(side_effects))


def _is_in_function() -> bool:
    return tf.compat.v1.get_default_graph().building_function


def _converted(pairs: Iterable[Any]) -> Pairs:
    return [
        (
            each if isinstance(each, tf.IndexedSlices | None) else tf.convert_to_tensor(each),
            variable,
        )
        for each, variable in pairs
    ]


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
