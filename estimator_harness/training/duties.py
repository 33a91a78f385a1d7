"""What happens between two steps: report, validate, checkpoint, stop."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError
from estimator_harness.runs import progress as reasons
from estimator_harness.runs.progress import Progress, Validation
from estimator_harness.signals import StopSignal
from estimator_harness.training import validation
from estimator_harness.training.agreement import Agreement, News
from estimator_harness.training.checkpointer import Checkpointer
from estimator_harness.training.profiling import Profiler
from estimator_harness.training.recorder import SilentRecorder
from estimator_harness.training.schedule import Schedule
from estimator_harness.training.stopwatch import CHECKPOINTS, EXPORTS, VALIDATION, Stopwatch
from estimator_harness.training.train_graph import TrainGraph


class Exporting(Protocol):
    """The part that exporters play while a run goes on."""

    def wants_checkpoint(self, progress: Progress, current: Validation) -> bool:
        """Called on every worker after each validation."""

    def after_checkpoint(self, progress: Progress) -> None: ...


@dataclasses.dataclass(kw_only=True)
class Duties:
    config: Config
    schedule: Schedule
    progress: Progress
    stop: StopSignal
    agreement: Agreement
    validator: validation.Validator
    checkpointer: Checkpointer
    recorder: SilentRecorder
    exporting: Exporting
    # A search's verdict. Every worker asks for it.
    is_pruned: Callable[[Validation], bool]
    graph: TrainGraph
    stopwatch: Stopwatch
    profiler: Profiler
    # The signal that has stopped the run, if one has.
    signal_number: int | None = None

    def attend(self, session: Any, news: News) -> bool:
        """Does what is due at this step, and returns whether the loop is over.

        It may be called again at the same step, in this process or after a restart, and then
        does only what is still to be done.
        """
        progress, schedule, step = self.progress, self.schedule, self.progress.step
        self.profiler.before_step(step + 1)
        self._note(news)
        if progress.loss_count and (schedule.reports(step) or progress.stop_reason):
            self._report(session)
        must_save = schedule.checkpoints(step) or news.checkpoint_is_old
        if (schedule.validates(step) or progress.stop_reason) and not progress.is_validated:
            with self.stopwatch.timing(VALIDATION):
                must_save |= self._validate(session)
        last = progress.last_validation
        if last and last.step == step and not progress.stop_reason and self.is_pruned(last):
            self.end_because(reasons.PRUNED)
        is_over = bool(progress.stop_reason or self.signal_number)
        if is_over or (must_save and step):
            with self.stopwatch.timing(CHECKPOINTS):
                listener_stops = self.checkpointer.save(session, progress)
            self.agreement.note_checkpoint()
            if not is_over:
                with self.stopwatch.timing(EXPORTS):
                    self.exporting.after_checkpoint(progress)
                return self._stops_after_save(session, listener_stops)
        return is_over

    def _stops_after_save(self, session: Any, listener_stops: bool) -> bool:
        news = self.agreement.reach(stop_requested=listener_stops)
        news = dataclasses.replace(news, checkpoint_is_old=False)
        return news.stop_requested and self.attend(session, news)

    def _note(self, news: News) -> None:
        progress = self.progress
        # One by one, so that the sum doesn't depend on the strides. A NaN is of a skipped step.
        for loss in itertools.filterfalse(math.isnan, news.losses):
            progress.loss_sum += loss
            progress.loss_count += 1
        if news.losses:
            self.recorder.advance(progress.step, news.losses[-1])
        self.signal_number = self.signal_number or news.signal_number
        if self.schedule.is_last(progress.step):
            self.end_because(reasons.MAX_STEPS)
        elif progress.is_out_of_patience(self.config):
            self.end_because(reasons.EARLY_STOPPING)
        elif news.stop_requested:
            self.end_because(reasons.STOP_REQUESTED)

    def end_because(self, reason: str) -> None:
        if self.progress.stop_reason is None:
            self.progress.stop_reason, self.progress.stop_limit = reason, self.schedule.max_steps

    def _report(self, session: Any) -> None:
        progress = self.progress
        metrics = {"loss": progress.loss_sum / progress.loss_count}
        if self.graph.loss_scale is not None:
            metrics["loss_scale"] = float(session.run(self.graph.loss_scale))
        self.recorder.training(progress.step, metrics, self.graph.summary_tags)
        progress.loss_sum, progress.loss_count = 0.0, 0

    def _validate(self, session: Any) -> bool:
        """Returns whether this step must be saved. A signal leaves validating to the resume."""
        progress, must_save = self.progress, False
        if self.signal_number:
            return False
        with self.stopwatch.timing(CHECKPOINTS):
            weights = self.checkpointer.weights(session, progress.step)
        try:
            values = self.validator.validate(weights, lambda: self.stop.signal_number is not None)
            metrics = validation.recorded_metrics(values, self.config.metric)
            wants_export = self.exporting.wants_checkpoint(
                progress, Validation(progress.step, metrics)
            )
        except validation.Aborted:
            pass
        except Exception as error:
            # The training so far is sound. Saving needs all workers, and they share our errors.
            if self.config.workers == 1 or isinstance(error, HarnessError):
                self.checkpointer.save(session, progress)
            raise
        else:
            progress.record_validation(metrics, self.config)
            self.recorder.validation(progress.step, values, metrics)
            must_save = wants_export or self.checkpointer.has_listeners
        # A signal, or a stop request from a hook or a reducer of the validation.
        self._note(self.agreement.reach())
        if not (progress.stop_reason or self.signal_number):
            self.validator.expect_another()
        return must_save or progress.step in progress.steps_to_keep(self.config)
