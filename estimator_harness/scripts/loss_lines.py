"""The lines that stock Estimator logs as it trains, which monitors and tuners read."""

import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from estimator_harness.loop.actions import Action
from estimator_harness.loop.state import RunState


class LossLines(Action):
    """After a call's first step, and then after every `log_step_count_steps`."""

    def __init__(self, global_step: Callable[[], int], first_step: int, every_steps: int) -> None:
        self._global_step, self._first_step, self._every = global_step, first_step, every_steps
        self._next = self._after(global_step())
        self._last: tuple[int, float] | None = None

    def _after(self, global_step: int) -> int:
        periods = (global_step - self._first_step - 1) // self._every + 1
        return self._first_step + 1 + periods * self._every

    def is_on_cadence(self) -> bool:
        return self._global_step() >= self._next

    def is_due(self, state: RunState) -> bool:
        return self.is_on_cadence()

    def run(self, state: RunState) -> None:
        global_step, now, logger = self._global_step(), time.monotonic(), tf.get_logger()
        line = f"loss = {np.float32(state.last_loss)!s}, step = {global_step - 1}"
        if self._last:
            steps, secs = global_step - self._last[0], now - self._last[1]
            logger.info("global_step/sec: %g", steps / secs)
            line += f" ({secs:.3f} sec)"
        logger.info("%s", line)
        self._next, self._last = self._after(global_step), (global_step, now)
