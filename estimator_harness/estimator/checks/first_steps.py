"""Checks what shows only after a process has run some steps."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from estimator_harness.errors import InconsistentState
from estimator_harness.logs import logger
from estimator_harness.loop import stopwatch
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState

NEVER_ADVANCES = (
    "The model's train_op does not advance the global step. Pass "
    "global_step=tf.compat.v1.train.get_global_step() to minimize, or, with a Keras optimizer, "
    "set optimizer.iterations to it."
)
_SLOW_FIRST_STEP_SECS = 60
_STEPS_TO_ADVANCE = 100


class FirstSteps:
    """Warns of a slow first step, and of the mistakes that the first step shows.

    Call `check` wherever the loop pauses, and `close` at the end.
    """

    def __init__(
        self,
        first_step: int,
        *,
        watch: stopwatch.Stopwatch,
        find_warnings: Callable[[], Iterable[str]],
    ) -> None:
        self._first_step = first_step
        self._watch = watch
        self._find_warnings = find_warnings
        self._has_stepped = False
        self._timer = threading.Timer(_SLOW_FIRST_STEP_SECS, _warn_of_slow_start)
        self._timer.start()

    def check(self, state: RunState) -> None:
        steps = state.step - self._first_step
        if state.is_over or steps:
            self._timer.cancel()
        if steps and not self._has_stepped:
            self._has_stepped = True
            for warning in self._find_warnings():
                logger.warning("%s", warning)
            self._watch.switch(stopwatch.STEPS)

    def close(self) -> None:
        self._timer.cancel()


class GlobalStepCheck:
    """Compares the global step with the loop's own count, once."""

    def __init__(self, first_step: int, schedule: Schedule, read: Callable[[], Any]) -> None:
        self._first_step = first_step
        self._first_global_step = int(read())
        self._schedule = schedule
        self._read = read
        self._is_done = False

    def run(self, state: RunState) -> None:
        steps = state.step - self._first_step
        is_due = steps >= _STEPS_TO_ADVANCE or (steps and self._schedule.is_last(state.step))
        if self._is_done or not is_due:
            return
        self._is_done = True
        advanced = int(self._read()) - self._first_global_step
        if not advanced and steps >= _STEPS_TO_ADVANCE:
            raise InconsistentState(f"{NEVER_ADVANCES} It has stood still for {steps} steps.")
        if advanced != steps:
            logger.warning(
                "The global step advanced by %d in %d steps. max_steps and the cadences count "
                "steps, each of one global batch, and not the global step.",
                advanced,
                steps,
            )


def _warn_of_slow_start() -> None:
    logger.warning(
        "The first step has not finished after %d s. If the input repeats, a filter that lets "
        "nothing through would keep it waiting for ever.",
        _SLOW_FIRST_STEP_SECS,
    )
