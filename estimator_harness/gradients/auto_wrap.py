"""Trains a model that knows nothing of workers on many of them.

Every worker reads the whole batch and computes a slice of it. Each gradient that the model takes,
by an optimizer or by itself, is made that of the whole batch before the model sees it. Where
slices might give another result, every worker computes the whole batch, which is only slower.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import gradients, internals
from estimator_harness.errors import HarnessError
from estimator_harness.gradients import gradient_path
from estimator_harness.gradients.global_loss import GlobalLoss
from estimator_harness.gradients.gradient_path import GradientPath
from estimator_harness.gradients.slicing import BatchSlices
from estimator_harness.graphs import ancestry, batch_reductions
from estimator_harness.graphs.row_draws import Rows
from estimator_harness.graphs.row_mixing import MixesRows, has_rows
from estimator_harness.logs import logger

_Targets = list[tuple[Any, Any]]


class NeedsFixedSize(Exception):
    """The model_fn has failed on slices, whose size is unknown. It may run on whole batches."""


class AutoWrap:
    """For one graph: call `slices`, then the model_fn inside `active`, and then `finish`."""

    def __init__(self, collective: Collective, may_slice: bool) -> None:
        self._collective = collective
        self._may_slice = may_slice
        self._slices: BatchSlices | None = None
        self._losses: dict[Any, GlobalLoss] = {}
        self._normalizations: set[tf.Operation] = set()
        self._has_gradients = False

    @property
    def is_sliced(self) -> bool:
        return self._slices is not None and self._slices.cause_not_to_cut is None

    @property
    def rows(self) -> Rows | None:
        """None if every worker computes each whole batch."""
        return self._slices.rows if self._slices and self.is_sliced else None

    def slices(self, batch: Any) -> Any:
        workers = self._collective
        if workers.size == 1:
            return batch
        self._slices = BatchSlices(batch, workers.rank, workers.size, is_enabled=self._may_slice)
        return self._slices.batch

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            with gradients.intercepted(self._gradients):
                yield
        except Exception as error:
            is_suspect = self._may_slice and self._slices and self._slices.had_fixed_size
            if is_suspect and not isinstance(error, HarnessError):
                raise NeedsFixedSize from None
            raise

    def _gradients(
        self, ys: list[Any], weights: list[Any], xs: list[Any], stock: gradients.Differentiate
    ) -> list[Any]:
        targets = [(tf.convert_to_tensor(y), weight) for y, weight in zip(ys, weights, strict=True)]
        if by_rows := self._from_batch([x for x in xs if isinstance(x, tf.Tensor)]):
            # As for a gradient penalty. Each row's gradient is its own, unless rows were averaged.
            if len(by_rows) < len(xs) or not all(has_rows(y) for y, _ in targets):
                self._keep_whole("the model takes the gradient of a loss by the rows of a batch")
            return stock(ys, weights)
        self._has_gradients = True

        def compute(scale: tf.Tensor | None) -> Any:
            own = self._own_targets(targets)
            if scale is not None:
                own = [(y, _times(y, weight, scale)) for y, weight in own]
            found = stock([y for y, _ in own], [weight for _, weight in own])
            return zip(found, xs, strict=True)

        return [gradient for gradient, _ in gradient_path.take(compute)]

    def _from_batch(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        sources = self._slices.ops if self._slices else set()
        reached = ancestry.fed_by(sources.__contains__, ancestry.ancestors(tensors, control=False))
        return [each for each in tensors if each.op in reached]

    def _own_targets(self, targets: _Targets) -> _Targets:
        """What this worker differentiates, so that the workers' mean is the whole gradient."""
        if self._slices is None:
            return targets
        if internals.is_in_control_flow():
            self._keep_whole("the model takes gradients inside a tf.cond, a loop or a tf.function")
        if self._from_batch([weight for _, weight in targets if isinstance(weight, tf.Tensor)]):
            self._keep_whole("the model weights its gradients by values of the batch")
        share, own = self._slices.weight * self._collective.size, []
        for y, weight in targets:
            try:
                loss = self._global_loss(y) if self.is_sliced else None
            except MixesRows as cause:
                self._keep_whole(str(cause))
                loss = None
            own += (loss and loss.targets(weight)) or [(y, _times(y, weight, share))]
        return own

    def _global_loss(self, loss: tf.Tensor) -> GlobalLoss | None:
        """None for a loss that has a value for each row."""
        assert self._slices is not None
        if loss.ref() not in self._losses:
            parts = batch_reductions.parts_of(loss, self._slices.ops)
            self._normalizations.update(parts.normalizations)
            if any(map(has_rows, parts.reductions)):
                return None
            whole = GlobalLoss(loss, parts, self._collective, self._slices.weight)
            self._losses[loss.ref()] = whole
        return self._losses[loss.ref()]

    def _keep_whole(self, cause: str) -> None:
        if self._slices is not None:
            self._slices.keep_whole(cause)

    def finish(self, spec: Any, path: GradientPath) -> Any:
        """Returns the EstimatorSpec with the loss of the whole batch."""
        if self._slices is None:
            return spec
        if not self._has_gradients:
            self._keep_whole(
                "the model takes no gradients, or brings them in a traced function, as a "
                "KerasTrial does (which can call wrap_dataset instead)"
            )
        self._check_updates(ancestry.ancestors([spec.train_op, spec.loss]), path)
        if not self.is_sliced:
            logger.warning(
                "Every worker computes each whole batch, because %s. The result is that of one "
                "worker, and comes no sooner.",
                self._slices.cause_not_to_cut,
            )
            return spec
        if self._normalizations:
            logger.warning(
                "Batch normalization ('%s') sees one worker's slice of each batch, so the result "
                "differs from one worker's.",
                ancestry.in_order(self._normalizations)[0].name,
            )
        with contextlib.suppress(MixesRows):  # It is only reported, as the mean over the workers.
            if loss := self._global_loss(spec.loss):
                with tf.control_dependencies([spec.loss]):  # Updates may hang on it.
                    return spec._replace(loss=tf.identity(loss.value))
        return spec

    def _check_updates(self, ops: set[tf.Operation], path: GradientPath) -> None:
        """Looks for saved state that a slice changes by some other way than a gradient."""
        assert self._slices is not None
        statistics = self._normalizations
        # A fused op also gives the normalized rows, so its updates are known by their names.
        local = ancestry.fed_by(
            self._slices.ops.__contains__, ops, stop_at=path.reduced | statistics
        )
        unsaved = {each.op for each in tf.compat.v1.local_variables()}
        for state in ancestry.in_order(ancestry.state_writers(local).keys() - unsaved):
            if not (statistics and "moving_" in state.name):
                self._keep_whole(f"'{state.name}' is updated from the batch, and not by a gradient")


def _times(target: tf.Tensor, weight: Any, factor: tf.Tensor) -> tf.Tensor:
    weight = tf.ones_like(target) if weight is None else tf.convert_to_tensor(weight, target.dtype)
    return weight * tf.cast(factor, target.dtype)
