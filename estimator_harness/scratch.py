"""This process's own folder in TMPDIR, which goes when the process does.

    with scratch.temporary_folder() as folder:
        ...

The process holds a lock on it. A killed one can't remove its folder, but the kernel frees the
lock, and so the next process knows that it may.
"""

import atexit
import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

_folder: Path | None = None
_descriptor: int | None = None
_creating = threading.Lock()


def folder() -> Path:
    global _folder, _descriptor
    with _creating:
        while _folder is None or not _folder.is_dir():  # A sweep may come before the lock does.
            _release()
            remove_abandoned()
            _folder = Path(tempfile.mkdtemp(prefix=_prefix()))
            with contextlib.suppress(OSError):  # Where there are no locks, no one sweeps either.
                _descriptor = os.open(_folder, os.O_RDONLY)
                fcntl.flock(_descriptor, fcntl.LOCK_EX)
        return _folder


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(dir=folder()))
    owner = os.getpid()
    try:
        yield path
    finally:
        if os.getpid() == owner:  # A forked child must leave it in place.
            shutil.rmtree(path, ignore_errors=True)


def remove() -> None:
    """Runs at exit. Call it before `os._exit` and `os.exec*`, which skip that."""
    if _folder is not None:
        shutil.rmtree(_folder, ignore_errors=True)


def remove_abandoned() -> None:
    """Removes the folders of processes that have died."""
    with contextlib.suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


def _prefix() -> str:
    # By host, since one that shares this TMPDIR may not see our locks.
    return f"estimator-harness-{os.getuid()}-{zlib.crc32(socket.gethostname().encode()):08x}-"


def _release() -> None:
    global _folder, _descriptor
    if _descriptor is not None:
        os.close(_descriptor)
    _folder = _descriptor = None


def _forget_in_child() -> None:
    global _creating
    _creating = threading.Lock()
    _release()


atexit.register(remove)
os.register_at_fork(after_in_child=_forget_in_child)
