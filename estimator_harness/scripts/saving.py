"""The actions that do in the loop what Estimator's StopAtStepHook and CheckpointSaverHook do.

Like those hooks they go by the model's global step, which need not grow by one with each step.
"""

import dataclasses
import time
from collections.abc import Callable

from estimator_harness.loop import stopwatch
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import MAX_STEPS, RunState, TrainCall


@dataclasses.dataclass
class Limit(Action):
    """Ends the call at its `steps` or `max_steps`."""

    call: TrainCall
    global_step: Callable[[], int]

    def is_reached(self) -> bool:
        return self.call.limit is not None and self.global_step() >= self.call.limit

    def is_due(self, state: RunState) -> bool:
        return not state.stop_reason and state.step > state.first_step and self.is_reached()

    def run(self, state: RunState) -> None:
        state.stop(MAX_STEPS, None)


@dataclasses.dataclass
class Clock(Action):
    """Finds out whether `save_checkpoints_secs` have passed, whenever the run is about to save."""

    every_secs: float | None
    schedule: Schedule
    # Gives every worker rank 0's answer.
    agree: Callable[[bool], bool]
    is_up: bool = False
    _since: float = dataclasses.field(default_factory=time.monotonic)
    _asked_at: int | None = None

    def is_due(self, state: RunState) -> bool:
        will_save = state.checkpoint_is_old or self.schedule.checkpoints(state.step)
        return self.every_secs is not None and will_save and state.step != self._asked_at

    def run(self, state: RunState) -> None:
        self._asked_at = state.step
        self.is_up = self.agree(time.monotonic() - self._since >= (self.every_secs or 0))

    def restart(self) -> None:
        self.is_up, self._since = False, time.monotonic()


@dataclasses.dataclass
class StockSave(Action):
    """Saves where stock Estimator does: at the start, on the RunConfig's cadence and at the end."""

    phase = stopwatch.CHECKPOINTS
    needs_sync = True

    call: TrainCall
    global_step: Callable[[], int]
    every_steps: int | None
    clock: Clock
    before_save: Callable[[int], None]
    save: Callable[[RunState], None]

    def is_on_cadence(self) -> bool:
        last = self.call.stock_global_step or 0
        return self.every_steps is not None and self.global_step() >= last + self.every_steps

    def is_due(self, state: RunState) -> bool:
        if self.call.stock_step is None:
            return True
        is_wanted = state.stop_reason or self.clock.is_up or self.is_on_cadence()
        return bool(is_wanted) and self.global_step() != self.call.stock_global_step

    def run(self, state: RunState) -> None:
        global_step = self.global_step()
        self.clock.restart()
        self.before_save(global_step)
        self.call.stock_step, self.call.stock_global_step = state.step, global_step
        self.call.after_save_is_due = True
        self.save(state)
        state.mark_saved()


@dataclasses.dataclass
class AfterSave(Action):
    """Tells the listeners, which may evaluate. After a signal, that is left to the resume."""

    phase = stopwatch.VALIDATION
    needs_sync = True

    call: TrainCall
    after_save: Callable[[int], None]

    def is_due(self, state: RunState) -> bool:
        return self.call.after_save_is_due and not state.signal_number

    def run(self, state: RunState) -> None:
        self.after_save(self.call.stock_global_step or 0)
        self.call.after_save_is_due = False
