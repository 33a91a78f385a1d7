"""Decides whether a request may resume the run in its directory, and from where."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from estimator_harness.compat import versions
from estimator_harness.config import modes, ranges, seeds
from estimator_harness.config.schema import Config
from estimator_harness.config.sources import differences
from estimator_harness.errors import HarnessError, UsageError
from estimator_harness.loading import importing, model_source, user_flags
from estimator_harness.logs import logger
from estimator_harness.loop.state import RunState
from estimator_harness.runs.request import Request
from estimator_harness.storage import record as states
from estimator_harness.storage import stock_checkpoints
from estimator_harness.storage.directory import OwnedDirectory, RunDirectory
from estimator_harness.storage.record import ModelRecord, RunRecord
from estimator_harness.storage.status import holds_run_or_search


@dataclasses.dataclass
class Start:
    """Where a run starts from. Rank 0 finds it, and tells the others."""

    record: RunRecord
    state: RunState
    saved_step: int | None


def check_config(request: Request) -> Request:
    """The checks that need no TensorFlow. Returns the request with what the run has recorded."""
    directory = request.directory
    directory.check_is_ours_or_empty()
    if _has_work(directory):
        recorded = directory.read_config()
        request = resuming(request, directory, recorded, directory.read_record().drawn_seed)
        changes = differences(recorded.fixed_values(), request.config.fixed_values())
        refuse(directory, "another config", changes)
        refuse(directory, "other weights", _other_sources(recorded, request.config))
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


def starting(request: Request, directory: OwnedDirectory) -> Request:
    """For a run or search that has saved nothing. It keeps the draw of an earlier start."""
    if "mode" in request.unset:
        modes.required(request.config.metric)
    if "seed" in request.unset and directory.find_record():
        with contextlib.suppress(HarnessError):  # With nothing saved, a new draw does no harm.
            seed = directory.read_seed()
            if seed is not None and seeds.is_drawn(seed):
                return dataclasses.replace(request, config=request.config.replace(seed=seed))
    return request


def resuming(
    request: Request, directory: OwnedDirectory, recorded: Config, drawn_seed: int | None
) -> Request:
    """For a run or search with work in it. `drawn_seed` is that of its record."""
    if recorded.seed == seeds.UNKNOWN:
        directory.read_seed()  # Which raises, with the cause.
    if request.needs_drawn_seed and not seeds.is_drawn(recorded.seed) and drawn_seed is None:
        refuse(directory, "another config", [f"seed: {recorded.seed} -> None"])
    return request.resuming(recorded)


def _other_sources(old: Config, new: Config) -> Iterator[str]:
    """A run that has its own checkpoint would pass over a new source of weights."""
    before, now = (each.warm_start or each.continue_from for each in (old, new))
    if before and now and os.path.abspath(before) != os.path.abspath(now):
        yield f"{'warm_start' if new.warm_start else 'continue_from'}: {before!r} -> {now!r}"


def check_has_steps(config: Config, first_step: int, max_steps: int | None) -> None:
    """For a run that has saved nothing, and would otherwise export the weights it began with."""
    if max_steps is not None and first_step >= max_steps:
        limit = "max_steps" if config.max_steps else "the TrainSpec's max_steps"
        raise UsageError(
            f"There is no step to train: `continue_from` ({config.continue_from}) is at step "
            f"{first_step}, and {limit} is {max_steps}, which counts from step 0. Set max_steps "
            f"above {first_step}, or use warm_start to start at step 0 with those weights."
        )


def check_sources(config: Config) -> None:
    """Finds wrong credentials or a missing bucket behind `warm_start` and `continue_from`."""
    source = config.warm_start or config.continue_from or ""
    if stock_checkpoints.is_ours_to_read(source):
        holds_run_or_search(source)


def describe_model(source: model_source.ModelSource, trial_class: type) -> ModelRecord:
    checksum = importing.checksum(source.file) if source.file else None
    return ModelRecord(source.reference, trial_class.__qualname__, checksum, user_flags.recorded())


def check_model(directory: RunDirectory, new: ModelRecord) -> None:
    if _has_work(directory):
        compare_models(directory, directory.read_record().model, new)


def compare_models(directory: OwnedDirectory, old: ModelRecord, new: ModelRecord) -> None:
    is_edited = old.source_sha256 != new.source_sha256
    is_moved = _place(old) != _place(new)
    if old.class_name != new.class_name or (is_edited and is_moved):
        refuse(directory, "another model", [f"{_label(old)} -> {_label(new)}"])
    old_flags, new_flags = ({f"--{k}": _values(v) for k, v in m.flags.items()} for m in (old, new))
    refuse(directory, "other flags", differences(old_flags, new_flags))


def admit(
    request: Request,
    model: ModelRecord,
    saved_step: int | None,
    first_step: int,
    max_steps: int | None,
    engine: str | None,
) -> Start | None:
    """Returns None, and writes nothing, if the run is already finished."""
    directory, config, store = request.directory, request.config, request.directory.checkpoints
    record = directory.find_record() or RunRecord(model, {})
    state = RunState(first_step, first_step) if saved_step is None else store.state(saved_step)
    if state.stop_reason and state.has_more_to_do(config, max_steps):
        state.stop_reason = state.stop_limit = None
    if state.stop_reason and record.state == states.COMPLETED:
        logger.info("The run is finished, at step %d. A higher max_steps continues it.", saved_step)
        return None
    if saved_step is None:
        record = RunRecord(model, {})
    else:
        logger.info("Resuming from step %d.", saved_step)
        store.set_aside_after(saved_step)
        record.restarts.append(saved_step)
        if record.model.source_sha256 != model.source_sha256:
            edit = f"the model's file has been edited, and its new code runs from step {saved_step}"
            record.note_inexact(edit)
    note_changes(request, record)
    record.model, record.max_steps = model, max_steps
    record.state, record.error, record.step = states.RUNNING, None, state.step
    record.has_saved = saved_step is not None
    record.note_engine(engine, config.workers)
    if saved_step is None:  # A run with work in it changes only once its model is known to fit.
        directory.write_record(record)
        directory.write_config(config)
    store.clear_staging()
    return Start(record, state, saved_step)


def _has_work(directory: RunDirectory) -> bool:
    """Until a run has saved, there is nothing that a change could be at odds with."""
    record = directory.find_record()
    return record is not None and (record.has_saved or bool(directory.checkpoints.steps()))


def note_changes(request: Request, record: RunRecord) -> None:
    """Of TensorFlow, and of the modules that have been imported so far."""
    record.note_changes(versions.in_use(), imported_sources(request))


def imported_sources(request: Request) -> dict[str, str]:
    file = request.model.file
    sources = importing.local_sources(file.parent if file else Path.cwd())
    if file:
        sources.pop(file.name, None)  # The ModelRecord has its checksum.
    return sources


def _place(model: ModelRecord) -> str:
    return (model.reference or "").removesuffix(f":{model.class_name}")


def _label(model: ModelRecord) -> str:
    return f"{model.class_name} ({_place(model) or 'not importable'})"


def _values(arguments: list[str]) -> str:
    return " ".join(argument.partition("=")[2] or argument for argument in arguments)


def refuse(directory: OwnedDirectory, what: str, changes: Iterable[str]) -> None:
    if listed := "\n  ".join(changes):
        raise UsageError(
            f"The {directory.kind} in {directory.location} was started with {what}:\n  {listed}\n"
            "Undo the change, or choose a new run directory with --run_dir; warm_start can bring "
            "the weights."
        )
