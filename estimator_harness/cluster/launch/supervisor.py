"""Watches a job's workers until they are done, and finds the cause when they are not."""

import signal
import time
from typing import Any

from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.cluster.launch.process import WorkerProcess
from estimator_harness.errors import (
    HarnessError,
    Interrupted,
    InvalidHP,
    RunError,
    StorageError,
    UsageError,
    user_traceback,
)
from estimator_harness.signals import StopSignal

_POLL_SECS = 0.05
# How long to wait for the cause, once a worker has said that it lost another.
_PEER_FAILURE_SECS = 10
# Python's own start, before the first heartbeat, on a busy machine.
_MIN_SILENCE_SECS = 5
# A worker's errors that the launcher raises as they are.
_PASSED_ON = {"invalid": InvalidHP, "usage": UsageError, "disk": StorageError}


class WorkerKilled(RunError):
    """A worker ended without reporting an outcome, as under SIGKILL. A restart may help."""


def outcome_of(error: BaseException | None, *, is_peer_failure: bool = False) -> dict[str, Any]:
    """What a worker tells the launcher when it ends."""
    if error is None:
        return {"kind": "done"}
    if isinstance(error, Interrupted):
        return {"kind": "interrupted", "signal": error.signal_number}
    if isinstance(error, HarnessError) and not is_peer_failure:
        kinds = (kind for kind, cls in _PASSED_ON.items() if isinstance(error, cls))
        return {"kind": next(kinds, "run"), "text": str(error)}
    return {"kind": "lost" if is_peer_failure else "raised", "text": user_traceback(error)}


def supervise(
    workers: list[WorkerProcess],
    stop: StopSignal,
    *,
    timeout_secs: float,
    logs: str,
    ask_search: AskSearch | None,
) -> None:
    """Returns when all workers are done, and otherwise raises what went wrong first."""
    forwarded = False
    peer_deadline = None
    while True:
        if stop.signal_number and not forwarded:
            forwarded = True
            for worker in workers:
                worker.send(signal=stop.signal_number)
        if ask_search and (question := workers[0].question):
            workers[0].question = None
            workers[0].send(verdict=ask_search(*question))
        statuses = [worker.exit_status() for worker in workers]
        _raise_failure(workers, statuses)
        lost = next((worker for worker in workers if _kind(worker) == "lost"), None)
        has_ended = None not in statuses
        if lost is not None and lost.outcome is not None:
            peer_deadline = peer_deadline or time.monotonic() + _PEER_FAILURE_SECS
            if has_ended or time.monotonic() > peer_deadline:
                raise WorkerKilled(f"Worker {lost.rank} lost the others:\n{lost.outcome['text']}")
        elif has_ended:
            break
        running = [workers[rank] for rank, status in enumerate(statuses) if status is None]
        if frozen := _frozen_ranks(running, timeout_secs):
            raise RunError(
                f"Worker {', '.join(map(str, frozen))} is frozen: the job has waited for it for "
                f"more than {timeout_secs:g} s. See its log in {logs}. If it is only "
                "slow, raise worker_timeout_secs."
            )
        time.sleep(_POLL_SECS)
    for worker in workers:
        if worker.outcome and _kind(worker) == "interrupted":
            raise Interrupted(worker.outcome["signal"])


def _frozen_ranks(workers: list[WorkerProcess], timeout_secs: float) -> list[int]:
    """Returns the ranks with no heartbeat, or else those that the others have long waited for.

    Horovod has a check of its own for the second, but on Gloo it never fires.
    """
    now = time.monotonic()
    silent_since = now - max(timeout_secs, _MIN_SILENCE_SECS)
    if silent := [worker.rank for worker in workers if worker.last_heard < silent_since]:
        return silent
    if any(worker.last_arrived > now - timeout_secs for worker in workers):
        return []
    furthest = max((worker.arrivals for worker in workers), default=0)
    return [worker.rank for worker in workers if worker.arrivals < furthest]


def _kind(worker: WorkerProcess) -> str | None:
    return worker.outcome["kind"] if worker.outcome else None


def _raise_failure(workers: list[WorkerProcess], statuses: list[int | None]) -> None:
    for worker in workers:
        text = (worker.outcome or {}).get("text")
        if error := _PASSED_ON.get(str(_kind(worker))):
            raise error(text)
        if _kind(worker) == "run":
            raise RunError(f"Worker {worker.rank}: {text}")
        if _kind(worker) == "raised":
            raise RunError(f"Worker {worker.rank} failed.\n{text}")
    for worker, status in zip(workers, statuses, strict=True):
        if status is not None and worker.outcome is None:
            raise WorkerKilled(f"Worker {worker.rank} {describe_exit(status)}.")


def describe_exit(status: int) -> str:
    if -status in list(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
