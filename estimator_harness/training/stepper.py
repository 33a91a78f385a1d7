"""Runs batches and counts steps: through Estimator's hooks, or straight on the session."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.errors import RunError
from estimator_harness.training.input_position import InputPosition
from estimator_harness.training.schedule import Schedule
from estimator_harness.training.train_graph import TrainGraph

# A dynamic scale comes down from its start to 1 in 15.
MAX_OVERFLOWS_IN_A_ROW = 50


def nan_loss(step: int) -> RunError:
    return RunError(
        f"The training loss is NaN at step {step}. Lower the learning rate, and check the input "
        "for NaNs and the model for the log of 0 or a division by 0."
    )


class Stepper:
    def __init__(
        self,
        graph: TrainGraph,
        position: InputPosition,
        schedule: Schedule,
        on_summary: Callable[[int, bytes], None],
    ) -> None:
        self._graph = graph
        self._position = position
        self._schedule = schedule
        self._on_summary = on_summary
        self._batches_per_step = graph.accumulate_steps
        self._loss_sum = 0.0
        self._losses: list[float] = []
        self._callables: dict[tuple[str, ...], Callable[[], Any]] = {}

    @property
    def step(self) -> int:
        """The number of steps that are complete."""
        return self._position.batches // self._batches_per_step

    @property
    def is_between_steps(self) -> bool:
        return self._position.batches % self._batches_per_step == 0

    def take_losses(self) -> list[float]:
        """The loss of each step since the last call."""
        losses, self._losses = self._losses, []
        return losses

    def fetches(self) -> dict[str, Any]:
        """What the next batch runs.

        It follows from the batch's number alone: TensorFlow optimises the graph for each set of
        fetches, which may change the last bit of a result.
        """
        graph, batches = self._graph, self._position.batches
        fetches: dict[str, tf.Tensor | tf.Operation | list[tf.Tensor]] = {"loss": graph.loss}
        if (batches + 1) % self._batches_per_step:
            fetches["accumulate"] = graph.accumulate_op
        else:
            fetches["train"] = graph.train_op
            if graph.overflows is not None:
                fetches["overflows"] = graph.overflows
            if graph.summary is not None and self._schedule.summarizes(self.step + 1):
                fetches["summary"] = graph.summary
        if batches == 0:
            fetches["first_batch"] = self._position.first_batch_fetches
        # Estimator's own fetches. With them, both ways of running share one optimised graph.
        return {**fetches, "idle": [graph.idle_op, graph.loss_for_estimator]}

    def record(self, results: dict[str, Any]) -> None:
        loss = float(results["loss"])
        if self._graph.overflows is not None and not math.isfinite(loss):
            loss = math.nan  # Its gradients have overflowed too, so the step is skipped.
        elif math.isnan(loss):
            raise nan_loss(self.step + 1)
        if "first_batch" in results:
            self._position.record_first_batch(results["first_batch"])
        self._position.batches += 1
        self._loss_sum += loss
        if self.is_between_steps:
            self._losses.append(self._loss_sum / self._batches_per_step)
            self._loss_sum = 0.0
        if results.get("overflows"):
            self._check_overflows(int(results["overflows"]))
        if "summary" in results:
            self._on_summary(self.step, results["summary"])

    def _check_overflows(self, in_a_row: int) -> None:
        is_whole_run = in_a_row >= self.step and self._schedule.is_last(self.step)
        if in_a_row >= MAX_OVERFLOWS_IN_A_ROW or is_whole_run:
            raise RunError(
                f"The gradients have overflowed at each of the last {in_a_row} steps, up to step "
                f"{self.step}, so nothing is learnt. Lower a fixed loss_scale or the learning "
                "rate, check the input for NaNs, or use bfloat16."
            )

    def run_to(self, session: Any, step: int, should_pause: Callable[[], bool]) -> None:
        """Runs whole steps, unseen by any hook, until `step` or a wish to pause."""
        while self.step < step:
            fetches = self.fetches()
            key = tuple(fetches)
            if key not in self._callables:
                self._callables[key] = internals.fast_callable(session, fetches)
            self.record(self._callables[key]())
            if self.is_between_steps and should_pause():
                return
