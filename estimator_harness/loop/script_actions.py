"""The actions that do in the loop what Estimator's own hooks do: stop, save and log.

Like those hooks they go by the model's global step, which need not grow by one with each step.
"""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from estimator_harness.loop import stopwatch
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import MAX_STEPS, RunState, TrainProgress


@dataclasses.dataclass(frozen=True, kw_only=True)
class StockSaving:
    """When stock Estimator's saver hook would save, and what it would do around each save."""

    every_steps: int | None
    every_secs: float | None
    # Gives every worker rank 0's answer.
    agree: Callable[[bool], bool]
    # These take the global step.
    before_save: Callable[[int], None]
    after_save: Callable[[int], None]


@dataclasses.dataclass
class Limit(Action):
    """Ends the call at its `steps` or `max_steps`."""

    watches_steps = True

    progress: TrainProgress
    global_step: Callable[[], int]

    def is_triggered(self) -> bool:
        return self.progress.limit is not None and self.global_step() >= self.progress.limit

    def is_due(self, state: RunState) -> bool:
        return not state.stop_reason and state.step > state.first_step and self.is_triggered()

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
    watches_steps = True

    progress: TrainProgress
    global_step: Callable[[], int]
    every_steps: int | None
    clock: Clock
    before_save: Callable[[int], None]
    save: Callable[[RunState], None]

    def is_triggered(self) -> bool:
        last = self.progress.stock_global_step or 0
        return self.every_steps is not None and self.global_step() >= last + self.every_steps

    def is_due(self, state: RunState) -> bool:
        if self.progress.stock_step is None:
            return True
        is_wanted = state.stop_reason or self.clock.is_up or self.is_triggered()
        return bool(is_wanted) and self.global_step() != self.progress.stock_global_step

    def run(self, state: RunState) -> None:
        global_step = self.global_step()
        self.clock.restart()
        self.before_save(global_step)
        self.progress.stock_step, self.progress.stock_global_step = state.step, global_step
        self.progress.after_save_is_due = True
        self.save(state)
        state.mark_saved()


@dataclasses.dataclass
class AfterSave(Action):
    """Tells the listeners, which may evaluate. After a signal, that is left to the resume."""

    phase = stopwatch.VALIDATION
    needs_sync = True

    progress: TrainProgress
    after_save: Callable[[int], None]

    def is_due(self, state: RunState) -> bool:
        return self.progress.after_save_is_due and not state.signal_number

    def run(self, state: RunState) -> None:
        self.after_save(self.progress.stock_global_step or 0)
        self.progress.after_save_is_due = False


class LossLines(Action):
    """Logs the lines that monitors and tuners read: after a call's first step, then regularly."""

    watches_steps = True

    def __init__(
        self,
        global_step: Callable[[], int],
        first_step: int,
        every_steps: int,
        log: Callable[..., None],
    ) -> None:
        self._global_step, self._first_step = global_step, first_step
        self._every, self._log = every_steps, log
        self._next = self._after(global_step())
        self._last: tuple[int, float] | None = None

    def _after(self, global_step: int) -> int:
        periods = (global_step - self._first_step - 1) // self._every + 1
        return self._first_step + 1 + periods * self._every

    def is_triggered(self) -> bool:
        return self._global_step() >= self._next

    def is_due(self, state: RunState) -> bool:
        return self.is_triggered()

    def run(self, state: RunState) -> None:
        global_step, now = self._global_step(), time.monotonic()
        line = f"loss = {np.float32(state.last_loss)!s}, step = {global_step - 1}"
        if self._last:
            steps, secs = global_step - self._last[0], now - self._last[1]
            self._log("global_step/sec: %g", steps / secs)
            line += f" ({secs:.3f} sec)"
        self._log("%s", line)
        self._next, self._last = self._after(global_step), (global_step, now)
