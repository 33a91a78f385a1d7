"""What happens between two steps, and when. The work itself is passed in.

An action is due if the state says so, and running it changes the state so that it no longer is.
So a run that resumes from any checkpoint does just what was left to do at that step.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.loop import stopwatch
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import PRUNED, RunState, Validation


class Action(abc.ABC):
    # Under which name `status` shows its time. None leaves it with the steps.
    phase: str | None = None
    # Whether it takes long or runs the user's code, so that a signal or a stop request may come.
    needs_sync = False
    # Whether it can fall due at a step that no schedule knows, and so implements `is_triggered`.
    watches_steps = False

    @abc.abstractmethod
    def is_due(self, state: RunState) -> bool:
        """If `run` talks to other workers, this must give the same answer on all of them."""

    @abc.abstractmethod
    def run(self, state: RunState) -> None: ...

    def is_triggered(self) -> bool:
        """Whether the loop must pause after the last step. All workers must answer alike."""
        return False


@dataclasses.dataclass
class Notify(Action):
    """Calls `listener` once at each step where the loop pauses."""

    listener: Callable[[RunState], None]
    _step: int | None = None

    def is_due(self, state: RunState) -> bool:
        return state.step != self._step

    def run(self, state: RunState) -> None:
        self._step = state.step
        self.listener(state)


@dataclasses.dataclass
class Report(Action):
    """Records the mean training loss since the last report."""

    schedule: Schedule
    record: Callable[[int, float], None]

    def is_due(self, state: RunState) -> bool:
        return bool(state.loss_count and (self.schedule.reports(state.step) or state.stop_reason))

    def run(self, state: RunState) -> None:
        self.record(state.step, state.loss_sum / state.loss_count)
        state.loss_sum, state.loss_count = 0.0, 0


@dataclasses.dataclass
class Validate(Action):
    """Validates on the cadence and at the end. After a signal, that is left to the resume."""

    phase = stopwatch.VALIDATION
    needs_sync = True

    schedule: Schedule
    config: Config
    exports: ExportPlan
    # Returns a step's metrics, or None if a signal has cut the validation short.
    validate: Callable[[int], dict[str, Any] | None]

    def is_due(self, state: RunState) -> bool:
        is_wanted = self.schedule.validates(state.step) or state.stop_reason
        return bool(is_wanted and not state.is_validated and not state.signal_number)

    def run(self, state: RunState) -> None:
        metrics = self.validate(state.step)
        if metrics is not None:
            state.chosen_for_export |= self.exports.choose(state, Validation(state.step, metrics))
            state.record_validation(metrics, self.config)


@dataclasses.dataclass
class Prune(Action):
    """Asks a search whether its trial should end at this validation."""

    schedule: Schedule
    should_prune: Callable[[Validation], bool]
    _asked_at: int | None = None

    def is_due(self, state: RunState) -> bool:
        return state.is_validated and not state.stop_reason and state.step != self._asked_at

    def run(self, state: RunState) -> None:
        assert state.last_validation is not None
        self._asked_at = state.step
        if self.should_prune(state.last_validation):
            state.stop(PRUNED, self.schedule.max_steps)


@dataclasses.dataclass
class Checkpoint(Action):
    """Saves on the cadences, at the end, and where a validation or an exporter needs the step."""

    phase = stopwatch.CHECKPOINTS
    needs_sync = True

    schedule: Schedule
    config: Config
    exports: ExportPlan
    save: Callable[[RunState], None]
    # For saving listeners, whose `after_save` may undo what `before_save` did for the validation,
    # and for trackers, which a resume should not tell of a validation again.
    saves_each_validation: bool
    # How long the run has been going. Every worker calls it, and must get the same answer.
    hours: Callable[[], float] = lambda: 0.0

    def is_due(self, state: RunState) -> bool:
        if self._is_regular(state):
            return state.has_unsaved_changes or state.step in state.interim_steps
        return (state.is_over or state.step == state.saved_step) and state.has_unsaved_changes

    def _is_regular(self, state: RunState) -> bool:
        """Whether a run that nothing interrupts saves this step too."""
        if state.stop_reason:
            return True
        if state.is_validated and (
            self.saves_each_validation
            or state.step in state.steps_to_keep(self.config)
            or self.exports.due_in_training(state)
        ):
            return True
        return state.step > 0 and (self.schedule.checkpoints(state.step) or state.checkpoint_is_old)

    def run(self, state: RunState) -> None:
        is_new = state.step != state.saved_step
        if self._is_regular(state):
            state.interim_steps = [step for step in state.interim_steps if step != state.step]
            if is_new and self._begins_a_period(state):
                state.hourly_steps.append(state.step)
        elif is_new:
            state.interim_steps.append(state.step)
        self.save(state)
        state.mark_saved()

    def _begins_a_period(self, state: RunState) -> bool:
        period = self.config.keep_every_hours
        return period is not None and self.hours() >= period * (len(state.hourly_steps) + 1)


@dataclasses.dataclass
class Commit(Action):
    """Completes a checkpoint that was left to the background, once it is written or at a stop."""

    phase = stopwatch.CHECKPOINTS

    is_pending: Callable[[], bool]
    commit: Callable[[], None]

    def is_due(self, state: RunState) -> bool:
        return self.is_pending() and (state.checkpoint_is_written or state.is_over)

    def run(self, state: RunState) -> None:
        self.commit()


@dataclasses.dataclass
class Export(Action):
    """Runs one exporter. Checkpoint then records that, so that a resume does not run it again."""

    phase = stopwatch.EXPORTS

    exports: ExportPlan
    export: Callable[[str, Validation], None]

    def is_due(self, state: RunState) -> bool:
        return not state.is_over and bool(self.exports.due_in_training(state))

    def run(self, state: RunState) -> None:
        name, validation = self.exports.due_in_training(state)[0]
        self.export(name, validation)
        state.exported[name] = validation.step
