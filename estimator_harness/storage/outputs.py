"""The files that a command writes where the user has asked for them."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from estimator_harness.errors import UsageError
from estimator_harness.storage import files, stores


def report_path(run_dir: str, output: Path | None) -> Path:
    store, run_path = stores.resolve(run_dir)
    target = output or run_path / "report.html"
    is_inside = target.resolve().is_relative_to(run_path.resolve())
    if is_inside and store.is_file(target) and target.suffix != ".html":
        shown = store.location(target)
        raise UsageError(f"The output {shown} is one of the run's own files. Choose another.")
    return target


@contextlib.contextmanager
def text_file(path: Path) -> Iterator[IO[str]]:
    with (
        binary_file(path) as file,
        io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text,
    ):
        yield text


@contextlib.contextmanager
def binary_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that appears under its name only once it is whole."""
    store = stores.store_of(path)
    if path.is_dir() or store.names_in(path):
        raise UsageError(f"The output {store.location(path)} is a folder. Name a file.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.explaining_full_disk(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            is_stream = path.exists() and not path.is_file()  # A pipe can't be replaced.
            opened = path.open("wb") if is_stream else files.replacing(path.resolve())
            file = stack.enter_context(opened)
        except OSError as error:
            raise UsageError(f"Can't write to {path}: {error.strerror}.") from None
        yield file
    store.upload(path)
