"""TensorBoard's event files, which show each step once however often the run was resumed."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.storage import files

_SUFFIX = ".harness"


class EventFile:
    def __init__(self, folder: Path, is_kept: Callable[[int], bool] | None) -> None:
        """Starts a new file. With `is_kept`, it first drops the events of steps that run again."""
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
        have_graphs = [is_kept is None or _rewind(path, is_kept) for path in earlier]
        self.has_graph = any(have_graphs)
        names = (
            f"events.out.tfevents.{int(time.time())}.{number:06d}{_SUFFIX}"
            for number in itertools.count(len(earlier))
        )
        self._path = next(folder / name for name in names if not (folder / name).exists())
        self._writer = tf.io.TFRecordWriter(str(self._path))
        self.write(file_version="brain.Event:2")

    def write(self, **fields: Any) -> None:
        """Takes the fields of an Event."""
        self._writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()  # The stock early-stopping hooks read the file.

    def sync(self) -> None:
        files.sync(self._path)

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # All was flushed, or has been reported.
            self._writer.close()


def _rewind(path: Path, is_kept: Callable[[int], bool]) -> bool:
    """Truncates a file at its first torn or unwanted event. Returns whether it has a graph."""
    length, has_graph = 0, False
    with contextlib.suppress(tf.errors.DataLossError):
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            event = tf.compat.v1.Event.FromString(record)
            if event.HasField("summary") and not is_kept(event.step):
                break
            has_graph |= event.HasField("graph_def")
            length += len(record) + 16  # A record is framed by its length and two checksums.
    if length < path.stat().st_size:
        os.truncate(path, length)
    return has_graph
