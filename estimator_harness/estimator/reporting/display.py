"""Progress on the screen: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from estimator_harness.logs import logger

_LINE_EVERY_SECS = 10


def _has_room_for_a_bar() -> bool:
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError):  # Not a terminal.
        return False


class Display:
    def __init__(
        self, step: int, max_steps: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_steps = max_steps
        self._clock = clock
        self._last_line = step, clock()
        self._has_line = False
        self._bar = None
        if _has_room_for_a_bar():
            self._bar = tqdm(
                initial=step, total=max_steps, unit="step", dynamic_ncols=True, leave=False
            )

    def advance(self, step: int, loss: float) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):  # A closed terminal must not end the run.
                self._bar.set_postfix_str(f"loss={loss:.4g}", refresh=False)
                self._bar.update(step - self._bar.n)

    def report(self, step: int, loss: float) -> None:
        last_step, last_time = self._last_line
        elapsed = self._clock() - last_time
        if self._bar is not None or (self._has_line and elapsed < _LINE_EVERY_SECS):
            return
        rate = (step - last_step) / max(elapsed, 1e-9)
        line = f"step {step}: loss={loss:.4g}, {rate:.1f} steps/s"
        if self._max_steps and rate:
            line += f", {tqdm.format_interval((self._max_steps - step) / rate)} left"
        logger.info("%s", line)
        self._last_line, self._has_line = (step, self._clock()), True

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()
