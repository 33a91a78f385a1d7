"""Measures where a run's time goes."""

import contextlib
import time
from collections.abc import Callable, Iterator

STARTUP = "startup"
STEPS = "steps"
VALIDATION = "validation"
CHECKPOINTS = "checkpoints"
EXPORTS = "exports"
# No phase of its own: it is the part of the steps in which they have waited for their batches.
INPUT = "input"


class Stopwatch:
    """Adds each moment to one phase of `seconds`. Start-up lasts until the first batch ends."""

    def __init__(
        self, seconds: dict[str, float], since: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._seconds = seconds
        for phase in (STARTUP, STEPS, VALIDATION, CHECKPOINTS, EXPORTS):
            seconds.setdefault(phase, 0.0)
        self._clock = clock
        self._phase = STARTUP
        self._since = since

    @property
    def hours(self) -> float:
        """The hours that the whole run has taken, over all restarts."""
        spent = sum(secs for phase, secs in self._seconds.items() if phase != INPUT)
        return (spent + self._clock() - self._since) / 3600

    @property
    def step_seconds(self) -> float:
        return self._seconds[STEPS]

    def add_wait(self, seconds: float) -> None:
        wait = max(seconds, 0) if self._phase == STEPS else 0
        self._seconds[INPUT] = self._seconds.get(INPUT, 0.0) + wait

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = self._clock()
        yield
        self.add_wait(self._clock() - start)

    def switch(self, phase: str) -> None:
        now = self._clock()
        self._seconds[self._phase] += now - self._since
        self._phase = phase
        self._since = now

    @contextlib.contextmanager
    def timing(self, phase: str | None) -> Iterator[None]:
        if phase is None:
            yield
            return
        former = self._phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(former)
