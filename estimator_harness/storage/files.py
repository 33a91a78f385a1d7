"""Writes that survive a crash at any moment."""

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness.compat.private.errors import no_room_errno
from estimator_harness.errors import DiskFull, UsageError
from estimator_harness.storage.bucket import mirror, writer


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
    """Gives a file that never changes a second name, in place of any file of that name."""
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


@contextlib.contextmanager
def _replacing_without_trace(path: Path) -> Iterator[IO[bytes]]:
    """Like `replacing`, but on Linux the file has no name while it is written.

    That is for the user's folders, where no resume comes to clear up after a kill.
    """
    with contextlib.ExitStack() as stack:
        try:
            own_files = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, own_files)
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
            stack.callback(os.close, descriptor)
        except (OSError, AttributeError):
            descriptor = None
        if descriptor is None:
            yield stack.enter_context(replacing(path))
            return
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        os.fsync(descriptor)
        partial = partial_path(path)
        partial.unlink(missing_ok=True)
        os.link(str(descriptor), partial, src_dir_fd=own_files)  # A link can't replace a file.
        partial.replace(path)
        sync(path.parent)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", durable=durable)


def report_path(run_path: Path, output: Path | None) -> Path:
    target = output or run_path / "report.html"
    is_inside = target.resolve().is_relative_to(run_path.resolve())
    if is_inside and (target.is_file() or mirror.is_object(target)) and target.suffix != ".html":
        shown = mirror.location(target)
        raise UsageError(f"The output {shown} is one of the run's own files. Choose another.")
    return target


@contextlib.contextmanager
def user_output(path: Path) -> Iterator[IO[str]]:
    with (
        binary_user_output(path) as file,
        io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text,
    ):
        yield text


@contextlib.contextmanager
def binary_user_output(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that the user has named. It appears only once it is whole."""
    if path.is_dir() or mirror.names_in(path):
        raise UsageError(f"The output {mirror.location(path)} is a folder. Name a file.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_full_disk(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            is_stream = path.exists() and not path.is_file()  # A pipe can't be replaced.
            opened = path.open("wb") if is_stream else _replacing_without_trace(path.resolve())
            file = stack.enter_context(opened)
        except OSError as error:
            raise UsageError(f"Can't write to {path}: {error.strerror}.") from None
        yield file
    writer.upload_output(path)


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
