"""One process at a time on a run directory. The kernel frees a dead process's lock.

This is not the filelock package, whose `flock` is always exclusive and creates its file: `status`
must look at a lock without writing to the run, and without turning another `status` away.
"""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from estimator_harness.storage.store import in_use

# `is_held` takes the lock for an instant, which must not turn a starting run away.
_ATTEMPTS, _PAUSE_SECS = 20, 0.025

_held_descriptors: set[int] = set()


@contextlib.contextmanager
def hold(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held_descriptors.add(descriptor)
    try:
        for _ in range(_ATTEMPTS):
            if _try_lock(descriptor, fcntl.LOCK_EX):
                break
            time.sleep(_PAUSE_SECS)
        else:
            raise in_use(str(path.parent), path.read_text().strip())
        with contextlib.suppress(OSError):  # Only for the message above.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield
    finally:
        if descriptor in _held_descriptors:
            _held_descriptors.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def share(folder: Path, if_alone: Callable[[], None]) -> Iterator[None]:
    """Holds a shared lock on a folder. First calls `if_alone` if no other process holds one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            if _try_lock(descriptor, fcntl.LOCK_EX):
                if_alone()
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _drop_in_child() -> None:
    """A forked data loader that outlives a killed run must not keep it locked."""
    while _held_descriptors:
        os.close(_held_descriptors.pop())


os.register_at_fork(after_in_child=_drop_in_child)
