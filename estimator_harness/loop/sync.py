"""The message that the workers exchange between steps, so that all take the same next action."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from estimator_harness.cluster.collective import Collective
from estimator_harness.errors import WorkerLost
from estimator_harness.signals import StopSignal

# About how long the workers run between two syncs, and so how soon a signal is answered.
_SYNC_EVERY_SECS = 0.25


@dataclasses.dataclass
class StopRequest:
    """This worker's wish to end the run, until the next sync makes it every worker's."""

    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class SyncResult:
    # The loss of each step since the last sync, as the mean over all workers.
    losses: list[float]
    stop_reason: str | None
    signal_number: int | None
    checkpoint_is_old: bool
    # Whether all workers have finished writing a checkpoint in the background.
    checkpoint_is_written: bool
    steps_per_loop: int


class WorkerSync:
    """Every worker calls `sync` and `regroup` at the same steps."""

    def __init__(
        self,
        collective: Collective,
        *,
        request: StopRequest,
        signal: StopSignal,
        checkpoint_every_secs: float | None,
        every_step: bool,
        is_written: Callable[[], bool] = lambda: True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # How many steps to run before the next sync, at most.
        self.steps_per_loop = 1
        self._collective = collective
        self._request = request
        self._signal = signal
        self._checkpoint_every_secs = checkpoint_every_secs
        self._every_step = every_step
        self._is_written = is_written
        self._clock = clock
        self._synced_at = self._saved_at = clock()

    def note_checkpoint(self) -> None:
        self._saved_at = self._clock()

    def should_pause(self) -> bool:
        """Whether to sync early. Only a lone worker can: others would wait for its gradients."""
        wants_to = bool(self._request.reason or self._signal.signal_number)
        return self._collective.size == 1 and (wants_to or self._checkpoint_is_old())

    def sync(self, losses: Sequence[float]) -> SyncResult:
        own = SyncResult(
            list(losses),
            self._request.reason,
            self._signal.signal_number,
            self._checkpoint_is_old(),
            self._is_written(),
            self._next_steps_per_loop(len(losses)),
        )
        everyone = self._collective.all_gather_object("sync", own)
        steps = zip(*(worker.losses for worker in everyone), strict=True)
        result = SyncResult(
            [sum(step) / len(everyone) for step in steps],
            next((worker.stop_reason for worker in everyone if worker.stop_reason), None),
            next((worker.signal_number for worker in everyone if worker.signal_number), None),
            everyone[0].checkpoint_is_old,
            all(worker.checkpoint_is_written for worker in everyone),
            min(worker.steps_per_loop for worker in everyone),
        )
        self.steps_per_loop = result.steps_per_loop
        self._request.reason = self._request.reason or result.stop_reason
        return result

    def regroup(self, error: BaseException, step: int, is_consistent: bool) -> bool:
        """Meets the others after a failure. Returns whether all are consistent and at one step.

        The worker that has failed comes here first, which ends the others' collective calls with
        WorkerLost. Only it knows how far their step can have got.
        """
        self._collective.reconnect()
        cause = None if isinstance(error, WorkerLost) else f"{type(error).__name__}: {error}"
        everyone = self._collective.all_gather_object("regroup", (step, is_consistent, cause))
        steps, are_consistent, causes = zip(*everyone, strict=True)
        if isinstance(error, WorkerLost) and any(causes):
            rank = next(rank for rank, cause in enumerate(causes) if cause)
            error.args = (f"Worker {rank} failed. {causes[rank]}",)
        return len(set(steps)) == 1 and all(are_consistent) and any(causes)

    def _next_steps_per_loop(self, steps: int) -> int:
        now = self._clock()
        elapsed = now - self._synced_at
        self._synced_at = now
        if self._every_step or not steps:
            return self.steps_per_loop
        steps_in_period = int(steps * _SYNC_EVERY_SECS / max(elapsed, 1e-6))
        return max(1, min(steps_in_period, 4 * self.steps_per_loop))

    def _checkpoint_is_old(self) -> bool:
        period = self._checkpoint_every_secs
        return period is not None and self._clock() - self._saved_at >= period
