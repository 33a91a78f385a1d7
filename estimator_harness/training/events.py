"""TensorBoard events that show each step once, however often the run was resumed."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.runs import files

_SUFFIX = ".harness"
_MAX_CONSTANT_BYTES = 1024


class EventWriter:
    def __init__(self, folder: Path, is_kept: Callable[[int], bool]) -> None:
        """Drops the events of steps that will run again, and starts a new file."""
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
        have_graphs = [_rewind(path, is_kept) for path in earlier]
        self._has_graph = any(have_graphs)
        names = (
            f"events.out.tfevents.{int(time.time())}.{number:06d}{_SUFFIX}"
            for number in itertools.count(len(earlier))
        )
        self._path = next(folder / name for name in names if not (folder / name).exists())
        self._writer = tf.io.TFRecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")

    def add_graph_once(self, graph: tf.Graph) -> None:
        """Without the data in its constants, which TensorBoard doesn't show."""
        if not self._has_graph:
            definition = graph.as_graph_def(add_shapes=True)
            for node in definition.node:
                if node.op == "Const" and node.attr["value"].ByteSize() > _MAX_CONSTANT_BYTES:
                    tensor = node.attr["value"].tensor
                    tensor.CopyFrom(
                        type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)
                    )
            self._write(graph_def=definition.SerializeToString())

    def add_summary(self, step: int, summary: bytes) -> None:
        self._write(step=step, summary=tf.compat.v1.Summary.FromString(summary))

    def add_values(self, step: int, values: dict[str, Any]) -> None:
        """Writes metrics under the tags that `Estimator.evaluate` gives them."""
        summary = tf.compat.v1.Summary()
        for name, value in values.items():
            if isinstance(value, bytes):
                with contextlib.suppress(Exception):  # Text that is no serialized Summary.
                    for index, each in enumerate(tf.compat.v1.Summary.FromString(value).value):
                        each.tag = f"{name}/{index}"
                        summary.value.append(each)
            elif tf.nest.is_nested(value):
                continue
            elif np.ndim(value):
                summary.value.add(tag=name, tensor=tf.make_tensor_proto(value))
            elif name != "global_step":
                summary.value.add(tag=name, simple_value=float(value))
        self._write(step=step, summary=summary)

    def sync(self) -> None:
        files.sync(self._path)

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # All was flushed, or has been reported.
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()  # The stock early-stopping hooks read the file.


def _rewind(path: Path, is_kept: Callable[[int], bool]) -> bool:
    """Cuts a file off at its first event that is torn or not kept. Returns if it has a graph."""
    length, has_graph = 0, False
    with contextlib.suppress(tf.errors.DataLossError):
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            event = tf.compat.v1.Event.FromString(record)
            if event.HasField("summary") and not is_kept(event.step):
                break
            has_graph |= event.HasField("graph_def")
            length += len(record) + 16  # A record is framed by its length and two checksums.
    with path.open("r+b") as file:
        file.truncate(length)
    return has_graph
