"""The rules of a resume, for trials, scripts and searches: what is refused, and what is noted.

A change that would make the result wrong is refused, in `check_config` or `check_model`. One that
may only cost exactness is logged and recorded, in `note_changes` or `note_engine`. A config key
needs no rule here: the trait FIXED in config/schema.py is enough.
"""

import os
from collections.abc import Iterable, Iterator

from estimator_harness.cluster import engines
from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.config.sources import differences
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.storage.directory import OwnedDirectory
from estimator_harness.storage.record import ModelRecord, RunRecord


def config_conflicts(recorded: Config, config: Config) -> Iterator[tuple[str, list[str]]]:
    """Yields each kind of change that forbids a resume, with the lines that show it."""
    if changes := list(differences(recorded.fixed_values(), config.fixed_values())):
        yield "another config", changes
    # A run that has its own checkpoint would pass over a new source of weights.
    before, now = (either.warm_start or either.continue_from for either in (recorded, config))
    if before and now and os.path.abspath(before) != os.path.abspath(now):
        key = "warm_start" if config.warm_start else "continue_from"
        yield "other weights", [f"{key}: {before!r} -> {now!r}"]


def check_config(directory: OwnedDirectory, recorded: Config, config: Config) -> None:
    for what, changes in config_conflicts(recorded, config):
        refuse(directory, what, changes)


def check_model(directory: OwnedDirectory, old: ModelRecord, new: ModelRecord) -> None:
    """A model's file may be edited or moved, but one that is both is taken for another model."""
    is_edited = old.source_sha256 != new.source_sha256
    is_moved = _place(old) != _place(new)
    if old.class_name != new.class_name or (is_edited and is_moved):
        refuse(directory, "another model", [f"{_label(old)} -> {_label(new)}"])
    refuse(directory, "other flags", differences(_flags(old), _flags(new)))


def refuse(directory: OwnedDirectory, what: str, changes: Iterable[str]) -> None:
    """Raises if there are any changes."""
    if listed := "\n  ".join(changes):
        raise UsageError(
            f"The {directory.kind} in {directory.location} was started with {what}:\n  {listed}\n"
            "Undo the change, or choose a new run directory with --run_dir; warm_start can bring "
            "the weights."
        )


def note_changes(
    record: RunRecord,
    versions: dict[str, str],
    sources: dict[str, str],
    *,
    model: ModelRecord | None = None,
    step: int | None = None,
) -> None:
    """Records the code that the run goes on with, and each change as a cause of inexactness.

    A module that is not among the `sources` may yet be imported, so a later call can check it.
    `step` is the one that the run resumes from, if that is known.
    """
    if model and model.source_sha256 != record.model.source_sha256:
        edit = f"the model's file has been edited, and its new code runs from step {step}"
        if record.is_script:
            edit = "the script has been edited since it stopped"
        note_inexact(record, edit)
    old, new = record.versions.get("tensorflow"), versions.get("tensorflow")
    if old and new and old != new:
        note_inexact(record, f"TensorFlow has changed from {old} to {new}, and may round otherwise")
    for name, checksum in sources.items():
        if record.sources.get(name, checksum) != checksum:
            note_inexact(record, f"the module {name} has been edited since the run last started")
    record.model = model or record.model
    record.versions, record.sources = versions, record.sources | sources


def note_engine(record: RunRecord, collective: Collective) -> None:
    old, new = record.engine, collective.engine
    if old and new and record.has_saved and not engines.add_alike(old, new, collective.size):
        note_inexact(record, f"the engine has changed from {old} to {new}, which adds otherwise")
    record.engine = new or old


def note_inexact(record: RunRecord, cause: str) -> None:
    logger.warning("This resume may not be exact: %s.", cause)
    if cause not in record.inexact_resume_causes:
        record.inexact_resume_causes.append(cause)


def _place(model: ModelRecord) -> str:
    return (model.reference or "").removesuffix(f":{model.class_name}")


def _label(model: ModelRecord) -> str:
    return f"{model.class_name} ({_place(model) or 'not importable'})"


def _flags(model: ModelRecord) -> dict[str, str]:
    return {
        f"--{name}": " ".join(argument.partition("=")[2] or argument for argument in arguments)
        for name, arguments in model.flags.items()
    }
