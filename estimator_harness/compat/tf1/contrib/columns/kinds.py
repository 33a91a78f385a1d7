"""The classes of the columns of `tf.contrib.layers`.

They differ from those of `tf.feature_column` in their names, order, variables and crosses, and
checkpoints depend on all four. They have the interface that TensorFlow 1's canned Estimators and
`input_layer` read. `key` sorts columns as TensorFlow 1.15 did: by kind, and then by their sources.
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf
from tensorflow.python.feature_column import feature_column as core

from estimator_harness.compat.tf1.contrib.columns import crosses
from estimator_harness.compat.tf_types import Variable

v1 = tf.compat.v1
_column = dataclasses.dataclass(frozen=True)


class Column(core._FeatureColumn):
    @property
    def config(self) -> dict[str, Any]:
        return self._parse_example_spec


class Dense(Column, core._DenseColumn):
    def as_input(self, inputs: Any, rank: int, collections: Any, trainable: bool) -> tf.Tensor:
        """Has the shape [batch, depth] for rank 2, and [batch, time, depth] for rank 3."""
        raise NotImplementedError

    def _get_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        return self.as_input(inputs, 2, weight_collections, trainable is not False)


class Categorical(Column, core._CategoricalColumn):
    @property
    def length(self) -> int:
        return self._num_buckets

    def _get_sparse_tensors(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        return self.IdWeightPair(inputs.get(self), None)


@_column
class RealValued(Dense):
    column_name: str
    dimension: int
    default_value: tuple[Any, ...] | None
    dtype: tf.DType
    normalizer: Any

    name = property(lambda self: self.column_name)
    key = property(lambda self: f"RealValued({self.name},{self.dimension}")
    _variable_shape = property(lambda self: tf.TensorShape([self.dimension]))

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return {self.name: tf.io.FixedLenFeature([self.dimension], self.dtype, self.default_value)}

    def _transform_feature(self, inputs: Any) -> tf.Tensor:
        values = inputs.get(self.name)
        return tf.cast(self.normalizer(values) if self.normalizer else values, tf.float32)

    def as_input(self, inputs: Any, rank: int, collections: Any, trainable: bool) -> tf.Tensor:
        values = inputs.get(self)
        if values.shape.rank == rank - 1:
            return values[..., None]
        inner = values.shape[rank - 1 :].num_elements() or self.dimension
        return tf.reshape(values, [*tf.unstack(tf.shape(values)[: rank - 1], rank - 1), inner])


@_column
class Bucketized(Dense, Categorical):
    source_column: RealValued
    boundaries: tuple[float, ...]

    combiner = "sum"
    name = property(lambda self: f"{self.source_column.name}_bucketized")
    key = property(lambda self: f"Bucketized({self.source_column.name}',{self.boundaries}")
    length = property(lambda self: len(self.boundaries) + 1)
    _parse_example_spec = property(lambda self: self.source_column.config)
    _num_buckets = property(lambda self: self.length * self.source_column.dimension)
    _variable_shape = property(lambda self: tf.TensorShape([self._num_buckets]))

    def _transform_feature(self, inputs: Any) -> tf.Tensor:
        values = tf.reshape(inputs.get(self.source_column), [-1, self.source_column.dimension])
        buckets = tf.raw_ops.Bucketize(input=values, boundaries=list(map(float, self.boundaries)))
        return tf.cast(buckets, tf.int64)

    def as_input(self, inputs: Any, rank: int, collections: Any, trainable: bool) -> tf.Tensor:
        if rank != 2:
            raise ValueError(f"The bucketized column '{self.name}' can't be part of a sequence.")
        return tf.reshape(tf.one_hot(inputs.get(self), self.length), [-1, self._num_buckets])

    def _get_sparse_tensors(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        ids = inputs.get(self) + tf.range(0, self._num_buckets, self.length, dtype=tf.int64)
        return self.IdWeightPair(core._to_sparse_input_and_drop_ignore_values(ids), None)


@_column
class Sparse(Categorical):
    """Has a column of `tf.feature_column` find its ids."""

    kind: str
    lookup: Any
    combiner: str

    name = column_name = property(lambda self: self.lookup.name)
    key = property(lambda self: f"Sparse{self.kind}({self.name}',{self.length}")
    dtype = property(lambda self: self.lookup.dtype)
    _parse_example_spec = property(lambda self: self.lookup._parse_example_spec)
    _num_buckets = property(lambda self: self.lookup._num_buckets)

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        return inputs.get(self.lookup)


@_column
class Remainders(Categorical):
    """The lookup of an integerized column."""

    column_name: str
    bucket_size: int
    dtype: tf.DType

    name = property(lambda self: self.column_name)
    _parse_example_spec = property(lambda self: {self.name: tf.io.VarLenFeature(self.dtype)})
    _num_buckets = property(lambda self: self.bucket_size)

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        numbers = core._to_sparse_input_and_drop_ignore_values(inputs.get(self.name))
        return numbers.with_values(tf.cast(numbers.values, tf.int64) % self.bucket_size)


@_column
class Weighted(Categorical):
    sparse_id_column: Any
    weight_column_name: str
    dtype: tf.DType

    name = property(
        lambda self: f"{self.sparse_id_column.name}_weighted_by_{self.weight_column_name}"
    )
    key = property(lambda self: f"Weighted({self.sparse_id_column.key},{self.weight_column_name}")
    combiner = property(lambda self: self.sparse_id_column.combiner)
    _num_buckets = property(lambda self: self.sparse_id_column._num_buckets)

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        weights = tf.io.VarLenFeature(self.dtype)
        return {**self.sparse_id_column.config, self.weight_column_name: weights}

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        weights = inputs.get(self.weight_column_name)
        return tf.cast(core._to_sparse_input_and_drop_ignore_values(weights, 0.0), tf.float32)

    def _get_sparse_tensors(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        return self.IdWeightPair(inputs.get(self.sparse_id_column), inputs.get(self))


@_column
class Crossed(Categorical):
    columns: tuple[Any, ...]
    hash_bucket_size: int
    hash_key: int | None
    combiner: str
    # A checkpoint, and the name in it, of the first value of its linear weights.
    saved: tuple[str, str] | None

    name = property(lambda self: "_X_".join(column.name for column in self.columns))
    key = property(lambda self: f"Crossed({','.join(column.key for column in self.columns)})")
    _num_buckets = property(lambda self: self.hash_bucket_size)

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return {name: spec for column in self.columns for name, spec in column.config.items()}

    def _sources(self, inputs: Any) -> list[Any]:
        """Buckets are crossed by their ids, and other features by their raw values."""
        sources = []
        for column in self.columns:
            if isinstance(column, Crossed):
                sources += column._sources(inputs)
            elif isinstance(column, Bucketized):
                sources.append(column._get_sparse_tensors(inputs).id_tensor)
            else:
                sources.append(inputs.get(column.name))
        return sources

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        return crosses.cross(self._sources(inputs), self.hash_bucket_size, self.hash_key)


@_column
class OneHot(Dense):
    sparse_id_column: Any

    name = property(lambda self: f"{self.sparse_id_column.name}_one_hot")
    key = property(lambda self: f"OneHot({self.sparse_id_column.key}")
    length = property(lambda self: self.sparse_id_column._num_buckets)
    _parse_example_spec = property(lambda self: self.sparse_id_column.config)
    _variable_shape = property(lambda self: tf.TensorShape([self.length]))

    def _transform_feature(self, inputs: Any) -> Any:
        return self.sparse_id_column._get_sparse_tensors(inputs)

    def as_input(self, inputs: Any, rank: int, collections: Any, trainable: bool) -> tf.Tensor:
        ids, weights = (of_rank(rank, tensor) for tensor in inputs.get(self))
        hot = tf.one_hot(tf.sparse.to_dense(ids, -1), self.length)
        if weights is not None:
            hot *= tf.sparse.to_dense(weights)[..., None]
        return tf.ensure_shape(tf.reduce_sum(hot, -2), [None] * (rank - 1) + [self.length])


@_column
class Embedding(Dense):
    sparse_id_column: Any
    dimension: int
    combiner: str
    initializer: Any
    saved: tuple[str, str] | None
    max_norm: float | None
    trainable: bool
    shared_embedding_name: str | None = None

    key = property(lambda self: f"Embedding({self.sparse_id_column.key},{self.dimension},")
    length = property(lambda self: self.sparse_id_column._num_buckets)
    _parse_example_spec = property(lambda self: self.sparse_id_column.config)
    _variable_shape = property(lambda self: tf.TensorShape([self.dimension]))

    @property
    def name(self) -> str:
        kind = "shared_embedding" if self.shared_embedding_name else "embedding"
        return f"{self.sparse_id_column.name}_{kind}"

    def _transform_feature(self, inputs: Any) -> Any:
        return self.sparse_id_column._get_sparse_tensors(inputs)

    def as_input(self, inputs: Any, rank: int, collections: Any, trainable: bool) -> tf.Tensor:
        ids, weights = (of_rank(rank, tensor) for tensor in inputs.get(self))
        table = self._table(collections, trainable and self.trainable)
        return v1.nn.safe_embedding_lookup_sparse(
            table, ids, weights, self.combiner, max_norm=self.max_norm
        )

    def _table(self, collections: Any, trainable: bool) -> Any:
        shape, shared = [self.length, self.dimension], self.shared_embedding_name
        start = self.initializer or v1.truncated_normal_initializer(0, 1 / math.sqrt(self.length))
        if not shared:
            return model_variable("weights", shape, start, collections, trainable, self.saved)
        # One table serves the whole graph, whatever the scope.
        tables = v1.get_collection_ref(f"SHARED_EMBEDDING_COLLECTION_{shared.upper()}")
        if not tables:
            tables.append(model_variable(shared, shape, start, collections, trainable, self.saved))
        if tables[0].get_shape() != shape:
            raise ValueError(f"The shared embedding '{shared}' already exists with another shape.")
        return tables[0]


def of_rank(rank: int, ids: tf.SparseTensor | None) -> Any:
    """Joins the inner axes of ids or their weights, or adds one."""
    if ids is None or ids.shape.rank in (rank, None):
        return ids
    outer = tf.unstack(ids.dense_shape[: rank - 1], rank - 1)
    return tf.sparse.reshape(ids, [*outer, tf.reduce_prod(ids.dense_shape[rank - 1 :])])


def model_variable(
    name: str,
    shape: list[int],
    initializer: Any,
    collections: Any,
    trainable: bool,
    saved: tuple[str, str] | None = None,
) -> Any:
    keys = [*(collections or ()), v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.MODEL_VARIABLES]
    variable = v1.get_variable(
        name, shape, tf.float32, initializer, trainable=trainable, collections=sorted(set(keys))
    )
    if saved:
        target = variable if isinstance(variable, tf.Variable) else parts_of(variable)
        v1.train.init_from_checkpoint(saved[0], {saved[1]: target})
    return variable


def parts_of(variable: Variable) -> list[Variable]:
    """A partitioned variable is not itself a Variable."""
    return [variable] if isinstance(variable, tf.Variable) else list(variable)
