"""Keeps a follower from changing files, so that a script's side effects happen once.

Rank 0 has run the same lines before it, so what the follower would write is already there. It may
still make, change and remove files of its own, such as a download that it then unpacks.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness import scratch
from estimator_harness.storage import stores


class WriteGuard:
    def __init__(self, rank: int, *, is_cluster_task: bool = False) -> None:
        self.is_cluster_task = is_cluster_task
        self._discarded = scratch.folder().resolve() / "discarded"
        self._discarded.mkdir()
        self._own = {scratch.folder().resolve()}
        self._temporary = Path(tempfile.gettempdir()).resolve()
        # The names of this worker's file caches contain this.
        self._mark = f".worker-{rank}-of-"
        self._numbers = itertools.count()
        self._creates = True
        # Files in a bucket's working copy are never this worker's own, since rank 0 writes them.
        self._bucket_copies = stores.working_copies()
        self._is_suspended = False
        # What this worker has written in place of a file, for as long as it is behind rank 0.
        self._versions: dict[Path, str] = {}

    def catch_up(self) -> None:
        """Drops the stand-ins, since the real files are now as this worker would have left them."""
        self._versions.clear()

    def to_read(self, path: Any) -> Any:
        """Returns this worker's stand-in, if any, since rank 0 may have rewritten the real file."""
        return self._versions.get(_real(path), path) if self._versions else path

    def allow(self, path: Path) -> None:
        self._own.add(path.resolve())

    @contextlib.contextmanager
    def creating_nothing(self) -> Iterator[None]:
        """Forbids new files while rank 0 runs too, since it may be about to make the same ones."""
        self._creates = False
        try:
            yield
        finally:
            self._creates = True

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        former, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = former

    def to_write(self, path: Any, *, is_exclusive: bool = False, appends: bool = False) -> Any:
        real = _real(path)
        is_stream = real.exists() and not real.is_file()
        if is_stream or self._claims(real, is_temporary=is_exclusive):
            return path
        if appends and real in self._versions:
            return self._versions[real]
        stand_in = self._stand_in(path, real.name)
        if not appends:
            self._versions[real] = stand_in
        return stand_in

    def to_write_beside(self, prefix: Any) -> Any:
        real = _real(prefix)
        return prefix if self._is_own(real) else self._stand_in(prefix, real.name)

    def may_create(self, path: Any) -> bool:
        real = _real(path)
        return self._claims(real, is_temporary=real.parent == self._temporary)

    def may_make_folder(self, path: Any) -> bool:
        """A script for a cluster may tell its tasks apart by who gets the FileExistsError."""
        return self.may_create(path) or (self.is_cluster_task and os.path.lexists(path))

    def may_remove(self, path: Any) -> bool:
        return self._is_own(_real(path))

    def _claims(self, path: Path, *, is_temporary: bool) -> bool:
        if not self._is_suspended and not os.path.lexists(path) and (self._creates or is_temporary):
            self._own.add(path)
        return self._is_own(path)

    def _is_own(self, path: Path) -> bool:
        places = itertools.takewhile(self._bucket_copies.__ne__, [path, *path.parents])
        return self._is_suspended or self._mark in path.name or not self._own.isdisjoint(places)

    def _stand_in(self, given: Any, name: str) -> Any:
        path = str(self._discarded / f"{next(self._numbers)}-{name}"[:200])
        return os.fsencode(path) if isinstance(given, bytes) else path


def _real(path: Any) -> Path:
    """Resolves the folder but not the last name, since a link itself is what is made or removed."""
    absolute = Path(os.path.abspath(os.fsdecode(path)))
    return absolute.parent.resolve() / absolute.name
