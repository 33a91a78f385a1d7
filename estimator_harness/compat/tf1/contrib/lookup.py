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


def index_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_table_from_tensor(mapping, *args, **kwargs)


def index_to_string_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, *args, **kwargs)


def string_to_index(tensor: Any, mapping: Any, default_value: int = -1, name: Any = None) -> Any:
    return index_table_from_tensor(mapping, default_value=default_value, name=name).lookup(tensor)


def index_to_string(tensor: Any, mapping: Any, default_value: str = "UNK", name: Any = None) -> Any:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)
