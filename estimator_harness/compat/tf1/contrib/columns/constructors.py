"""The functions of `tf.contrib.layers` that check their arguments and make a column."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.feature_column import feature_column as core

from estimator_harness.compat.tf1.contrib.columns import kinds
from estimator_harness.errors import UsageError


def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: Any = None,
    dtype: Any = tf.float32,
    normalizer: Any = None,
) -> kinds.RealValued:
    if not isinstance(dimension, int):
        raise TypeError(f"The dimension of '{column_name}' must be an integer: {dimension!r}.")
    if dimension < 1 or not (dtype.is_integer or dtype.is_floating):
        raise ValueError(f"'{column_name}' needs a positive dimension, and a numeric dtype.")
    if default_value is not None:
        is_list = isinstance(default_value, list | tuple)
        values = default_value if is_list else [default_value] * dimension
        if len(values) != dimension:
            raise ValueError(f"The default_value of '{column_name}' must have {dimension} numbers.")
        default_value = tuple(float(value) if dtype.is_floating else value for value in values)
    return kinds.RealValued(column_name, dimension, default_value, dtype, normalizer)


def bucketized_column(source_column: Any, boundaries: Sequence[float]) -> kinds.Bucketized:
    if not isinstance(source_column, kinds.RealValued):
        raise TypeError(f"Only a real_valued_column can be bucketized, and not {source_column}.")
    if not len(boundaries) or any(a > b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(f"The boundaries must be a sorted list of numbers: {boundaries}.")
    return kinds.Bucketized(source_column, tuple(dict.fromkeys(boundaries)))


def sparse_column_with_hash_bucket(
    column_name: str,
    hash_bucket_size: int,
    combiner: str = "sum",
    dtype: Any = tf.string,
    hash_keys: Any = None,
) -> kinds.Sparse:
    if hash_keys is not None:
        raise UsageError(
            "sparse_column_with_hash_bucket doesn't support hash_keys. Hash the feature with "
            "tf.strings.to_hash_bucket_strong, and use sparse_column_with_integerized_feature."
        )
    lookup = core._categorical_column_with_hash_bucket(column_name, hash_bucket_size, dtype)
    return kinds.Sparse("Hashed", lookup, combiner)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: Any = tf.int64
) -> kinds.Sparse:
    if bucket_size < 1 or not dtype.is_integer:
        raise ValueError(f"'{column_name}' needs a positive bucket_size, and an integer dtype.")
    return kinds.Sparse("Integerized", kinds.Remainders(column_name, bucket_size, dtype), combiner)


def sparse_column_with_keys(
    column_name: str,
    keys: Iterable[Any],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = tf.string,
) -> kinds.Sparse:
    lookup = core._categorical_column_with_vocabulary_list(
        column_name, list(keys), dtype, default_value
    )
    return kinds.Sparse("Keys", lookup, combiner)


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: str,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = tf.string,
) -> kinds.Sparse:
    if vocab_size is None:
        raise ValueError(f"'{column_name}' needs vocab_size, the number of words in its file.")
    # With buckets for unknown words, no word gets the default.
    default = None if num_oov_buckets else default_value
    lookup = core._categorical_column_with_vocabulary_file(
        column_name, vocabulary_file, vocab_size, num_oov_buckets, default, dtype
    )
    return kinds.Sparse("Vocabulary", lookup, combiner)


def weighted_sparse_column(
    sparse_id_column: Any, weight_column_name: str, dtype: Any = tf.float32
) -> kinds.Weighted:
    if not (dtype.is_integer or dtype.is_floating):
        raise ValueError(f"The weights '{weight_column_name}' need a numeric dtype.")
    return kinds.Weighted(_categorical(sparse_id_column), weight_column_name, dtype)


def crossed_column(
    columns: Iterable[Any],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    hash_key: int | None = None,
) -> kinds.Crossed:
    columns = tuple(columns)
    if not all(
        isinstance(column, kinds.Sparse | kinds.Bucketized | kinds.Crossed) for column in columns
    ):
        raise TypeError("Only sparse, bucketized and crossed columns of tf.contrib can be crossed.")
    if len(columns) < 2 or hash_bucket_size < 2:
        raise ValueError("A cross needs at least two columns and two buckets.")
    ordered = tuple(sorted(columns, key=lambda column: column.name))
    saved = _saved(ckpt_to_load_from, tensor_name_in_ckpt)
    return kinds.Crossed(ordered, hash_bucket_size, hash_key, combiner, saved)


def one_hot_column(sparse_id_column: Any) -> kinds.OneHot:
    return kinds.OneHot(_categorical(sparse_id_column))


def embedding_column(
    sparse_id_column: Any,
    dimension: int,
    combiner: str | None = "mean",
    initializer: Any = None,
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> kinds.Embedding:
    source, saved = _categorical(sparse_id_column), _saved(ckpt_to_load_from, tensor_name_in_ckpt)
    return kinds.Embedding(
        source, dimension, combiner or "mean", initializer, saved, max_norm, trainable
    )


def shared_embedding_columns(
    sparse_id_columns: Sequence[Any],
    dimension: int,
    combiner: str | None = "mean",
    shared_embedding_name: str | None = None,
    initializer: Any = None,
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> tuple[kinds.Embedding, ...]:
    sources = [_categorical(column) for column in sparse_id_columns]
    if len({source.length for source in sources}) != 1:
        raise ValueError("Give one or more columns to share an embedding, all with the same size.")
    names = sorted(source.name for source in sources)
    if len(names) > 3:
        names[3:] = [f"plus_{len(names) - 3}_others"]
    # A column that has the table to itself is a plain embedding, unless the table is named.
    shared = shared_embedding_name or (f"{'_'.join(names)}_shared_embedding" if names[1:] else None)
    saved = _saved(ckpt_to_load_from, tensor_name_in_ckpt)
    options = (dimension, combiner or "mean", initializer, saved, max_norm, trainable, shared)
    return tuple(kinds.Embedding(source, *options) for source in sources)


def _categorical(column: Any) -> Any:
    if not isinstance(column, kinds.Categorical):
        raise TypeError(f"Expected a sparse, bucketized or crossed column of tf.contrib: {column}.")
    return column


def _saved(checkpoint: str | None, name: str | None) -> tuple[str, str] | None:
    if checkpoint is None and name is None:
        return None
    if checkpoint is None or name is None:
        raise ValueError("Give both ckpt_to_load_from and tensor_name_in_ckpt, or neither.")
    return checkpoint, name
