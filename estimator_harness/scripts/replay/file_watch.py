"""Receives each file access of a managed script on rank 0, and forwards it.

Until the journal is open, it remembers the accesses that the history will need. After that, each
access goes to the `Rewind` during a replay, and to the `FileHistory` once the replay has ended.
"""

import collections
import contextlib
import hashlib
import inspect
import linecache
import os
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from estimator_harness import scratch
from estimator_harness.compat.libraries import library_folders
from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.child_commands import ChildCommand
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.storage import stores
from estimator_harness.storage.scripts import places
from estimator_harness.storage.scripts.file_history import FileHistory, files_read
from estimator_harness.storage.scripts.file_rewind import ContentIsLost, Rewind
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER

_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Scripts keep ordinary files there.
_IN_MEMORY = "/dev/shm/"
_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_MAX_REMEMBERED = 100_000
_MAX_OPENED = 2000
_MAX_FOLDERS_OF_A_SITE = 64
_ON_THE_LINK_ITSELF = (Access.REMOVE, Access.MOVE, Access.COPY, Access.TEMPORARY)


class Listener(Protocol):
    def before_first_call(self, path: str, access: Access, site: str) -> None:
        """Called for each access before the script's first call of `train`."""

    def on_lost_content(self, path: str) -> None: ...

    def on_removal_of_home(self) -> None: ...


class FileWatch:
    def __init__(self, listener: Listener) -> None:
        self.temporary = places.TemporaryPaths()
        self.model_dirs: set[str] = set()
        self.logs: set[str] = set()
        self.history: FileHistory | None = None
        # `rewind` is set during a replay, and `leftovers` from then until the next call ends.
        self.rewind: Rewind | None = None
        self.leftovers: Rewind | None = None
        self.is_before_first_call = True
        # The paths that the script has changed, read and looked at while there was no history.
        self.changed: dict[str, Access] = {}
        self.read: set[str] = set()
        self.looks: set[tuple[str, Access]] = set()
        # The paths that other threads, such as the input's, have read and listed during a call.
        self.opened: dict[str, Access] = {}
        self._lock = threading.RLock()
        self._listener, self._thread = listener, threading.current_thread()
        self._is_in_call = False
        self._written: set[str] = set()
        self._ignored: set[str] = set()
        self._folders_by_site: dict[str, set[str]] = collections.defaultdict(set)
        self._skipped = (*_SYSTEM_FOLDERS, *library_folders(), _OWN_FOLDER)
        self._run_folders: tuple[str, ...] = ()
        self._scratch = f"{scratch.folder().resolve()}/"

    @property
    def home(self) -> str | None:
        return self.history.places.home if self.history else None

    @contextlib.contextmanager
    def acting_as(self, *, call: bool) -> Iterator[None]:
        former = self._is_in_call
        self._set_in_call(call)
        try:
            yield
        finally:
            self._set_in_call(former)

    @contextlib.contextmanager
    def as_input_fn(self) -> Iterator[None]:
        """Treats accesses as the script's own, since a replay calls the input_fn again."""
        reads = self.history.stop_deferring_reads() if self.history else None
        try:
            with self.acting_as(call=False):
                yield
        finally:
            if self.history and reads is not None:
                self.history.defer_reads(reads)

    def _set_in_call(self, value: bool) -> None:
        self._is_in_call = value
        if self.history:
            self.history.is_in_call = value

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Locks the history, and leaves this thread's accesses unobserved.

        The block must make no request to a bucket, since the request's thread would wait for the
        lock.
        """
        with self._lock, file_events.unobserved():
            yield

    def attach(self, history: FileHistory | None) -> None:
        self.history, self.rewind, self.leftovers = history, None, None
        self._set_in_call(self._is_in_call)

    def has_written(self, path: str) -> bool:
        return os.path.realpath(path) in self._written

    def note_site(self, path: str, site: str) -> None:
        folders = self._folders_by_site[site]
        folders.add(path if len(folders) < _MAX_FOLDERS_OF_A_SITE else os.sep)

    def sites_in(self, home: str) -> list[str]:
        """Returns each `current_site` that has touched `home` or made a call on it so far."""
        return sorted(
            site
            for site, paths in self._folders_by_site.items()
            if any(places.is_within(path, home) or path == os.sep for path in paths)
        )

    def on_access(self, path: str, access: Access, source: str | None) -> None:
        is_skipped = path.startswith(self._skipped) and not path.startswith(_IN_MEMORY)
        if is_skipped or "/__pycache__" in path or "/__autograph_" in path:
            return
        if path.startswith(self._run_folders):  # Most accesses in a call are the harness's own.
            return
        path = places.real_path(path) if access in _ON_THE_LINK_ITSELF else os.path.realpath(path)
        source = source and places.real_path(source)
        if access is Access.MODEL_DIR:
            self.model_dirs.add(path)
            self._run_folders = tuple(f"{model_dir}/{RUN_FOLDER}/" for model_dir in self.model_dirs)
        elif access is Access.LOG:
            self.logs.add(path)
        elif self._is_ignored(path, access):
            return
        elif access is Access.TEMPORARY and self._is_in_call:
            self._ignored.add(path)
        elif access is Access.TEMPORARY:
            self.temporary.add(path, current_site())
        else:
            self._tell_listener(path, access, source)
            try:
                self._pass_on(path, access, source)
            except ContentIsLost:
                self._listener.on_lost_content(path)
                self._pass_on(path, access, source)

    def _is_ignored(self, path: str, access: Access) -> bool:
        if path.startswith(self._scratch) and not path.startswith(f"{stores.working_copies()}/"):
            return True
        # The file is an unnamed one in this folder.
        if access in (Access.WRITE, Access.UPDATE) and os.path.isdir(path):
            return True
        if any(
            places.is_within(path, f"{model_dir}/{RUN_FOLDER}") for model_dir in [*self.model_dirs]
        ):
            return access is not Access.REMOVE or os.path.basename(path) != RUN_FOLDER
        return bool(self._ignored) and not self._ignored.isdisjoint([path, *places.parents(path)])

    def _tell_listener(self, path: str, access: Access, source: str | None) -> None:
        removed = _removed(path, access, source)
        is_scripts = not self._is_in_call and threading.current_thread() is self._thread
        if removed and self.home and places.is_within(f"{self.home}/{RUN_FOLDER}", removed):
            self._listener.on_removal_of_home()
        elif self.is_before_first_call and is_scripts:
            site = current_site()
            self.note_site(path, site)
            self._listener.before_first_call(path, access, site)

    def _pass_on(self, path: str, access: Access, source: str | None) -> None:
        with self._lock:
            self._remember(path, access, _removed(path, access, source))
            if self.rewind:
                self.rewind.note(path, access, source)
                return
            if self.leftovers:
                self.leftovers.note_live(path, access, source)
            if self.history:
                self.history.note(path, access, source)

    def _remember(self, path: str, access: Access, removed: str | None) -> None:
        is_inputs = self._is_in_call and threading.current_thread() is not self._thread
        if is_inputs and access in (Access.READ, Access.LIST) and len(self.opened) < _MAX_OPENED:
            self.opened[path] = access
        if not access.is_look and len(self._written) < _MAX_REMEMBERED:
            self._written.add(path)
        if self.history or len(self.looks) + len(self.changed) > _MAX_REMEMBERED:
            return
        if access.is_look:
            self.read.update(files_read(path, access))
            if not self._is_in_call and self.changed.keys().isdisjoint(
                [path, *places.parents(path)]
            ):
                self.looks.add((path, access))
        elif access is Access.MAKE_FOLDER and os.path.lexists(path):
            return
        elif access is not Access.APPEND or path not in self.changed:
            self.changed[path] = access
            self.changed.update({removed: Access.REMOVE} if removed else {})

    def on_child_process(self, command: ChildCommand) -> None:
        if self._is_in_call or command.is_harmless:
            return
        with self._lock:
            if self.rewind:
                self.rewind.note_child_process(command)
            elif self.history:
                self.history.note_child_process(command)


def _removed(path: str, access: Access, source: str | None) -> str | None:
    return {Access.REMOVE: path, Access.MOVE: source}.get(access)


def current_site() -> str:
    """Hashes the user's lines on the call stack by their text, so that the lines may move."""
    lines: list[tuple[str, str]] = []
    frame: types.FrameType | None = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "runpy":
        file = frame.f_code.co_filename
        is_library = file.startswith((*library_folders(), _OWN_FOLDER, "<"))
        if frame.f_globals.get("__name__") == "__main__" or not is_library:
            lines.append((frame.f_code.co_name, linecache.getline(file, frame.f_lineno).strip()))
        frame = frame.f_back
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:12]
