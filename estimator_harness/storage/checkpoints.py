"""Checkpoint folders that are whole, with checksums, or not there.

    folder = store.stage(step)               # write anything into it
    checksums = store.seal(step, rank=0)     # the slow part, which any thread may do
    store.commit(step, checksums, state)     # rename it into checkpoints/

    with store.pinned(step) as checkpoint:   # readable even if the run prunes it meanwhile
        ...

A folder's files never change after the commit. Its manifest, which also holds the run's
state, is replaced when more happens at the same step.
"""

import contextlib
import dataclasses
import functools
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
from estimator_harness.storage import files
from estimator_harness.storage.bucket.mirror import location
from estimator_harness.storage.checkpoint_folder import VARIABLES

MANIFEST = "manifest.json"

_Result = TypeVar("_Result")
Runner = Callable[[Callable[[], None]], None]


def at_once(work: Callable[[], None]) -> None:
    work()


class DamagedCheckpoint(RunError):
    pass


class PrunedCheckpoint(RunError):
    """The run has removed a checkpoint since it was listed. Its reader chooses again."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    state: RunState

    @property
    def prefix(self) -> str:
        return str(self.folder / VARIABLES)


class CheckpointStore:
    def __init__(self, run_path: Path) -> None:
        self._run_path = run_path
        self._root = run_path / "checkpoints"
        self.staging = run_path / "staging"

    def steps(self) -> list[int]:
        names = os.listdir(self._root) if self._root.is_dir() else []
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def folder(self, step: int) -> Path:
        return self._root / str(step)

    def prefix(self, step: int) -> str:
        return str(self.folder(step) / VARIABLES)

    def whole_prefix(self, step: int) -> str:
        """The prefix, with every worker's files beside it."""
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

    def share_staged(self, step: int, collective: Collective) -> None:
        """Returns once every worker can read what rank 0 has staged. All of them call it."""
        collective.barrier("weights are staged")

    def staged_bytes(self, step: int) -> int:
        return sum(path.stat().st_size for path in self._staged_files(step))

    def make_room(self, step: int, collective: Collective) -> None:
        """Called by all workers before they seal."""

    def seal(self, step: int, rank: int) -> dict[str, str]:
        """Makes durable the staged files that this worker answers for. Returns their checksums."""
        if rank:
            return {}
        checksums = self._staged_checksums(step)
        for path in self.staged_folder(step).rglob("*"):
            files.sync(path)
        return checksums

    def commits_alone(self, collective: Collective) -> bool:
        """Whether rank 0 can gather and commit without a word to the others."""
        return True

    def gather(self, step: int, own: dict[str, str], collective: Collective) -> dict[str, str]:
        """Gives rank 0 the checksums of all that the workers have sealed. All call it."""
        return own

    def fetch(self, step: int, collective: Collective | None = None) -> None:
        """Makes a checkpoint's files readable here: all, or those that a resuming worker needs."""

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

    def commit(self, step: int, checksums: dict[str, str], state: RunState) -> None:
        staged = self.staged_folder(step)
        files.write_json(staged / MANIFEST, manifest_of(checksums, state))
        self._root.mkdir(exist_ok=True)
        if self.folder(step).exists():  # The variables have changed since it was saved.
            self.folder(step).rename(self.staging / f"replaced-{step}")
        staged.rename(self.folder(step))
        files.sync(self._root)
        self.point_at(step, self._run_path)  # Syncs the run's folder, and so `checkpoints` too.

    def update_state(self, step: int, state: RunState) -> None:
        files.write_json(self.folder(step) / MANIFEST, manifest_of(self.checksums(step), state))

    def point_at(self, step: int | None, model_dir: Path) -> None:
        """Makes a step, or none, what `tf.train.latest_checkpoint(model_dir)` finds."""
        if step is None:
            (model_dir / "checkpoint").unlink(missing_ok=True)
        else:
            point_tensorflow_at(os.path.relpath(self.prefix(step), model_dir), model_dir, True)

    def retain(self, state: RunState, config: Config, run_later: Runner = at_once) -> None:
        """Removes the checkpoints that the run no longer keeps."""
        kept = retention.kept_steps(self.steps(), state, config)
        self.prune(keep_latest=1, also_keep=kept, run_later=run_later)

    def prune(self, *, keep_latest: int, also_keep: set[int], run_later: Runner = at_once) -> None:
        self.remove(set(self.steps()[:-keep_latest]) - also_keep, run_later)

    def remove(self, steps: Iterable[int], run_later: Runner = at_once) -> None:
        """`run_later` gets the slow work of freeing the space."""
        for step in sorted(steps):
            # Renamed first: a crash in mid-removal must not leave half a checkpoint.
            self.staging.mkdir(exist_ok=True)
            pruned = self.folder(step).rename(self.staging / f"pruned-{step}")
            run_later(functools.partial(files.remove, pruned))

    def state(self, step: int) -> RunState:
        return RunState.from_json(self._manifest(step)["progress"])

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
        """A verified checkpoint, as links or copies outside the run, which is only read."""
        with scratch.temporary_folder() as folder:
            store = CheckpointStore(folder)
            if not self._link_or_copy(step, store.folder(step)):
                files.remove(store.folder(step))
                store = self  # With no room for a copy, reading in place is the best there is.
            store.verify(step)
            yield Checkpoint(step, store.folder(step), store.state(step))

    def _link_or_copy(self, step: int, folder: Path) -> bool:
        """Returns whether there was room."""
        for name in (MANIFEST, *self.checksums(step)):
            source, target = (self.folder(step) / name).resolve(), folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with contextlib.suppress(OSError):  # Another file system, or another's file.
                    os.link(source, target)
                    continue
                if 2 * source.stat().st_size > shutil.disk_usage(folder).free:
                    return False
                shutil.copyfile(source, target)
            except OSError:
                if source.is_file():
                    return False
                raise self._damaged(step, f"{name} is missing") from None
        return True

    def latest_whole(self, *, is_expected: bool = True) -> int | None:
        """The newest step that verifies, or None if there are no checkpoints at all.

        A run that was copied from a bucket may have only the files of its first, killed upload.
        """
        if not is_expected and not any(map(self._has_manifest, self.steps())):
            return None

        def verified(step: int) -> int:
            self.verify(step)
            return step

        return self.read_latest(verified)

    def read_latest(self, read: Callable[[int], _Result]) -> _Result | None:
        """What `read` returns for the newest step that it does not find damaged."""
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
                f"No checkpoint in {location(self._root)} is whole. {' '.join(problems)} "
                "Restore one from a backup, or start over in another run directory."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Moves newer, damaged checkpoints to `damaged/`, where they can be looked at."""
        for newer in (each for each in self.steps() if each > step):
            target = self._run_path / "damaged" / str(newer)
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(exist_ok=True)
            self.folder(newer).rename(target)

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

    def _read_manifest(self, step: int) -> bytes:
        return (self.folder(step) / MANIFEST).read_bytes()

    def _exists(self, step: int) -> bool:
        return os.path.lexists(self.folder(step))

    def _damaged(self, step: int, cause: str) -> RunError:
        if not self._exists(step):
            return PrunedCheckpoint(f"The checkpoint of step {step} is gone.")
        return DamagedCheckpoint(f"The checkpoint of step {step} is damaged: {cause}.")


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
