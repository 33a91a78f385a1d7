"""Writes that survive a crash at any moment."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness.compat.private.errors import no_room_errno
from estimator_harness.errors import DiskFull


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Removes a file or a folder, if it can."""
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-links an immutable file to `target`, or else copies it. Replaces any file there."""
    if target.exists() and target.samefile(source):
        return
    partial = partial_path(target)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:  # A file system without hard links.
        with source.open("rb") as content, replacing(target) as copy:
            shutil.copyfileobj(content, copy)
    else:
        partial.replace(target)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` once it is whole."""
    partial = partial_path(path)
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
    except Exception as error:
        if (code := no_room_errno(error)) is None:
            raise
        cause = os.strerror(code)
        raise DiskFull(
            f"The disk is full: writing to {folder} failed ({cause}). All that was saved before "
            "is whole. Free some space, then run the same command again."
        ) from error
