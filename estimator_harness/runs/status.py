"""A run's status, put together from its record, its lock and its newest checkpoint."""

import contextlib
import dataclasses
from typing import Any

from estimator_harness.errors import UsageError
from estimator_harness.runs import record as states
from estimator_harness.runs.checkpoints import DamagedCheckpoint
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import Progress


@dataclasses.dataclass(frozen=True)
class Status:
    """The fields of `status --json`, which docs/commands.md describes."""

    run_dir: str
    model: str
    state: str
    step: int
    max_steps: int | None
    stop_reason: str | None
    error: str | None
    metrics: dict[str, Any]
    best_step: int | None
    best_metrics: dict[str, Any]
    checkpoint: str | None
    checkpoints: list[int]
    exports: dict[str, str]
    exact_resume: bool
    inexact_resume_causes: list[str]
    seconds: dict[str, float]
    versions: dict[str, str]


def read_status(directory: RunDirectory) -> Status:
    # On both sides of the read: a run may start or end in between.
    was_in_use = directory.is_in_use()
    record = directory.read_record()
    state = record.state
    is_in_use = directory.is_in_use()
    if state == states.RUNNING and not was_in_use and not is_in_use:
        state = states.INTERRUPTED
    elif state != states.COMPLETED and was_in_use and is_in_use:
        state = states.RUNNING  # A restart that has not yet come to its first step.
    saved_step, saved = _newest_readable(directory)
    step, last = saved.step, saved.last_validation
    metrics = last.metrics if last else {}
    if state == states.RUNNING:
        step = max(step, record.step)
        metrics = directory.metrics.last_validation() or metrics
    return Status(
        run_dir=str(directory.path),
        model=record.model.reference or record.model.class_name,
        state=state,
        step=step,
        max_steps=record.max_steps,
        stop_reason=saved.stop_reason if state == states.COMPLETED else None,
        error=record.error,
        metrics=metrics,
        best_step=saved.best[0].step if saved.best else None,
        best_metrics=saved.best[0].metrics if saved.best else {},
        checkpoint=None if saved_step is None else directory.checkpoints.prefix(saved_step),
        checkpoints=directory.checkpoints.steps(),
        exports={name: str(directory.path / path) for name, path in record.exports.items()},
        exact_resume=not record.inexact_resume_causes,
        inexact_resume_causes=record.inexact_resume_causes,
        seconds={phase: round(secs, 3) for phase, secs in record.seconds.items()},
        versions=record.versions,
    )


def _newest_readable(directory: RunDirectory) -> tuple[int | None, Progress]:
    for step in reversed(directory.checkpoints.steps()):
        with contextlib.suppress(DamagedCheckpoint):
            return step, directory.checkpoints.progress(step)
    return None, Progress()


def choose_checkpoint(directory: RunDirectory, choice: str | int) -> int:
    """Returns the step of the checkpoint that `best`, `latest` or a step names, verified."""
    status, store = read_status(directory), directory.checkpoints
    if choice not in ("best", "latest") and not str(choice).isdecimal():
        raise UsageError(f"The checkpoint must be 'best', 'latest' or a step, not {choice!r}.")
    if not status.checkpoints:
        raise UsageError(f"The run in {directory.path} has no checkpoint yet. Train it first.")
    if choice == "latest":
        latest = store.latest_whole()
        assert latest is not None
        return latest
    step = status.best_step if choice == "best" else int(choice)
    if step not in status.checkpoints:
        missing = "best step yet" if step is None else f"checkpoint of step {step}"
        raise UsageError(
            f"The run has no {missing}. It has kept steps "
            f"{', '.join(map(str, status.checkpoints))}; keep_latest and keep_best keep more."
        )
    store.verify(step)
    return step
