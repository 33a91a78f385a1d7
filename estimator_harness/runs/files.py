"""Writes that survive a crash at any moment."""

import contextlib
import errno
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness.errors import DiskFull, HarnessError, UsageError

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
def user_output(path: Path) -> Iterator[IO[str]]:
    """Opens a file that the user has named. It appears only once it is whole."""
    if path.is_dir():
        raise UsageError(f"The output {path} is a folder. Name a file.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_full_disk(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            is_stream = path.exists() and not path.is_file()  # A pipe can't be replaced.
            file = stack.enter_context(path.open("wb") if is_stream else replacing(path.resolve()))
        except OSError as error:
            raise UsageError(f"Can't write to {path}: {error.strerror}.") from None
        yield stack.enter_context(io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""))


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
        raise DiskFull(
            f"The disk is full: writing to {folder} failed ({cause}). All that was saved before "
            "is whole. Free some space, then run the same command again."
        ) from error
