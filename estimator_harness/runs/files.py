"""Writes that survive a crash at any moment."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness.errors import HarnessError, RunError

PARTIAL_SUFFIX = ".partial"

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


@contextlib.contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        # By its text, because TensorFlow's errors carry no errno.
        cause = next((text for text in _NO_ROOM if text in str(error)), None)
        if cause is None:
            raise
        raise RunError(
            f"The disk is full: writing to {folder} failed ({cause}). All that was saved before "
            "is whole. Free some space, then run the same command again."
        ) from error
