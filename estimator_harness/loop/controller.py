"""The training loop.

    Controller(state=..., schedule=..., runner=..., sync=..., actions=[...], stopwatch=...).run()

Every worker runs the same loop. All decisions follow from the state, which the workers agree on,
so they all do the same actions at the same steps.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from estimator_harness.errors import InconsistentState
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.loop.sync import WorkerSync


class StepRunner(Protocol):
    # The number of steps that are complete.
    @property
    def step(self) -> int: ...

    # The loss of each step since the last sync, which empties the list.
    losses: list[float]

    def run_until(self, step: int, should_pause: Callable[[], bool]) -> None:
        """Runs whole steps. It may return early, for a stop request or if `should_pause()`."""

    def undo_failed_step(self, error: BaseException) -> bool:
        """Returns whether the model is now as it was after `step` steps, and so can be saved."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Controller:
    state: RunState
    schedule: Schedule
    runner: StepRunner
    sync: WorkerSync
    # In the order in which they run, when several are due.
    actions: Sequence[Action]
    # Saves a checkpoint outside the schedule. `can_save` is false once a save has failed.
    save: Callable[[RunState], None]
    can_save: Callable[[], bool]
    # Commits a checkpoint that is being written in the background, if all workers still can.
    finish_saving: Callable[[], None] = lambda: None
    stopwatch: Stopwatch

    def run(self) -> None:
        """Returns when the run has ended or a signal has come, with the last step saved."""
        try:
            self._run_actions()
            while not self.state.is_over:
                step = self.state.step
                target = min(self.schedule.next_event(step), step + self.sync.steps_per_loop)
                self.runner.run_until(target, self._should_pause)
                self._run_actions()
        except BaseException as error:
            self._save_complete_steps(error)
            raise

    def _should_pause(self) -> bool:
        return any(is_triggered() for is_triggered in self._triggers) or self.sync.should_pause()

    @functools.cached_property
    def _triggers(self) -> list[Callable[[], bool]]:
        return [action.is_triggered for action in self.actions if action.watches_steps]

    def _run_actions(self) -> None:
        """Runs the due actions, looking from the first again after each one.

        An action may make an earlier one due, as a stop request does a validation.
        """
        self._sync()
        while action := self._next_due_action():
            with self.stopwatch.timing(action.phase):
                action.run(self.state)
            if action.needs_sync:
                self._sync()

    def _next_due_action(self) -> Action | None:
        return next((action for action in self.actions if action.is_due(self.state)), None)

    def _sync(self) -> None:
        result = self.sync.sync(self.runner.losses)
        self.runner.losses.clear()
        state = self.state
        state.advance(self.runner.step, result.losses)
        state.signal_number = state.signal_number or result.signal_number
        state.checkpoint_is_old = result.checkpoint_is_old
        state.checkpoint_is_written = result.checkpoint_is_written
        if reason := self.schedule.stop_reason(state) or result.stop_reason:
            state.stop(reason, self.schedule.max_steps)

    def _save_complete_steps(self, error: BaseException) -> None:
        """Saves the steps before a failure, if every worker can go back to the end of the last."""
        # The original error matters more than one from saving.
        with contextlib.suppress(Exception):
            is_consistent = self.can_save() and not isinstance(error, InconsistentState)
            is_consistent = is_consistent and self.runner.undo_failed_step(error)
            are_consistent = self.sync.regroup(error, self.runner.step, is_consistent)
            self.finish_saving()
            state = self.state
            if are_consistent and self.runner.step > state.first_step:
                self._sync()
                if state.step != state.saved_step and not self.schedule.checkpoints(state.step):
                    state.interim_steps.append(state.step)
                self.save(state)
                self.finish_saving()
