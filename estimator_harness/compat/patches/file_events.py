"""Tells an observer of each access to a file, and of each child process, before it happens.

    with file_events.observed_by(observer):
        run_the_script()

Python's own accesses come from its audit events, and TensorFlow's from `path_arguments`. Those of
a C library, and those of TensorFlow's ops, are not seen.
"""

import contextlib
import enum
import functools
import os
import shutil
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from typing import Any, Protocol

from estimator_harness.compat.patches import child_commands, patching, table


class Access(enum.Enum):
    # A look at whether the path exists, and at its size.
    STAT = enum.auto()
    LIST = enum.auto()
    LIST_TREE = enum.auto()
    READ = enum.auto()
    # The files of the checkpoint with this prefix.
    READ_PREFIX = enum.auto()
    # A write from the file's start, whatever it held.
    WRITE = enum.auto()
    APPEND = enum.auto()
    # A write that may depend on the content, and may go anywhere in it.
    UPDATE = enum.auto()
    MAKE_FOLDER = enum.auto()
    REMOVE = enum.auto()
    # These two have a source.
    COPY = enum.auto()
    MOVE = enum.auto()
    # It is reported afterwards, since its name was not known before.
    CREATED = enum.auto()
    # The rest say what a path is.
    TEMPORARY = enum.auto()
    LOG = enum.auto()
    MODEL_DIR = enum.auto()

    @property
    def is_look(self) -> bool:
        return self.value <= Access.READ_PREFIX.value


class Observer(Protocol):
    def on_access(self, path: str, access: Access, source: str | None) -> None:
        """Gets absolute paths. The observer's own accesses are not reported."""

    def on_child_process(self, command: child_commands.ChildCommand) -> None: ...


_CHILD_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty"}
# Each event's access, and the positions of its path and of the folder that this is relative to.
_PATH_EVENTS = {
    "os.listdir": (Access.LIST, 0, None),
    "os.scandir": (Access.LIST, 0, None),
    "os.mkdir": (Access.MAKE_FOLDER, 0, 2),
    "os.remove": (Access.REMOVE, 0, 1),
    "os.rmdir": (Access.REMOVE, 0, 1),
    "shutil.rmtree": (Access.REMOVE, 0, 1),
    "os.symlink": (Access.COPY, 1, 2),
    "os.truncate": (Access.UPDATE, 0, None),
    "tempfile.mkdtemp": (Access.TEMPORARY, 0, None),
    "tempfile.mkstemp": (Access.TEMPORARY, 0, None),
}
_TRANSFER_EVENTS = {
    "os.rename": Access.MOVE,
    "os.link": Access.COPY,
    "shutil.copyfile": Access.COPY,
}
_EVENTS = frozenset({"open", *_CHILD_EVENTS, *_PATH_EVENTS, *_TRANSFER_EVENTS})

_observer: Observer | None = None
_own = threading.local()
_ignored: list[str] = []


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    global _observer
    _install_hooks()
    # `os.stat` and its like raise no audit event.
    wrapper = patching.around(_look, _is_observing)
    _observer = observer
    try:
        with patching.wrapping(table.SCRIPT_FILE_STATUS, wrapper):
            yield
    finally:
        _observer = None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides this thread's accesses from the observer."""
    former, _own.is_on = _is_unobserved(), True
    try:
        yield
    finally:
        _own.is_on = former


@contextlib.contextmanager
def ignoring(path: str) -> Iterator[None]:
    """Hides a file of the harness's own, which a library's thread reads or writes."""
    _ignored.append(path)
    try:
        yield
    finally:
        _ignored.remove(path)


def report(path: Any, access: Access, source: Any = None) -> None:
    """Tells the observer of an access. Anything but a local path is ignored."""
    if (observer := _observer) is None or _is_unobserved():
        return
    # Tracebacks read source files, and AutoGraph also writes temporary ones.
    is_source = str(path).endswith(".py") or path == tempfile.tempdir
    if access is not Access.STAT and not is_source:
        _own.count = access_count() + 1
    with unobserved():
        if (absolute := _absolute(path)) and absolute not in _ignored:
            observer.on_access(absolute, access, _absolute(source))


def access_count() -> int:
    """How often this thread has been seen to read or change a file that is not Python source."""
    return getattr(_own, "count", 0)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leaves the block's accesses out of `access_count`."""
    count = access_count()
    try:
        yield
    finally:
        _own.count = count


def report_new_folders(path: Any) -> None:
    """Reports the making of a folder, and of those above it that are missing."""
    folders = [absolute] if (absolute := _absolute(path)) else []
    while folders and not os.path.lexists(parent := os.path.dirname(folders[-1])):
        folders.append(parent)
    for folder in reversed(folders):
        report(folder, Access.MAKE_FOLDER)


@contextlib.contextmanager
def reporting_new_files(prefix: Any) -> Iterator[None]:
    """Reports, after the block, the files with this prefix that it has created."""

    def find() -> set[str]:
        folder, start = os.path.split(_absolute(prefix) or "")
        with unobserved(), contextlib.suppress(OSError):
            return {os.path.join(folder, n) for n in os.listdir(folder) if n.startswith(start)}
        return set()

    before = find()
    try:
        yield
    finally:
        for path in sorted(find() - before):
            report(path, Access.CREATED)


def _is_unobserved() -> bool:
    return getattr(_own, "is_on", False)


def _absolute(path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(path).removeprefix("file://")
    with contextlib.suppress(OSError):  # The working directory is gone.
        return None if not text or "://" in text or "\0" in text else os.path.abspath(text)
    return None


@functools.cache
def _install_hooks() -> None:
    """Python can't remove these hooks, so they stay, and do nothing without an observer."""
    sys.addaudithook(_on_event)
    os.register_at_fork(after_in_child=_forget_in_child)


def _is_observing() -> bool:
    return _observer is not None


def _forget_in_child() -> None:
    global _observer
    _observer = None


def _look(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if args and kwargs.get("dir_fd") is None and not _is_unobserved():
        report(args[0], Access.STAT)
    return stock(*args, **kwargs)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (observer := _observer) is None or _is_unobserved():
        return
    caller = sys._getframe().f_back
    if caller is None or caller.f_code.co_filename.startswith("<frozen importlib"):
        return
    if event == "open":
        _on_open(args[0], args[2], caller)
    elif event in _CHILD_EVENTS:
        with unobserved():
            observer.on_child_process(_command_of(event, args))
    elif event in _TRANSFER_EVENTS:
        if all(map(_is_no_descriptor, args[2:])):
            report(args[1], _TRANSFER_EVENTS[event], source=args[0])
    else:
        access, path, folder = _PATH_EVENTS[event]
        if folder is None or all(map(_is_no_descriptor, args[folder : folder + 1])):
            report(os.curdir if args[path] is None else args[path], access)


def _command_of(event: str, args: tuple[Any, ...]) -> child_commands.ChildCommand:
    if event == "subprocess.Popen":
        return child_commands.parse(args[1], args[2])
    if event in ("os.system", "os.posix_spawn"):
        return child_commands.parse(args[0] if event == "os.system" else args[1])
    return child_commands.ChildCommand()


def _is_no_descriptor(folder: int | None) -> bool:
    return folder is None or folder < 0


def _on_open(path: Any, flags: int, caller: types.FrameType) -> None:
    module = caller.f_globals.get("__name__", "")
    if module == shutil.__name__:  # It has reported the whole copy or removal.
        return
    if module.partition(".")[0] == "logging" or module == "absl.logging":
        access = Access.LOG
    elif not flags & (os.O_WRONLY | os.O_RDWR):
        access = Access.READ
    elif flags & (os.O_TRUNC | os.O_EXCL):
        access = Access.WRITE
    else:
        access = Access.APPEND if flags & os.O_APPEND else Access.UPDATE
    report(path, access)
