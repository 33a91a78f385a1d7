"""This process's working copy of the parts of one bucket that it uses, and what has changed in it.

TensorFlow, hooks and exporters all work on the copy.
"""

import concurrent.futures
import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from estimator_harness import scratch
from estimator_harness.compat.patches import file_events
from estimator_harness.storage.bucket.client import Client, Guard
from estimator_harness.storage.store import Selection, everything

_PARALLEL_REQUESTS = 8
# A smaller file is read at once, so that it may go on growing while it is sent.
_SNAPSHOT_BYTES = 2**26

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Changes:
    """The files that have changed in the copy since they were last sent or fetched."""

    written: list[Path]
    removed: list[Path]


def copies_root() -> Path:
    return scratch.folder().resolve() / "buckets"


def in_parallel(function: Callable[[_Item], Any], items: Iterable[_Item]) -> None:
    items = list(items)
    if len(items) < 2:
        list(map(function, items))
        return
    with concurrent.futures.ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(function, items))


class Mirror:
    """Syncs the working copy. Its accesses are unobserved, since they are not a script's own."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.client = Client(scheme, bucket)
        self.root = copies_root() / scheme / bucket
        # Files that only this process writes, whose copies here are never out of date.
        self.own: list[Selection] = []
        # Each file's local stamp and its version in the bucket, as of its last upload or download.
        self._synced: dict[Path, tuple[object, str | None]] = {}
        self._refreshing = threading.RLock()

    def key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.root).parts)

    def location(self, path: Path) -> str:
        return f"{self.client.url}/{self.key(path)}".rstrip("/")

    def listing(self, path: Path) -> dict[Path, str]:
        """The version of each object at or below a path."""
        entries = self.client.entries(self.key(path))
        return {self.root / key: entry.version for key, entry in entries.items()}

    def is_synced(self, file: Path) -> bool:
        return file in self._synced

    def is_removed(self, file: Path) -> bool:
        """Whether a file has been removed from the copy, but not yet from the bucket."""
        return self.is_synced(file) and not file.exists()

    @file_events.unobserved()
    def refresh(
        self, path: Path, selects: Selection = everything, *, keeps_changes: bool = True
    ) -> None:
        """Downloads what is out of date. `keeps_changes` spares local changes and removals."""

        def is_due(file: Path) -> bool:
            is_changed = _stamp(file) != self._synced.get(file, (None,))[0]
            return selects(file) and not self._is_own(file) and not (is_changed and keeps_changes)

        def is_stale(file: Path) -> bool:
            return self._synced.get(file) != (_stamp(file), listing[file])

        if self._is_own(path):
            return
        with self._refreshing:
            listing = self.listing(path)
            for file in filter(is_due, set(self._synced_below(path)) - listing.keys()):
                self.forget(file)
            stale = [file for file in listing if is_due(file) and is_stale(file)]
            in_parallel(lambda file: self._fetch(file, listing[file]), stale)

    def _is_own(self, path: Path) -> bool:
        return any(selects(path) for selects in self.own)

    @file_events.unobserved()
    def _fetch(self, file: Path, version: str) -> None:
        if self.download(file, file):
            if file.name == "checkpoint":
                file.write_bytes(self._with_relative_paths(file))
            self._synced[file] = _stamp(file), version

    @file_events.unobserved()
    def download(self, path: Path, target: Path) -> bool:
        """Returns whether there is such an object. The target appears only when whole."""
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{threading.get_ident()}.partial")
        try:
            if exists := self.client.download(self.key(path), partial):
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        return exists

    @file_events.unobserved()
    def changes(self, folder: Path, selects: Selection) -> Changes:
        present = {
            Path(parent, name): None for parent, _, names in os.walk(folder) for name in names
        }
        written = [
            file
            for file in filter(selects, present)
            if _stamp(file) != self._synced.get(file, (None,))[0]
        ]
        missing = (file for file in self._synced_below(folder) if file not in present)
        return Changes(written, list(filter(selects, missing)))

    @file_events.unobserved()
    def upload(self, file: Path, guard: Guard) -> None:
        with contextlib.suppress(FileNotFoundError):  # The file was temporary.
            stamp = _stamp(file)
            if file.name == "checkpoint":
                content: bytes | Path = self._with_relative_paths(file)
            else:
                content = file.read_bytes() if file.stat().st_size < _SNAPSHOT_BYTES else file
            self.client.write(self.key(file), content, guard)
            self._synced[file] = stamp, None

    def delete(self, file: Path, guard: Guard) -> None:
        self.client.delete(self.key(file), guard)
        self.forget(file)

    @file_events.unobserved()
    def forget(self, path: Path) -> None:
        """Removes a file or a folder from this copy alone."""
        for file in self._synced_below(path) if not path.is_file() else [path]:
            self._synced.pop(file, None)
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def _synced_below(self, path: Path) -> list[Path]:
        return [file for file in list(self._synced) if file.is_relative_to(path)]

    def _with_relative_paths(self, pointer: Path) -> bytes:
        """Returns a `checkpoint` file with relative paths, since absolute ones only work here."""
        content = pointer.read_bytes()
        for folder in (str(pointer.parent), self.location(pointer.parent)):
            content = content.replace(b'"' + os.fsencode(folder) + b"/", b'"')
        return content


def _stamp(file: Path) -> object:
    """Changes whenever the file does. None if there is none."""
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
