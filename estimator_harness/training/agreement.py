"""What the workers tell each other between steps, so that all of them do the same next."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from estimator_harness.signals import StopSignal
from estimator_harness.trial.wiring import Wiring

# About how long the workers run between two agreements, and so how soon a signal is answered.
_STRIDE_SECS = 0.25


@dataclasses.dataclass(frozen=True)
class News:
    # Of each step since the last agreement, over all workers.
    losses: list[float]
    stop_requested: bool
    signal_number: int | None
    checkpoint_is_old: bool
    # How many steps to run before the next agreement.
    stride: int


class Agreement:
    def __init__(
        self, wiring: Wiring, stop: StopSignal, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._wiring = wiring
        self._stop = stop
        self._clock = clock
        self._agreed_at = self._saved_at = clock()
        self._stride = 1

    def note_checkpoint(self) -> None:
        self._saved_at = self._clock()

    def should_pause(self) -> bool:
        """Whether to agree early. Only a lone worker can: others would wait for its gradients."""
        wiring = self._wiring
        wants_to = wiring.stop_requested or self._stop.signal_number is not None
        return wiring.collective.size == 1 and (wants_to or self._checkpoint_is_old())

    def reach(
        self,
        losses: Sequence[float] = (),
        *,
        every_step: bool = False,
        stop_requested: bool = False,
    ) -> News:
        now = self._clock()
        if losses:
            fitting = int(len(losses) * _STRIDE_SECS / max(now - self._agreed_at, 1e-6))
            self._stride = max(1, min(fitting, 4 * self._stride))
        self._agreed_at = now
        own = News(
            list(losses),
            self._wiring.stop_requested or stop_requested,
            self._stop.signal_number,
            self._checkpoint_is_old(),
            1 if every_step else self._stride,
        )
        everyone = self._wiring.collective.exchange(own)
        steps = zip(*(each.losses for each in everyone), strict=True)
        news = News(
            [sum(step) / len(everyone) for step in steps],
            any(each.stop_requested for each in everyone),
            next((each.signal_number for each in everyone if each.signal_number), None),
            everyone[0].checkpoint_is_old,
            min(each.stride for each in everyone),
        )
        self._wiring.stop_requested |= news.stop_requested
        return news

    def _checkpoint_is_old(self) -> bool:
        period = self._wiring.config.checkpoint_every_secs
        return period is not None and self._clock() - self._saved_at >= period
