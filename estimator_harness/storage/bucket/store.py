"""One bucket as a store: a working copy, leases in place of locks, and writers that flush."""

import contextlib
import fnmatch
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from estimator_harness.storage import layout as layouts
from estimator_harness.storage.bucket import leases
from estimator_harness.storage.bucket.checkpoints import BucketCheckpoints
from estimator_harness.storage.bucket.client import AccessDenied, Guard, unguarded
from estimator_harness.storage.bucket.leases import Fence, Leases
from estimator_harness.storage.bucket.mirror import Mirror, in_parallel
from estimator_harness.storage.bucket.writer import Writer, send
from estimator_harness.storage.checkpoints import MANIFEST
from estimator_harness.storage.layout import LEASES, Layout
from estimator_harness.storage.store import FencingToken, FolderLock, Selection, everything

# The files by which a folder is known as a run's or a search's.
_RECORDS = ("run.json", "search.json")


class BucketStore:
    is_local = False

    def __init__(self, scheme: str, bucket: str) -> None:
        self.mirror = Mirror(scheme, bucket)
        self.client, self.root = self.mirror.client, self.mirror.root
        # One for each folder that this process may write to.
        self.writers: list[Writer] = []

    def location(self, path: Path) -> str:
        return self.mirror.location(path)

    def names_in(self, folder: Path) -> set[str]:
        return self.client.children(self.mirror.key(folder))

    def is_file(self, path: Path) -> bool:
        return path.is_file() or self.is_object(path)

    def is_object(self, path: Path) -> bool:
        return path != self.root and self.client.has(self.mirror.key(path))

    def glob(self, pattern: Path) -> list[Path]:
        def matches(path: Path) -> bool:
            is_as_deep = len(path.parts) == len(pattern.parts)
            return is_as_deep and all(map(fnmatch.fnmatchcase, path.parts, pattern.parts))

        folder = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
        return list(filter(matches, self.mirror.listing(folder)))

    def fetch(
        self, path: Path, selects: Selection = everything, *, keeps_changes: bool = True
    ) -> Path:
        self.mirror.refresh(path, selects, keeps_changes=keeps_changes)
        return path

    def evict(self, path: Path) -> None:
        self.mirror.forget(path)

    def upload(self, path: Path) -> None:
        folder = path if path.is_dir() else path.parent
        self._upload_unlocked(folder, lambda file: file.is_relative_to(path))

    def upload_everything(self) -> None:
        """Uploads all changes, since a script may write anywhere in the bucket."""
        self._upload_unlocked(self.root, lambda file: self.writer_of(file) is None)
        for writer in list(self.writers):
            writer.flush()

    def _upload_unlocked(self, folder: Path, selects: Selection) -> None:
        def is_finished(file: Path) -> bool:
            return selects(file) and not layouts.is_unfinished(file, folder)

        no_run = Layout(root=folder, run=Path(os.devnull))
        send(self.mirror, self.mirror.changes(folder, is_finished), no_run, unguarded, self.remove)

    def release_all(self) -> None:
        for writer in list(self.writers):
            writer.close(has_failed=True)
            self.writers.remove(writer)
            writer.fence.release()

    def lock(self, layout: Layout) -> FolderLock:
        return _Lease(self, layout)

    def checkpoints(self, run_path: Path, lock: FolderLock) -> BucketCheckpoints:
        return BucketCheckpoints(run_path, self, lock)

    @contextlib.contextmanager
    def writing(self, layout: Layout, fence: Fence) -> Iterator[None]:
        writer, error = Writer(self.mirror, layout, fence, self.remove), None
        self.writers.append(writer)
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if writer in self.writers:  # A forked process has no writers.
                try:
                    writer.close(has_failed=error is not None, error=error)
                finally:
                    self.writers.remove(writer)

    def writer_of(self, path: Path) -> Writer | None:
        """The writer of the innermost locked folder around a path."""
        covering = [writer for writer in self.writers if path.is_relative_to(writer.layout.root)]
        return max(covering, key=lambda writer: len(writer.layout.root.parts), default=None)

    def required_writer(self, path: Path) -> Writer:
        if (writer := self.writer_of(path)) is None:
            raise leases.not_held(self.location(path))
        return writer

    def guard_of(self, path: Path) -> Guard:
        """Raises unless this process writes under a lease that covers the path."""
        return self.required_writer(path).fence.check

    def leases_of(self, folder: Path) -> Leases:
        return Leases(self.client, self.mirror.key(folder))

    def remove(self, path: Path) -> None:
        """Removes a path, except for this process's leases. Leases any other run it touches."""
        with contextlib.ExitStack() as stack:
            if around := self.writer_of(path):
                fences = {around.layout.run: around.fence}
            else:
                inner = (own for own in self.writers if own.layout.root.is_relative_to(path))
                fences = {writer.layout.run: writer.fence for writer in inner}
                for run in self._other_runs_around(path):
                    fences[run] = stack.enter_context(self._leased_for_removal(run, path))
            self._remove_objects(path, fences)
        self.evict(path)

    def _remove_objects(self, path: Path, fences: dict[Path, Fence]) -> None:
        """Deletes the objects. `fences` has the fence of each run that this touches, by folder."""

        def guard() -> None:
            for fence in fences.values():
                fence.check()

        def delete(file: Path) -> None:
            self.mirror.delete(file, guard)

        held = {run / LEASES for run in (*fences, *(writer.layout.run for writer in self.writers))}
        files = [file for file in self.mirror.listing(path) if file.parent not in held]
        # The manifests go first, since what is left without one is no checkpoint.
        in_parallel(delete, [file for file in files if file.name == MANIFEST])
        in_parallel(delete, [file for file in files if file.name != MANIFEST])

    def _other_runs_around(self, path: Path) -> list[Path]:
        """The runs that a path lies in or holds, except those that this process writes."""
        files = self.mirror.listing(path)
        if not files:
            return []
        folders = {file.parent for file in files if file.name in _RECORDS}
        for folder in (parent for parent in path.parents if parent.is_relative_to(self.root)):
            with contextlib.suppress(AccessDenied):  # The account's rights may begin below it.
                if any(self.is_object(folder / name) for name in _RECORDS):
                    folders.add(folder)
        return [
            folder
            for folder in sorted(folders)
            if self.writer_of(folder) is None and self.leases_of(folder).exist()
        ]

    @contextlib.contextmanager
    def _leased_for_removal(self, run: Path, removed: Path) -> Iterator[Fence]:
        with self.leases_of(run).holding() as fence:
            yield fence
        lease = run / LEASES / str(fence.token.number)
        if lease.is_relative_to(removed):
            self.mirror.delete(lease, unguarded)

    @contextlib.contextmanager
    def offering_secret(self, file: Path, secret: bytes) -> Iterator[None]:
        self.client.write(self.mirror.key(file), secret, unguarded)
        try:
            yield
        finally:
            self.client.delete(self.mirror.key(file), unguarded)

    def read_secret(self, file: Path) -> bytes:
        return self.client.read(self.mirror.key(file)) or b""

    def assume_reachable(self) -> None:
        self.client.is_known_to_work = True


class _Lease:
    """A folder's lock, for a store that has none of its own."""

    def __init__(self, store: BucketStore, layout: Layout) -> None:
        self._store, self._layout = store, layout
        self._leases = store.leases_of(layout.run)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._leases.holding() as fence, self._store.writing(self._layout, fence):
            yield

    def is_held(self) -> bool:
        return self._leases.is_held()

    @property
    def token(self) -> FencingToken | None:
        writer = self._store.writer_of(self._layout.run)
        return writer.fence.token if writer else None

    def shared(self, token: FencingToken | None) -> contextlib.AbstractContextManager[None]:
        if token is None or token == self.token:
            return contextlib.nullcontext()
        return self._store.writing(self._layout, Fence(self._leases, token))

    def work_as(self, rank: int) -> None:
        if writer := self._store.writer_of(self._layout.run):
            writer.work_as(rank)

    def flush(self) -> None:
        self._store.required_writer(self._layout.run).flush()
