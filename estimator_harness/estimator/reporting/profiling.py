"""A trace of chosen steps, for TensorBoard's profiler."""

from pathlib import Path

import tensorflow as tf

from estimator_harness.logs import logger


class Profiler:
    def __init__(self, steps: list[int] | None, folder: Path) -> None:
        self._first, self._last = steps or (0, 0)
        self._folder = folder
        self._is_on = False

    def before_step(self, step: int) -> None:
        if not self._first <= step <= self._last:
            self.close()
        elif not self._is_on:
            tf.profiler.experimental.start(str(self._folder))
            self._is_on = True

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            tf.profiler.experimental.stop()
            logger.info("The profiler's trace is in %s.", self._folder / "plugins" / "profile")
