"""Writes the `.meta` file that stock Estimator puts beside each checkpoint."""

import tensorflow as tf

from estimator_harness.compat.tf_types import Saver

# A larger one holds data, and is not worth the memory.
_MAX_REMEMBERED_BYTES = 2**24


class MetaGraph:
    """That of a finalized graph, which is the same for each checkpoint."""

    def __init__(self, graph: tf.Graph, saver: Saver) -> None:
        self._graph, self._saver = graph, saver
        self._content = b""

    def write(self, prefix: str) -> None:
        if self._content:
            with tf.io.gfile.GFile(f"{prefix}.meta", "wb") as file:
                file.write(self._content)
            return
        with self._graph.as_default():
            written = self._saver.export_meta_graph(f"{prefix}.meta")
        if written is not None and written.ByteSize() < _MAX_REMEMBERED_BYTES:
            self._content = written.SerializeToString()
