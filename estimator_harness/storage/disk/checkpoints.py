"""Checkpoints on a disk that all workers share. Renaming the staged folder commits one."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from estimator_harness.cluster.collective import Collective
from estimator_harness.loop.state import RunState
from estimator_harness.storage import files
from estimator_harness.storage.checkpoints import (
    MANIFEST,
    CheckpointStore,
    Runner,
    manifest_of,
    run_inline,
    steps_among,
)


class DiskCheckpoints(CheckpointStore):
    def __init__(self, run_path: Path) -> None:
        super().__init__(run_path, str(run_path))

    def steps(self) -> list[int]:
        return steps_among(os.listdir(self._root) if self._root.is_dir() else [])

    def share_staged(self, step: int, collective: Collective) -> None:
        collective.barrier("weights are staged")

    def clear_destination(self, step: int, collective: Collective) -> None:
        """Does nothing, since the commit's rename replaces an earlier checkpoint of the step."""

    def flush_and_checksum(self, step: int, rank: int) -> dict[str, str]:
        if rank:
            return {}
        checksums = self._staged_checksums(step)
        for path in self.staged_folder(step).rglob("*"):
            files.sync(path)
        return checksums

    def commits_alone(self, collective: Collective) -> bool:
        return True

    def gather(self, step: int, own: dict[str, str], collective: Collective) -> dict[str, str]:
        return own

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

    def fetch(self, step: int, collective: Collective | None = None) -> None:
        """Does nothing, since the files can be read where they are."""

    def keep_only(self, kept: set[int], run_later: Runner = run_inline) -> None:
        self.remove(set(self.steps()) - kept, run_later)

    def remove(self, steps: Iterable[int], run_later: Runner = run_inline) -> None:
        for step in sorted(steps):
            # Renamed first: a crash in mid-removal must not leave half a checkpoint.
            self.staging.mkdir(exist_ok=True)
            pruned = self.folder(step).rename(self.staging / f"pruned-{step}")
            run_later(functools.partial(files.remove, pruned))

    def _move_to(self, step: int, target: Path) -> None:
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(exist_ok=True)
        self.folder(step).rename(target)

    def _pin(self, step: int, run_path: Path) -> CheckpointStore:
        copy = DiskCheckpoints(run_path)
        if self._link_or_copy(step, copy.folder(step)):
            return copy
        files.remove(copy.folder(step))
        return self  # With no room for a copy, reading in place is the best there is.

    def _link_or_copy(self, step: int, folder: Path) -> bool:
        """Returns whether there was room."""
        for name in (MANIFEST, *self.checksums(step)):
            source, target = (self.folder(step) / name).resolve(), folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with contextlib.suppress(OSError):  # Another file system, or another user's file.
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

    def _read_manifest(self, step: int) -> bytes:
        return (self.folder(step) / MANIFEST).read_bytes()

    def _exists(self, step: int) -> bool:
        return os.path.lexists(self.folder(step))
