"""Writes a model_dir's graph.pbtxt. Each call of `train` does, with mostly the same nodes."""

import functools
import os
import uuid

import tensorflow as tf
from google.protobuf import text_format

# Larger nodes hold data, and are not worth the memory.
_MAX_REMEMBERED_BYTES = 4096


def write(graph: tf.Graph, path: str) -> None:
    definition = graph.as_graph_def(add_shapes=True)
    nodes = [node.SerializeToString(deterministic=True) for node in definition.node]
    definition.ClearField("node")
    texts = [(_remembered if len(n) < _MAX_REMEMBERED_BYTES else _as_text)(n) for n in nodes]
    temporary = f"{path}.tmp{uuid.uuid4().hex}"  # As TensorFlow names it.
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.gfile.GFile(temporary, "w") as file:
        file.write("".join([*texts, text_format.MessageToString(definition)]))
    tf.io.gfile.rename(temporary, path, overwrite=True)


def _as_text(node: bytes) -> str:
    fields = text_format.MessageToString(tf.compat.v1.NodeDef.FromString(node), indent=2)
    return f"node {{\n{fields}}}\n"


_remembered = functools.lru_cache(maxsize=2**15)(_as_text)
