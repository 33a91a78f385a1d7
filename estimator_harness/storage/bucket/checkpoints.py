"""Checkpoints in a bucket, from workers that share no disk.

Each worker uploads its own files, and rank 0 then writes the manifest. A folder without one is no
checkpoint.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_harness.cluster.collective import Collective
from estimator_harness.errors import StorageError
from estimator_harness.loop.state import RunState
from estimator_harness.storage import checkpoints, files
from estimator_harness.storage.bucket.mirror import in_parallel
from estimator_harness.storage.checkpoints import MANIFEST, CheckpointStore, Runner, run_inline
from estimator_harness.storage.disk.checkpoints import DiskCheckpoints
from estimator_harness.storage.store import FolderLock

if TYPE_CHECKING:
    from estimator_harness.storage.bucket.store import BucketStore

_MESSAGE_BYTES = 2**26
# The suffix of a checkpoint's backup copy, which exists while its step is saved again.
_FORMER = ".former"


class BucketCheckpoints(CheckpointStore):
    def __init__(self, run_path: Path, store: "BucketStore", lock: FolderLock) -> None:
        super().__init__(run_path, store.location(run_path))
        self._store, self._mirror, self._lock = store, store.mirror, lock
        # The files of the current checkpoint that this worker has received from rank 0.
        self._received: set[str] = set()

    def steps(self) -> list[int]:
        manifests = [file for file in self._mirror.listing(self._root) if file.name == MANIFEST]
        folders = [file.parent for file in manifests if file.parent.parent == self._root]
        return checkpoints.steps_among(folder.name for folder in folders)

    def share_staged(self, step: int, collective: Collective) -> None:
        """Sends the files through the engine, since a validation's weights need not be uploaded."""
        folder = self.staged_folder(step)
        if collective.size == 1:
            return
        if collective.rank:
            self.clear_staging()
            folder.mkdir(parents=True)
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        sizes = collective.broadcast_object("staged files", sizes)
        self._received = set(sizes) if collective.rank else set()
        for name, size in sizes.items():
            with (folder / name).open("wb" if collective.rank else "rb") as file:
                for _ in range(0, size, _MESSAGE_BYTES):
                    if collective.rank:
                        file.write(collective.broadcast_object("staged bytes", b""))
                    else:
                        collective.broadcast_object("staged bytes", file.read(_MESSAGE_BYTES))

    def clear_destination(self, step: int, collective: Collective) -> None:
        if collective.rank == 0:
            self._lock.flush()  # Stores the history and the exports that the checkpoint relies on.
            # The variables have changed since that save, which may be the only checkpoint.
            if self._exists(step):
                self._copy(self.folder(step), self._root / f"{step}{_FORMER}")
            self._remove(self.folder(step))
        collective.barrier("checkpoint's folder is empty")

    def flush_and_checksum(self, step: int, rank: int) -> dict[str, str]:
        staged, folder = self.staged_folder(step), self.folder(step)
        checksums = self._staged_checksums(step)
        own = {name: checksums[name] for name in checksums if name not in self._received}
        in_parallel(lambda name: self._create(folder / name, staged / name), own)
        return own

    def commits_alone(self, collective: Collective) -> bool:
        return collective.size == 1

    def gather(self, step: int, own: dict[str, str], collective: Collective) -> dict[str, str]:
        everyone = collective.all_gather_object("uploaded files", own)
        if collective.rank:
            self._mirror.forget(self._root)  # Other ranks read only the newest checkpoint.
        self._root.mkdir(exist_ok=True)
        self.staged_folder(step).rename(self.folder(step))
        return dict(sorted(item for checksums in everyone for item in checksums.items()))

    def _create(self, path: Path, content: bytes | Path) -> None:
        """Never overwrites, so that a former writer's late request can't spoil the new object."""
        client, key, guard = self._mirror.client, self._mirror.key(path), self._store.guard_of(path)
        for _ in range(3):
            if client.create(key, content, guard):
                return
            client.delete(key, guard)
        raise StorageError(f"Another program keeps writing to {client.url}/{key}. Stop it.")

    def commit(self, step: int, checksums: dict[str, str], state: RunState) -> None:
        self._write_manifest(step, checksums, state, self._create)
        self.point_at(step, self._run_path)
        self._write(self._run_path / "checkpoint", (self._run_path / "checkpoint").read_bytes())

    def update_state(self, step: int, state: RunState) -> None:
        self._lock.flush()
        self._write_manifest(step, self.checksums(step), state, self._write)

    def _write_manifest(
        self,
        step: int,
        checksums: dict[str, str],
        state: RunState,
        write: Callable[[Path, bytes], None],
    ) -> None:
        text = json.dumps(checkpoints.manifest_of(checksums, state), indent=2) + "\n"
        write(self.folder(step) / MANIFEST, text.encode())

    def _write(self, path: Path, content: bytes) -> None:
        self._mirror.client.write(self._mirror.key(path), content, self._store.guard_of(path))

    def keep_only(self, kept: set[int], run_later: Runner = run_inline) -> None:
        names = self._store.names_in(self._root)
        self.remove(set(checkpoints.steps_among(names)) - kept)
        for name in names:
            if name.endswith(_FORMER):
                self._remove(self._root / name)

    def latest_valid(self, *, is_expected: bool = True) -> int | None:
        """First restores the backup of any checkpoint whose replacement was interrupted."""
        for name in self._store.names_in(self._root):
            former, step = self._root / name, name.removesuffix(_FORMER)
            if step != name and step.isdecimal():
                is_lost = not self._exists(int(step))
                if is_lost and former / MANIFEST in self._mirror.listing(former):
                    self._copy(former, self._root / step)
                self._remove(former)
        return super().latest_valid(is_expected=is_expected)

    def remove(self, steps: Iterable[int], run_later: Runner = run_inline) -> None:
        for step in sorted(steps):
            self._remove(self.folder(step))

    def _remove(self, folder: Path) -> None:
        self._store.guard_of(folder)()  # `remove` alone would take a lease of its own.
        self._store.remove(folder)

    def fetch(self, step: int, collective: Collective | None = None) -> None:
        names = list(self.checksums(step))
        saved_workers = {name.split("/")[1] for name in names if name.startswith("state/")}
        # Each worker needs only its own shards.
        if collective and len(saved_workers) == collective.size:
            names = [name for name in names if _is_for(name, collective.rank)]
        self._download(step, names, self.folder(step))

    def _download(self, step: int, names: Iterable[str], target: Path) -> None:
        """What is missing in the bucket is left for `verify` to report."""
        absent = [n for n in names if ".." not in n.split("/") and not (target / n).is_file()]
        in_parallel(lambda n: self._mirror.download(self.folder(step) / n, target / n), absent)

    def verify(self, step: int) -> None:
        self.fetch(step)
        try:
            super().verify(step)
        except checkpoints.DamagedCheckpoint:
            self._mirror.forget(self.folder(step))
            raise

    def _pin(self, step: int, run_path: Path) -> CheckpointStore:
        copy, names = DiskCheckpoints(run_path), [MANIFEST, *self.checksums(step)]
        folder = copy.folder(step)
        with files.explaining_full_disk(folder):
            self._download(step, names, folder)
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise self._damaged(step, f"{missing[0]} is missing")
        return copy

    def _move_to(self, step: int, target: Path) -> None:
        self._copy(self.folder(step), target)
        self._remove(self.folder(step))

    def _copy(self, folder: Path, target: Path) -> None:
        """Copies a checkpoint within the bucket, with the manifest last."""
        mirror = self._mirror
        self._remove(target)
        for file in sorted(mirror.listing(folder), key=lambda file: file.name == MANIFEST):
            copy = target / file.relative_to(folder)
            mirror.client.copy(mirror.key(file), mirror.key(copy), self._store.guard_of(file))

    def _read_manifest(self, step: int) -> bytes:
        content = self._mirror.client.read(self._mirror.key(self.folder(step) / MANIFEST))
        if content is None:
            raise FileNotFoundError
        return content

    def _exists(self, step: int) -> bool:
        return step in self.steps()


def _is_for(name: str, rank: int) -> bool:
    parts = name.split("/")
    return parts[0] != "tables" or not name.endswith(".npy") or parts[-2] == str(rank)
