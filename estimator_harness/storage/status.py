"""A run's status, put together from its record, its lock and its newest checkpoint."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.loop.state import RunState
from estimator_harness.storage import record as states
from estimator_harness.storage.checkpoints import (
    Checkpoint,
    CheckpointStore,
    DamagedCheckpoint,
    PrunedCheckpoint,
)
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.metrics import VALIDATION
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.search import SearchDirectory, SearchRecord
from estimator_harness.storage.stores import is_bucket_url, location


@dataclasses.dataclass(frozen=True)
class Status:
    """The fields of `status --json`, which docs/commands.md describes."""

    run_dir: str = ""
    model: str = ""
    state: str = states.RUNNING
    step: int = 0
    max_steps: int | None = None
    stop_reason: str | None = None
    error: str | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    checkpoint: str | None = None
    checkpoints: list[int] = dataclasses.field(default_factory=list)
    exports: dict[str, str] = dataclasses.field(default_factory=dict)
    exact_resume: bool = True
    inexact_resume_causes: list[str] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    # Only for a search, whose fields from `step` to `seconds` are those of its best trial.
    trials: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_trial: int | None = None
    engine: str | None = None
    kernels: str | None = None
    lineage: dict[str, Any] | None = None
    passes: float | None = None


def status_of(path: str | os.PathLike[str]) -> Status:
    """Returns the status of a run, a search, or a managed script's model_dir."""
    search, run = SearchDirectory(path), RunDirectory(path)
    if search.find_record():
        return _search_status(search)
    of_a_script = ModelDir(run.path).run
    return read_status(of_a_script if of_a_script.find_record() and not run.find_record() else run)


def holds_run_or_search(path: str) -> bool:
    kinds = RunDirectory, SearchDirectory
    return (is_bucket_url(path) or os.path.isdir(path)) and any(
        kind(path).find_record() for kind in kinds
    )


def run_and_step_of(prefix: str) -> tuple[RunDirectory, int] | None:
    """The run and the step, if this is the prefix of one of a run's checkpoints."""
    found = re.fullmatch(r"(.+)/checkpoints/(\d+)(/model\.ckpt|/?)", prefix)
    if found and holds_run_or_search(found[1]):
        return RunDirectory(found[1]), int(found[2])
    return None


def run_in(place: Status | str | os.PathLike[str]) -> RunDirectory:
    """A run's directory, or a search's best trial's."""
    status = place if isinstance(place, Status) else status_of(place)
    search = SearchDirectory(status.run_dir)
    if status.best_trial is not None:
        return search.trial(status.best_trial)
    if search.find_record():
        advice = "Wait for one" if status.state == states.RUNNING else "Run it again"
        raise UsageError(
            f"The search in {search.location} ({status.state}) has no finished trial. {advice}, or "
            "name a trial's own folder, in trials/."
        )
    return RunDirectory(status.run_dir)


def trial_run_in(place: Status | str | os.PathLike[str]) -> RunDirectory:
    """Like `run_in`, for work that needs the model to be built or to have been exported."""
    directory = run_in(place)
    if directory.read_record().is_script:
        raise UsageError(
            f"{location(directory.path.parent)} is a script's model_dir, and only the script can "
            "build its model. Evaluate and export with the script's own flags. Once it has "
            "exported into its model_dir, `predict` and `evaluate --input` take that."
        )
    return directory


def read_status(directory: RunDirectory) -> Status:
    was_in_use = directory.is_in_use()
    record = directory.read_record()
    state = _state(record.state, was_in_use, directory.is_in_use())
    steps, saved_step, saved = _saved_state(directory.checkpoints)
    kernels = ("native" if saved.kernels else "TensorFlow's") if steps else None
    if record.is_script:
        saved = _with_evaluations(directory, saved, saved.step if steps else record.step)
    step, last = saved.step, saved.last_validation
    metrics = last.metrics if last else {}
    if state == states.RUNNING:
        step = max(step, record.step)
        metrics = directory.metrics.last_validation() or metrics
    if state == states.FAILED:
        step = record.nan_step or step
    return Status(
        run_dir=directory.location,
        model=record.model.reference or record.model.class_name,
        state=state,
        step=step,
        max_steps=record.max_steps,
        stop_reason=saved.stop_reason if state == states.COMPLETED else None,
        error=record.error,
        metrics=metrics,
        best_step=saved.best[0].step if saved.best else None,
        best_metrics=saved.best[0].metrics if saved.best else {},
        checkpoint=None
        if saved_step is None
        else location(directory.checkpoints.prefix(saved_step)),
        checkpoints=steps,
        exports={name: location(directory.path / path) for name, path in record.exports.items()},
        exact_resume=not record.inexact_resume_causes,
        inexact_resume_causes=record.inexact_resume_causes,
        seconds={phase: round(secs, 3) for phase, secs in record.seconds.items()},
        versions=record.versions,
        engine=record.engine,
        kernels=kernels,
        lineage=record.lineage,
        passes=record.passes,
    )


def _with_evaluations(directory: RunDirectory, saved: RunState, step: int) -> RunState:
    """Adds a script's evaluations from metrics.jsonl, since they happen outside the loop."""
    state, config = RunState(stop_reason=saved.stop_reason), directory.read_config()
    for row in directory.metrics.rows(VALIDATION):
        earlier = state.last_validation
        same_step = earlier.metrics if earlier and earlier.step == row["step"] else {}
        state.step = row["step"]
        state.record_validation(same_step | row["metrics"], config)
    state.step = step
    return state


def _state(recorded: str, was_in_use: bool, is_in_use: bool) -> str:
    """Takes the lock's state before and after the record's read, since a job may start or end."""
    if recorded == states.RUNNING and not was_in_use and not is_in_use:
        return states.INTERRUPTED
    if recorded != states.COMPLETED and was_in_use and is_in_use:
        return states.RUNNING  # A restart that has not yet come to its first step.
    return recorded


def _search_status(directory: SearchDirectory) -> Status:
    was_in_use, record = directory.is_in_use(), directory.find_record()
    assert record is not None
    state, config = _state(record.state, was_in_use, directory.is_in_use()), directory.read_config()
    trials = trial_statuses(directory, record, config, is_running=state == states.RUNNING)
    best = record.best(config.mode)
    return dataclasses.replace(
        read_status(directory.trial(best.number)) if best else Status(),
        run_dir=directory.location,
        model=record.model.reference or record.model.class_name,
        state=state,
        error=record.error,
        versions=record.versions,
        trials=sorted(trials, key=lambda trial: trial["number"]),
        best_trial=best.number if best else None,
    )


def trial_statuses(
    directory: SearchDirectory, record: SearchRecord, config: Config, *, is_running: bool
) -> list[dict[str, Any]]:
    """The `trials` of a search's status, best first."""
    trials = []
    for draw in record.ranking(config.mode):
        run = directory.trial(draw.number)
        state, step, score = draw.state, draw.step, draw.score
        if state == states.RUNNING:
            state = states.RUNNING if is_running else states.INTERRUPTED
            with contextlib.suppress(UsageError):  # It has not yet written anything.
                so_far = read_status(run)
                step, score = so_far.step, so_far.best_metrics.get(config.metric)
        trials.append(
            {
                "number": draw.number,
                "state": state,
                "hyperparameters": draw.hyperparameters,
                "score": score,
                "step": step,
                "error": draw.error,
                "run_dir": run.location,
            }
        )
    return trials


def _saved_state(store: CheckpointStore) -> tuple[list[int], int | None, RunState]:
    """Returns a consistent view: the kept steps, the newest readable one, and its state."""
    while True:
        steps = store.steps()
        with contextlib.suppress(PrunedCheckpoint):
            step, run_state = _newest_readable(store, steps)
            if store.steps() == steps:
                return steps, step, run_state


def _newest_readable(store: CheckpointStore, steps: list[int]) -> tuple[int | None, RunState]:
    for step in reversed(steps):
        with contextlib.suppress(DamagedCheckpoint):
            return step, store.state(step)
    return None, RunState()


@contextlib.contextmanager
def pinned_checkpoint(directory: RunDirectory, choice: str | int) -> Iterator[Checkpoint]:
    """The checkpoint that `best`, `latest` or a step names: verified, and safe from pruning."""
    if choice not in ("best", "latest") and not str(choice).isdecimal():
        raise UsageError(f"The checkpoint must be 'best', 'latest' or a step, not {choice!r}.")
    store, checkpoint = directory.checkpoints, None
    with contextlib.ExitStack() as stack:

        def pin(step: int) -> Checkpoint:
            return stack.enter_context(store.pinned(step))

        while checkpoint is None:
            status = read_status(directory)
            if not status.checkpoints:
                raise UsageError(
                    f"The run in {directory.location} has no checkpoint yet. Train it first."
                )
            with contextlib.suppress(PrunedCheckpoint):
                is_latest = choice == "latest"
                checkpoint = store.read_latest(pin) if is_latest else pin(_kept(status, choice))
        yield checkpoint


def _kept(status: Status, choice: str | int) -> int:
    step = status.best_step if choice == "best" else int(choice)
    if step not in status.checkpoints:
        missing = "best step yet" if step is None else f"checkpoint of step {step}"
        raise UsageError(
            f"The run has no {missing}. It has kept steps "
            f"{', '.join(map(str, status.checkpoints))}; keep_latest and keep_best keep more."
        )
    return step
