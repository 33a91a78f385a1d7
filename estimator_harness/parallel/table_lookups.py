"""Marks the lookups in sharded tables, where each worker's ops hold values of its own.

In the plain graph every worker asks for all keys, and sends back its share of their gradient.
On slices, it asks for those of its rows, and sends back all of their gradient.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

_ATTRIBUTE = "harness_table_lookups"


@dataclasses.dataclass
class Lookup:
    keys: tf.Operation
    vectors: tf.Operation | None = None
    gradients: list[tf.Operation] = dataclasses.field(default_factory=list)


def in_graph(graph: tf.Graph) -> list[Lookup]:
    if not hasattr(graph, _ATTRIBUTE):
        setattr(graph, _ATTRIBUTE, [])
    return getattr(graph, _ATTRIBUTE)


def marked(keys: tf.Tensor, look_up: Callable[[tf.Tensor], tf.Tensor], workers: int) -> tf.Tensor:
    """Returns `look_up(keys)`, whose gradient is summed over the workers."""
    keys = tf.identity(keys)
    lookup = Lookup(keys.op)
    in_graph(keys.graph).append(lookup)

    @tf.custom_gradient
    def mark(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            share = tf.raw_ops.RealDiv(x=tf.convert_to_tensor(gradient), y=float(workers))
            lookup.gradients.append(share.op)
            return share

        vectors = tf.identity(vectors)
        lookup.vectors = vectors.op
        return vectors, backward

    return mark(look_up(keys))
