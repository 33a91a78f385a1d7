"""The files that this process has open for writing, through Python or TensorFlow."""

import contextlib
import gc
import io
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import psutil


class OpenFiles:
    def __init__(self) -> None:
        self._known: set[tuple[str, int]] = set()
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def flush(self, is_wanted: Callable[[str], bool]) -> set[str]:
        """Empties the buffers of the wanted files, and returns the paths of all open ones."""
        descriptors = _descriptors()
        wanted = {(path, number) for path, number in descriptors if is_wanted(path)}
        if wanted - self._known:  # Searching all objects takes a moment.
            self._writers = weakref.WeakSet(_writers_of({path for path, _ in wanted}))
        self._known = wanted
        for writer in list(self._writers):
            with contextlib.suppress(Exception):  # It has been closed.
                writer.flush()
        return {path for path, _ in descriptors}

    def seek_to_end(self, path: str) -> None:
        for open_path, descriptor in _descriptors():
            if open_path == path:
                os.lseek(descriptor, 0, os.SEEK_END)


def _descriptors() -> set[tuple[str, int]]:
    found = psutil.Process().open_files()
    return {(file.path, file.fd) for file in found if getattr(file, "mode", "w") != "r"}


def _writers_of(paths: set[str]) -> list[Any]:
    tensorflow_writers: tuple[type, ...] = ()
    if "tensorflow" in sys.modules:
        from tensorflow.python.lib.io import file_io, tf_record

        tensorflow_writers = file_io.FileIO, tf_record.TFRecordWriter
    numbers = {descriptor for path, descriptor in _descriptors() if path in paths}
    writers = []
    for value in gc.get_objects():
        if issubclass(type(value), tensorflow_writers):
            writers.append(value)
        elif issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                if value.fileno() in numbers:
                    writers.append(value)
    return writers
