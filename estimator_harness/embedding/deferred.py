"""Lookups inside a traced Keras model, which are made in the real graph once it is copied there."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts
from estimator_harness.embedding import graph_tables
from estimator_harness.embedding.spec import TableSpec

_recording: contextvars.ContextVar["DeferredLookups | None"] = contextvars.ContextVar(
    "deferred_lookups", default=None
)


def lookup(spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
    """Returns the vectors of flat keys, in a model_fn or in a traced Keras model."""
    graph = tf.compat.v1.get_default_graph()
    deferred = _recording.get()
    if deferred is not None and deferred.graph is graph:
        return deferred.add(spec, keys)
    if graph.building_function and graph.name.endswith("_scratch_graph"):
        return _stand_in(spec, keys)  # Keras is only finding a layer's output shape.
    if tf.executing_eagerly() or op_facts.is_in_control_flow():
        raise spec.error(
            "can only be looked up in a model_fn or through the Keras bridge, and there outside "
            "any tf.cond, loop or tf.function"
        )
    return (graph_tables.in_graph() or graph_tables.Tables()).lookup(spec, keys)


def _stand_in(spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros([tf.size(keys), spec.dimension])
    return tf.identity(tf.compat.v1.placeholder_with_default(zeros, [None, spec.dimension]))


class DeferredLookups:
    @contextlib.contextmanager
    def recording(self, tape: tf.GradientTape | None = None) -> Iterator[None]:
        # Starts afresh, since a function that makes variables is traced twice.
        self.graph = tf.compat.v1.get_default_graph()
        self._tape = tape
        self._requests: list[tuple[TableSpec, tf.Tensor]] = []
        self.stand_ins: list[tf.Tensor] = []
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def add(self, spec: TableSpec, keys: tf.Tensor) -> tf.Tensor:
        self._requests.append((spec, keys))
        vectors = _stand_in(spec, keys)
        self.stand_ins.append(vectors)
        if self._tape is not None and spec.trainable:
            self._tape.watch(vectors)
        return vectors

    def connect(self, copy_of: Callable[[tf.Tensor], Any]) -> None:
        """Puts real lookups in the place of the stand-ins' copies."""
        self._vectors = [lookup(spec, copy_of(keys)) for spec, keys in self._requests]
        for stand_in, vectors in zip(self.stand_ins, self._vectors, strict=True):
            graph_edits.replace_input(copy_of(stand_in).op, 0, vectors)

    def pairs(self, gradients: Sequence[Any]) -> list[tuple[Any, tf.Variable]]:
        """Backpropagates the stand-ins' gradients, and returns each table's with its variable."""
        reached = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if not reached:
            return []
        found = graph_tables.in_graph()
        assert found is not None
        names = dict.fromkeys(self._requests[index][0].name for index in reached)
        variables = [found.shards[name].variable for name in names]
        vectors = [self._vectors[index] for index in reached]
        upstream = [gradients[index] for index in reached]
        return list(zip(tf.gradients(vectors, variables, upstream), variables, strict=True))
