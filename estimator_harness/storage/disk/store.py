"""A disk as a store. Its paths are the files themselves, so most requests have nothing to do."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from estimator_harness.storage import files, private_files
from estimator_harness.storage.disk import flock
from estimator_harness.storage.disk.checkpoints import DiskCheckpoints
from estimator_harness.storage.layout import Layout
from estimator_harness.storage.store import FencingToken, FolderLock, Selection, everything

LOCK_FILE = "lock"


class DiskStore:
    is_local = True

    def location(self, path: Path) -> str:
        return str(path)

    def names_in(self, folder: Path) -> set[str]:
        return set(os.listdir(folder)) if folder.is_dir() else set()

    def is_file(self, path: Path) -> bool:
        return path.exists() and not path.is_dir()

    def glob(self, pattern: Path) -> list[Path]:
        return [path for path in map(Path, glob.glob(str(pattern))) if not path.is_dir()]

    def fetch(
        self, path: Path, selects: Selection = everything, *, keeps_changes: bool = True
    ) -> Path:
        return path

    def evict(self, path: Path) -> None:
        pass

    def upload(self, path: Path) -> None:
        pass

    def remove(self, path: Path) -> None:
        if path.is_dir():
            files.remove(path)
        else:
            path.unlink(missing_ok=True)

    def lock(self, layout: Layout) -> FolderLock:
        return _FileLock(layout.run / LOCK_FILE)

    def checkpoints(self, run_path: Path, lock: FolderLock) -> DiskCheckpoints:
        return DiskCheckpoints(run_path)

    @contextlib.contextmanager
    def offering_secret(self, file: Path, secret: bytes) -> Iterator[None]:
        """Also removes the folders that it made, since a script may insist on making its own."""
        with contextlib.ExitStack() as stack:
            for folder in reversed([parent for parent in file.parents if not parent.exists()]):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            stack.callback(file.unlink, missing_ok=True)
            private_files.create(file, secret)
            yield

    def read_secret(self, file: Path) -> bytes:
        with contextlib.suppress(OSError):
            if file.name in os.listdir(file.parent):  # NFS would remember a name that was missing.
                return file.read_bytes()
        return b""

    def assume_reachable(self) -> None:
        pass


class _FileLock:
    """The kernel frees a dead holder's lock, and workers write to the disk without a token."""

    token = None

    def __init__(self, file: Path) -> None:
        self._file = file

    def held(self) -> contextlib.AbstractContextManager[None]:
        return flock.hold(self._file)

    def is_held(self) -> bool:
        return flock.is_held(self._file)

    def shared(self, token: FencingToken | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def work_as(self, rank: int) -> None:
        pass

    def flush(self) -> None:
        pass


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
