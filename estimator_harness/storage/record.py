"""run.json: a run's model, and the state that the run is in."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from estimator_harness.errors import RunError, UsageError
from estimator_harness.storage import files
from estimator_harness.storage.migrations import FORMAT_VERSION
from estimator_harness.storage.store import Store

FORMAT = "estimator-harness run"

RUNNING = "running"
INTERRUPTED = "interrupted"
FAILED = "failed"
COMPLETED = "completed"

_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    # A MODEL that works from any folder; None for a class that can't be imported.
    reference: str | None
    class_name: str
    source_sha256: str | None
    # The user's own absl flags, each as the arguments that give its value.
    flags: dict[str, list[str]]


@dataclasses.dataclass
class RunRecord:
    model: ModelRecord
    versions: dict[str, str]
    state: str = RUNNING
    step: int = 0
    max_steps: int | None = None
    error: str | None = None
    # Once true, a run with no checkpoints has lost them, and must not start over in silence.
    has_saved: bool = False
    # The model's variables, each as its type and shape.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    inexact_resume_causes: list[str] = dataclasses.field(default_factory=list)
    # The steps at which the run was resumed.
    restarts: list[int] = dataclasses.field(default_factory=list)
    # Where the time has gone, over all restarts, by phase.
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    # SavedModel folders, relative to the run directory.
    exports: dict[str, str] = dataclasses.field(default_factory=dict)
    # What `seed: null` drew in format 1, where config.yaml has that number too.
    drawn_seed: int | None = None
    # Whether `exec --managed` wrote the run, which is then `harness/` in a script's model_dir.
    is_script: bool = False
    # The engine that the workers have used, if there were several.
    engine: str | None = None
    # Whether a trial's code may see the cluster in TF_CONFIG, which that of format 1 did not.
    sees_cluster: bool = True
    # The checksums of the user's modules, as `importing.local_sources` gives them.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    # Where its first weights came from, as `status --json` shows it.
    lineage: dict[str, Any] | None = None
    # How often a finished run has read its training input, if that is known.
    passes: float | None = None
    # The digest of the files behind each path or pattern that the run read when it began.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    # The step at which a failed run's loss was NaN.
    nan_step: int | None = None


def write_versioned(path: Path, format_name: str, record: Any) -> None:
    header = {"format": format_name, "format_version": FORMAT_VERSION}
    files.write_json(path, {**header, **dataclasses.asdict(record)})


def read_versioned(
    store: Store, path: Path, format_name: str, build: Callable[[dict[str, Any], int], _Record]
) -> _Record | None:
    """Returns None if the file is missing or some other program's.

    `build` takes the file's fields and its format version.
    """
    store.fetch(path)
    try:
        text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    # A crash of the file system leaves a file short, or pads it with zeros.
    written, opening = text.rstrip(b"\0 \r\n"), f'{{\n  "format": "{format_name}"'.encode()
    if format_name.encode() not in text and not opening.startswith(written):
        return None
    try:
        values = json.loads(text)
        del values["format"]
        version = values.pop("format_version")
        if version <= FORMAT_VERSION:
            return build(values, version)
    except (ValueError, KeyError, TypeError) as error:
        is_short = isinstance(error, ValueError) and not written.endswith(b"\n}")
        cause = "it is empty" if not written else "it is cut short" if is_short else error
        raise RunError(
            f"{store.location(path)} is damaged ({cause}). Restore it from a backup, or start "
            "over in another run directory; warm_start can bring the weights from a checkpoint's "
            "prefix."
        ) from None
    raise UsageError(
        f"{store.location(path.parent)} has format version {version}, and this release reads "
        f"up to {FORMAT_VERSION}. Upgrade estimator-harness."
    )
