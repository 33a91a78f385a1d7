"""Writes a model_dir's graph.pbtxt. Each call of `train` does, with mostly the same nodes."""

import functools
import os
import uuid
import weakref

import tensorflow as tf
from google.protobuf import text_format

# Larger nodes hold data, and are not worth the memory.
_MAX_REMEMBERED_BYTES = 4096
_MAX_REMEMBERED_CHARACTERS = 2**24
_written: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()


def write(graph: tf.Graph, path: str) -> None:
    """The graph must be finalized."""
    text = _written.get(graph) or _of_graph(graph)
    if len(text) < _MAX_REMEMBERED_CHARACTERS:
        _written[graph] = text
    temporary = f"{path}.tmp{uuid.uuid4().hex}"  # As TensorFlow names it.
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(temporary, "w") as file:
        file.write(text)
    tf.io.gfile.rename(temporary, path, overwrite=True)


def _of_graph(graph: tf.Graph) -> str:
    definition = graph.as_graph_def(add_shapes=True)
    nodes = [node.SerializeToString(deterministic=True) for node in definition.node]
    definition.ClearField("node")
    texts = [(_remembered if len(n) < _MAX_REMEMBERED_BYTES else _as_text)(n) for n in nodes]
    return "".join([*texts, text_format.MessageToString(definition)])


def _as_text(node: bytes) -> str:
    fields = text_format.MessageToString(tf.compat.v1.NodeDef.FromString(node), indent=2)
    return f"node {{\n{fields}}}\n"


_remembered = functools.lru_cache(maxsize=2**15)(_as_text)
