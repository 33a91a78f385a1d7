"""The two kinds of table, as layers that a model_fn or a Keras model calls on ids."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.embedding import deferred, graph_tables
from estimator_harness.embedding.spec import TableSpec

DEFAULT_CAPACITY = 2**24
_COMBINERS = ("sum", "mean", "sqrtn")


def check_combiner(spec: TableSpec, combiner: str | None) -> None:
    if combiner not in (None, *_COMBINERS):
        raise spec.error(f"takes {', '.join(_COMBINERS)} or None as its combiner, not {combiner!r}")


@tf.autograph.experimental.do_not_convert
def embed(spec: TableSpec, ids: Any, weights: Any, combiner: str | None) -> Any:
    if not isinstance(ids, tf.SparseTensor | tf.RaggedTensor):
        ids = tf.convert_to_tensor(ids)
    keys = _flat(ids)
    if not (keys.dtype.is_integer or (keys.dtype == tf.string and spec.is_dynamic)):
        kinds = "integer or string keys" if spec.is_dynamic else "integer ids"
        raise spec.error(f"takes {kinds}, but got {keys.dtype.name}")
    if combiner is None and (weights is not None or isinstance(ids, tf.SparseTensor)):
        raise spec.error("needs a combiner for sparse ids, and for weights")
    vectors = deferred.lookup(spec, keys if keys.dtype == tf.string else tf.cast(keys, tf.int64))
    if combiner is None:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(
                _shaped(vectors, tf.shape(ids.flat_values), ids.flat_values.shape)
            )
        return _shaped(vectors, tf.shape(ids), ids.shape)

    bags, count, arrange = _bags(ids)
    if weights is None:
        scales = tf.ones_like(vectors[:, :1])
    else:
        scales = tf.cast(_flat(weights), tf.float32)[:, None]
    sums = tf.math.unsorted_segment_sum(
        vectors if weights is None else vectors * scales, bags, count
    )
    if combiner == "mean":
        sums = tf.math.divide_no_nan(sums, tf.math.unsorted_segment_sum(scales, bags, count))
    elif combiner == "sqrtn":
        sums = tf.math.divide_no_nan(
            sums, tf.sqrt(tf.math.unsorted_segment_sum(scales**2, bags, count))
        )
    return arrange(sums)


def _flat(values: Any) -> tf.Tensor:
    if isinstance(values, tf.SparseTensor):
        return values.values
    values = tf.convert_to_tensor(getattr(values, "flat_values", values))
    return values if values.shape.rank == 1 else tf.reshape(values, [-1])


def _shaped(vectors: tf.Tensor, outer: tf.Tensor, known: tf.TensorShape) -> tf.Tensor:
    if known.rank != 1:
        vectors = tf.reshape(vectors, tf.concat([tf.cast(outer, tf.int32), vectors.shape[1:]], 0))
    return tf.ensure_shape(vectors, known.concatenate(vectors.shape[-1:]))


def _bags(ids: Any) -> tuple[tf.Tensor, tf.Tensor, Callable[[tf.Tensor], Any]]:
    """Each id's place among the bags of the last axis, their count, and how to arrange them."""
    if isinstance(ids, tf.RaggedTensor):
        if isinstance(ids.values, tf.RaggedTensor) or ids.values.shape.rank != 1:
            bags, count, arrange = _bags(ids.values)
            return bags, count, lambda sums: ids.with_values(arrange(sums))
        return ids.value_rowids(), ids.nrows(), lambda sums: sums
    is_sparse = isinstance(ids, tf.SparseTensor)
    if not is_sparse and ids.shape.rank == 1:
        ids = ids[:, None]  # One id for each record.
    shape = ids.dense_shape if is_sparse else tf.shape(ids, tf.int64)
    count = tf.reduce_prod(shape[:-1])
    if is_sparse:
        strides = tf.math.cumprod(shape[:-1], exclusive=True, reverse=True)
        bags = tf.reduce_sum(ids.indices[:, :-1] * strides, 1)
    else:
        bags = tf.range(count * shape[-1]) // tf.maximum(shape[-1], 1)
    return bags, count, lambda sums: _shaped(sums, shape[:-1], ids.shape[:-1])


class _TableLayer(tf.keras.layers.Layer):
    def __init__(self, spec: TableSpec, combiner: str | None, dtype: Any) -> None:
        check_combiner(spec, combiner)
        super().__init__(name=spec.name, trainable=spec.trainable, dtype=dtype, autocast=False)
        self._spec = spec
        self._combiner = combiner

    def call(self, ids: Any, weights: Any = None) -> Any:
        spec = self._spec
        if self.trainable != spec.trainable:
            spec = dataclasses.replace(spec, trainable=self.trainable)
        return tf.cast(embed(spec, ids, weights, self._combiner), self.compute_dtype or tf.float32)

    @property
    def trainable_weights(self) -> list[tf.Variable]:
        """This worker's shard, once the layer has been called in a model_fn."""
        found = graph_tables.in_graph()
        shard = found and found.shards.get(self._spec.name)
        return [shard.variable] if shard and self.trainable else []


class ShardedEmbedding(_TableLayer):
    """A table of the ids from 0 to `vocabulary_size - 1`. Row `id` lives on worker `id % size`.

    Call it on dense, sparse or ragged ids, and optionally weights of the same layout.

    Args:
        combiner: "sum", "mean" or "sqrtn" over the last axis; None keeps a vector for each id.
        initializer: A TensorFlow or Keras initialiser, or a NumPy matrix.
        initial_rows: `(keys, vectors)` that a new run starts with.
        dtype: The result's. The default is the precision in force. The table itself is float32.
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: int,
        *,
        name: str,
        combiner: str | None = None,
        initializer: Any = None,
        initial_rows: tuple[Any, Any] | None = None,
        trainable: bool = True,
        dtype: Any = None,
    ) -> None:
        spec = TableSpec(
            name=name,
            dimension=dimension,
            rows=vocabulary_size,
            is_dynamic=False,
            trainable=trainable,
            initializer=initializer,
            initial_rows=initial_rows,
        )
        super().__init__(spec, combiner, dtype)


class DynamicEmbedding(_TableLayer):
    """A table of any int64 or string keys. Training adds their rows; unknown ones give zeros.

    Args:
        capacity: Each worker holds at most its even share of this many keys. One more ends the
            run with an error, and it can resume with a higher capacity.
    """

    def __init__(
        self,
        dimension: int,
        *,
        name: str,
        combiner: str | None = None,
        initializer: Any = None,
        initial_rows: tuple[Any, Any] | None = None,
        trainable: bool = True,
        dtype: Any = None,
        capacity: int = DEFAULT_CAPACITY,
    ) -> None:
        spec = TableSpec(
            name=name,
            dimension=dimension,
            rows=capacity,
            is_dynamic=True,
            trainable=trainable,
            initializer=initializer,
            initial_rows=initial_rows,
        )
        super().__init__(spec, combiner, dtype)
