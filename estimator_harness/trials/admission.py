"""Decides whether a trial's request starts a run or resumes one, and from where."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import versions
from estimator_harness.config import modes, ranges, seeds
from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError, UsageError
from estimator_harness.loading import importing, model_source, user_flags
from estimator_harness.logs import logger
from estimator_harness.loop.state import RunState
from estimator_harness.runs import lifecycle, resume
from estimator_harness.storage import record as states
from estimator_harness.storage import stores
from estimator_harness.storage.directory import OwnedDirectory, RunDirectory
from estimator_harness.storage.record import ModelRecord, RunRecord
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER
from estimator_harness.storage.status import holds_run_or_search, status_of

if TYPE_CHECKING:
    from estimator_harness.trials.request import TrialRequest


@dataclasses.dataclass
class Start:
    """Where a run starts from. Rank 0 finds it, and tells the others."""

    record: RunRecord
    state: RunState
    saved_step: int | None


def check_config(request: TrialRequest) -> TrialRequest:
    """The checks that need no TensorFlow. Returns the request with what the run has recorded."""
    directory = request.directory
    directory.check_is_ours_or_empty()
    if _has_work(directory):
        recorded = directory.read_config()
        request = resuming(request, directory, recorded, directory.read_record().drawn_seed)
        resume.check_config(directory, recorded, request.config)
        return request
    request = starting(request, directory)
    check_sources(request.config)
    if request.has_ranges:
        first, *others = ranges.names(request.config.hyperparameters)
        also = f" So are: {', '.join(others)}." if others else ""
        raise UsageError(
            f"hyperparameters.{first} is a range, and `train` needs one value.{also} Pin it with "
            f"--set=hyperparameters.{first}=VALUE, or run `search`. A mapping that is not meant "
            "as a range can go under 'data'."
        )
    return request


def starting(request: TrialRequest, directory: OwnedDirectory) -> TrialRequest:
    """Settles a request for a run or search that has saved nothing. An earlier draw is kept."""
    if "mode" in request.unset:
        modes.required(request.config.metric)
    if "seed" in request.unset and directory.find_record():
        with contextlib.suppress(HarnessError):  # With nothing saved, a new draw does no harm.
            seed = directory.read_seed()
            if seed is not None and seeds.is_drawn(seed):
                return dataclasses.replace(request, config=request.config.replace(seed=seed))
    return request


def resuming(
    request: TrialRequest, directory: OwnedDirectory, recorded: Config, drawn_seed: int | None
) -> TrialRequest:
    """Settles a request for a run or search with work in it. `drawn_seed` is its record's."""
    if recorded.seed == seeds.UNKNOWN:
        directory.read_seed()  # Which raises, with the cause.
    if request.needs_drawn_seed and not seeds.is_drawn(recorded.seed) and drawn_seed is None:
        resume.refuse(directory, "another config", [f"seed: {recorded.seed} -> None"])
    return request.resuming(recorded)


def check_has_steps(config: Config, first_step: int, max_steps: int | None) -> None:
    """Refuses a new run that would export the weights that it began with."""
    if max_steps is not None and first_step >= max_steps:
        limit = "max_steps" if config.max_steps else "the TrainSpec's max_steps"
        raise UsageError(
            f"There is no step to train: `continue_from` ({config.continue_from}) is at step "
            f"{first_step}, and {limit} is {max_steps}, which counts from step 0. Set `steps` "
            f"to the number of further steps, or max_steps above {first_step}. Or use warm_start "
            "to start at step 0 with those weights."
        )


def check_sources(config: Config) -> None:
    """Finds wrong credentials or a missing bucket behind `warm_start` and `continue_from`.

    It also refuses to continue a run that has not finished, whose last weights may be anything.
    """
    source = os.path.expanduser(config.warm_start or config.continue_from or "")
    if not source or (stores.is_url(source) and not stores.needs_working_copy(source)):
        return
    is_run = holds_run_or_search(source) or holds_run_or_search(f"{source}/{RUN_FOLDER}")
    if is_run and config.continue_from and (status := status_of(source)).state != states.COMPLETED:
        fix = "Finish it first"
        if status.checkpoint:
            fix += f", or name the checkpoint that you mean: continue_from={status.checkpoint}"
        raise UsageError(
            f"`continue_from` is {source}, which has not completed (it is {status.state}). {fix}."
        )


def describe_model(source: model_source.ModelSource, trial_class: type) -> ModelRecord:
    checksum = importing.checksum(source.file) if source.file else None
    return ModelRecord(source.reference, trial_class.__qualname__, checksum, user_flags.recorded())


def check_model(directory: RunDirectory, new: ModelRecord) -> None:
    if _has_work(directory):
        resume.check_model(directory, directory.read_record().model, new)


def prepare_start(
    request: TrialRequest,
    model: ModelRecord,
    saved_step: int | None,
    first_step: int,
    max_steps: int | None,
    collective: Collective,
) -> Start | None:
    """Returns None, and writes nothing, if the run is already finished."""
    directory, config, store = request.directory, request.config, request.directory.checkpoints
    record = directory.find_record() or RunRecord(model, {})
    state = RunState(first_step, first_step) if saved_step is None else store.state(saved_step)
    if state.stop_reason and state.has_more_to_do(config, max_steps):
        state.stop_reason = state.stop_limit = None
    if state.stop_reason and record.state == states.COMPLETED:
        _tell_is_finished(record, config)
        return None
    if saved_step is None:
        record = RunRecord(model, {})
    lifecycle.begin(
        directory,
        record,
        saved_step=saved_step,
        first_step=first_step,
        max_steps=max_steps,
        collective=collective,
    )
    sources = imported_sources(request)
    resume.note_changes(record, versions.in_use(), sources, model=model, step=saved_step)
    if saved_step is None:  # A run with work in it changes only once its model is known to fit.
        directory.write_record(record)
        directory.write_config(config)
    return Start(record, state, saved_step)


def _tell_is_finished(record: RunRecord, config: Config) -> None:
    from estimator_harness.storage import input_files

    digests = input_files.local_digests(record.inputs)
    changed = [
        name for name, digest in record.inputs.items() if digests.get(name, digest) != digest
    ]
    if changed:
        logger.warning(
            "The run is finished, at step %d, but %s has changed since it began, and it has not "
            "seen the new data. To train on that, run the same command with a new --run_dir.",
            record.step,
            ", ".join(changed[:3]),
        )
    elif config.epochs:
        logger.info("The run is finished, at step %d.", record.step)
    else:
        key = "steps" if config.steps else "max_steps"
        logger.info("The run is finished, at step %d. A higher %s continues it.", record.step, key)


def _has_work(directory: RunDirectory) -> bool:
    """Until a run has saved, there is nothing that a change could be at odds with."""
    record = directory.find_record()
    return record is not None and (record.has_saved or bool(directory.checkpoints.steps()))


def imported_sources(request: TrialRequest) -> dict[str, str]:
    file = request.model.file
    sources = importing.local_sources(file.parent if file else Path.cwd())
    if file:
        sources.pop(file.name, None)  # The ModelRecord has its checksum.
    return sources
