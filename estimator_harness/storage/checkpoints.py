"""Atomic checkpoint folders: each is either complete, with checksums, or absent.

    folder = store.stage(step)               # write anything into it
    checksums = store.flush_and_checksum(step, rank=0)    # slow, so any thread may do it
    store.commit(step, checksums, state)     # from here on it is a checkpoint

    with store.pinned(step) as checkpoint:   # readable even if the run prunes it meanwhile
        ...

A folder's files never change after the commit. Its manifest, which also holds the run's
state, is replaced when more happens at the same step. Each store has a subclass.
"""

import abc
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from estimator_harness import scratch
from estimator_harness.cluster.collective import Collective
from estimator_harness.config.schema import Config
from estimator_harness.errors import RunError
from estimator_harness.logs import logger
from estimator_harness.loop import retention
from estimator_harness.loop.state import RunState
from estimator_harness.storage import files, migrations
from estimator_harness.storage.checkpoint_folder import VARIABLES

MANIFEST = "manifest.json"

_Result = TypeVar("_Result")
Runner = Callable[[Callable[[], None]], None]


def run_inline(work: Callable[[], None]) -> None:
    work()


class DamagedCheckpoint(RunError):
    pass


class PrunedCheckpoint(RunError):
    """The run has removed a checkpoint since it was listed. The reader should choose again."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    state: RunState

    @property
    def prefix(self) -> str:
        return str(self.folder / VARIABLES)


class CheckpointStore(abc.ABC):
    def __init__(self, run_path: Path, run_location: str) -> None:
        self._run_path, self._run_location = run_path, run_location
        self._root = run_path / "checkpoints"
        self.staging = run_path / "staging"

    @abc.abstractmethod
    def steps(self) -> list[int]: ...

    @abc.abstractmethod
    def share_staged(self, step: int, collective: Collective) -> None:
        """Returns once every worker can read what rank 0 has staged. All of them call it."""

    @abc.abstractmethod
    def clear_destination(self, step: int, collective: Collective) -> None:
        """Makes way for a new checkpoint of the step. All workers call it before they flush."""

    @abc.abstractmethod
    def flush_and_checksum(self, step: int, rank: int) -> dict[str, str]:
        """Makes this worker's share of the staged files durable, and returns their checksums."""

    @abc.abstractmethod
    def commits_alone(self, collective: Collective) -> bool:
        """Whether rank 0 can gather and commit without communicating with the other workers."""

    @abc.abstractmethod
    def gather(self, step: int, own: dict[str, str], collective: Collective) -> dict[str, str]:
        """Gives rank 0 the checksums of all that the workers have flushed. All call it."""

    @abc.abstractmethod
    def commit(self, step: int, checksums: dict[str, str], state: RunState) -> None: ...

    @abc.abstractmethod
    def update_state(self, step: int, state: RunState) -> None: ...

    @abc.abstractmethod
    def fetch(self, step: int, collective: Collective | None = None) -> None:
        """Makes a checkpoint's files readable here: all, or those that a resuming worker needs."""

    @abc.abstractmethod
    def keep_only(self, kept: set[int], run_later: Runner = run_inline) -> None:
        """Removes all other checkpoints, and whatever killed commits have left."""

    @abc.abstractmethod
    def remove(self, steps: Iterable[int], run_later: Runner = run_inline) -> None:
        """Removes checkpoints, and passes the slow work of freeing their space to `run_later`."""

    @abc.abstractmethod
    def _move_to(self, step: int, target: Path) -> None: ...

    @abc.abstractmethod
    def _pin(self, step: int, run_path: Path) -> "CheckpointStore":
        """Returns a store from which the step can't be pruned. It may use the empty `run_path`."""

    @abc.abstractmethod
    def _read_manifest(self, step: int) -> bytes:
        """Raises FileNotFoundError if there is none."""

    @abc.abstractmethod
    def _exists(self, step: int) -> bool: ...

    def folder(self, step: int) -> Path:
        return self._root / str(step)

    def prefix(self, step: int) -> str:
        return str(self.folder(step) / VARIABLES)

    def fetched_prefix(self, step: int) -> str:
        """Fetches every worker's files of a checkpoint, and returns its prefix."""
        self.fetch(step)
        return self.prefix(step)

    def staged_folder(self, step: int) -> Path:
        return self.staging / str(step)

    def stage(self, step: int) -> Path:
        folder = self.staged_folder(step)
        folder.mkdir(parents=True, exist_ok=True)
        point_tensorflow_at(VARIABLES, folder)
        return folder

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def staged_bytes(self, step: int) -> int:
        return sum(path.stat().st_size for path in self._staged_files(step))

    def _staged_files(self, step: int) -> list[Path]:
        return sorted(filter(Path.is_file, self.staged_folder(step).rglob("*")))

    def _staged_checksums(self, step: int) -> dict[str, str]:
        staged = self.staged_folder(step)
        if (staged / MANIFEST).exists():
            raise RunError(
                f"A hook wrote {MANIFEST}, a name that checkpoints use. Rename its file."
            )
        paths = self._staged_files(step)
        return {path.relative_to(staged).as_posix(): _sha256(path) for path in paths}

    def point_at(self, step: int | None, model_dir: Path) -> None:
        """Makes a step, or none, what `tf.train.latest_checkpoint(model_dir)` finds."""
        if step is None:
            (model_dir / "checkpoint").unlink(missing_ok=True)
        else:
            point_tensorflow_at(os.path.relpath(self.prefix(step), model_dir), model_dir, True)

    def retain(self, state: RunState, config: Config, run_later: Runner = run_inline) -> None:
        """Removes the checkpoints that the run no longer keeps."""
        steps = self.steps()
        kept = retention.kept_steps(steps, state, config)
        self.keep_only(kept.intersection(steps), run_later)

    def state(self, step: int) -> RunState:
        return RunState.from_json(migrations.run_state(self._manifest(step)["progress"]))

    def checksums(self, step: int) -> dict[str, str]:
        return self._manifest(step)["files"]

    def verify(self, step: int) -> None:
        for name, checksum in self.checksums(step).items():
            path = self.folder(step) / name
            if not path.is_file():
                raise self._damaged(step, f"{name} is missing")
            if name.startswith("state/") and not os.access(path, os.R_OK):
                continue  # It has the owner's secrets, and only a resume needs it.
            if _sha256(path) != checksum:
                raise self._damaged(step, f"{name} does not match its checksum")

    @contextlib.contextmanager
    def pinned(self, step: int) -> Iterator[Checkpoint]:
        """Yields a verified checkpoint, as links or copies outside the run, which is only read."""
        with scratch.temporary_folder() as folder:
            store = self._pin(step, folder)
            store.verify(step)
            yield Checkpoint(step, store.folder(step), store.state(step))

    def latest_valid(self, *, is_expected: bool = True) -> int | None:
        """The newest step that verifies, or None if there are no checkpoints at all.

        Unless `is_expected`, folders that all lack a manifest count as no checkpoints. A run that
        was copied from a bucket may have only the files of its first, killed upload.
        """
        if not is_expected and not any(map(self._has_manifest, self.steps())):
            return None

        def verified(step: int) -> int:
            self.verify(step)
            return step

        return self.read_latest(verified)

    def read_latest(self, read: Callable[[int], _Result]) -> _Result | None:
        """Returns the result of `read` for the newest step that it does not find damaged."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            try:
                result = read(step)
            except DamagedCheckpoint as damage:
                problems.append(str(damage))
                continue
            for problem in problems:
                logger.warning("%s Falling back to the checkpoint of step %d.", problem, step)
            return result
        if problems:
            raise RunError(
                f"No checkpoint in {self._run_location}/checkpoints is whole. {' '.join(problems)} "
                "Restore one from a backup, or start over in another run directory."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Moves newer, damaged checkpoints to `damaged/`, where they can be looked at."""
        for newer in self.steps():
            if newer > step:
                self._move_to(newer, self._run_path / "damaged" / str(newer))

    def _manifest(self, step: int) -> dict[str, Any]:
        try:
            manifest = json.loads(self._read_manifest(step))
            if manifest.pop("sha256") == _json_sha256(manifest):
                return manifest
        except FileNotFoundError:
            raise self._damaged(step, f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError, NotADirectoryError):
            pass
        raise self._damaged(step, f"{MANIFEST} does not match its checksum")

    def _has_manifest(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._read_manifest(step) is not None
        return False

    def _damaged(self, step: int, cause: str) -> RunError:
        if not self._exists(step):
            return PrunedCheckpoint(f"The checkpoint of step {step} is gone.")
        return DamagedCheckpoint(f"The checkpoint of step {step} is damaged: {cause}.")


def steps_among(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def point_tensorflow_at(prefix: str, model_dir: Path, durable: bool = False) -> None:
    # Without `all_model_checkpoint_paths`, whose entries a stock Saver would take as its own
    # to delete. JSON's quoting is also valid in a text protobuf.
    line = f"model_checkpoint_path: {json.dumps(prefix, ensure_ascii=False)}\n"
    files.write_text(model_dir / "checkpoint", line, durable=durable)


def manifest_of(checksums: dict[str, str], state: RunState) -> dict[str, Any]:
    manifest = {"files": checksums, "progress": state.to_json()}
    return {**manifest, "sha256": _json_sha256(manifest)}


def _json_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
