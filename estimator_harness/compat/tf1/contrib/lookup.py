"""The tables of `tf.contrib.lookup` whose successors take other arguments."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import lookup_ops


class HashTable(lookup_ops.StaticHashTableV1):
    def __init__(
        self, initializer: Any, default_value: Any, shared_name: Any = None, name: Any = None
    ) -> None:
        # The successor chooses its own shared name, which only decides what shares memory.
        super().__init__(initializer, default_value, name=name)

    @property
    def init(self) -> tf.Operation:
        return self.initializer


def index_table_from_tensor(
    mapping: Any,
    num_oov_buckets: int = 0,
    default_value: int = -1,
    hasher_spec: Any = lookup_ops.FastHashSpec,
    dtype: Any = tf.string,
    name: str | None = None,
) -> Any:
    options = (num_oov_buckets, default_value, hasher_spec, dtype, name)
    return lookup_ops.index_table_from_tensor(mapping, *options)


def index_to_string_table_from_tensor(
    mapping: Any, default_value: str = "UNK", name: str | None = None
) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, default_value, name)


def string_to_index_table_from_tensor(
    mapping: Any,
    num_oov_buckets: int = 0,
    default_value: int = -1,
    hasher_spec: Any = lookup_ops.FastHashSpec,
    name: str | None = None,
) -> Any:
    return index_table_from_tensor(mapping, num_oov_buckets, default_value, hasher_spec, name=name)


def string_to_index_table_from_file(
    vocabulary_file: Any = None,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    hasher_spec: Any = lookup_ops.FastHashSpec,
    name: str | None = None,
) -> Any:
    options = (num_oov_buckets, vocab_size, default_value, hasher_spec)
    return lookup_ops.index_table_from_file(vocabulary_file, *options, name=name)


def string_to_index(tensor: Any, mapping: Any, default_value: int = -1, name: Any = None) -> Any:
    return index_table_from_tensor(mapping, default_value=default_value, name=name).lookup(tensor)


def index_to_string(tensor: Any, mapping: Any, default_value: str = "UNK", name: Any = None) -> Any:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)
