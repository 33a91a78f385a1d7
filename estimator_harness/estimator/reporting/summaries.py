"""What TensorBoard gets: metrics as summaries, and the graph."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

_MAX_CONSTANT_BYTES = 1024


def of_values(values: dict[str, Any]) -> Any:
    """A Summary with the tags that `Estimator.evaluate` gives these metrics."""
    summary = tf.compat.v1.Summary()
    for name, value in values.items():
        if isinstance(value, bytes):
            with contextlib.suppress(Exception):  # Text that is no serialized Summary.
                for index, entry in enumerate(tf.compat.v1.Summary.FromString(value).value):
                    entry.tag = f"{name}/{index}"
                    summary.value.append(entry)
        elif tf.nest.is_nested(value):
            continue
        elif np.ndim(value):
            summary.value.add(tag=name, tensor=tf.make_tensor_proto(value))
        elif name != "global_step":
            summary.value.add(tag=name, simple_value=float(value))
    return summary


def serialized_graph(graph: tf.Graph) -> bytes:
    """Without the data in its constants, which TensorBoard doesn't show."""
    definition = graph.as_graph_def(add_shapes=True)
    for node in definition.node:
        if node.op == "Const" and node.attr["value"].ByteSize() > _MAX_CONSTANT_BYTES:
            tensor = node.attr["value"].tensor
            tensor.CopyFrom(type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape))
    return definition.SerializeToString()
