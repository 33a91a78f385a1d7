"""The transformations of `tf.contrib.data` that became arguments of other ones."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_data = tf.compat.v1.data
Transformation = Callable[[Any], Any]


def batch_and_drop_remainder(batch_size: Any) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: Any, padded_shapes: Any, padding_values: Any = None
) -> Transformation:
    return lambda dataset: dataset.padded_batch(
        batch_size, padded_shapes, padding_values, drop_remainder=True
    )


def sloppy_interleave(map_func: Any, cycle_length: Any, block_length: Any = 1) -> Transformation:
    return _data.experimental.parallel_interleave(map_func, cycle_length, block_length, sloppy=True)


def read_batch_features(
    file_pattern: Any,
    batch_size: Any,
    features: Any,
    reader: Any = _data.TFRecordDataset,
    reader_args: Any = None,
    randomize_input: bool = True,
    num_epochs: int | None = None,
    capacity: int = 10000,
) -> Any:
    order = {"shuffle": randomize_input, "shuffle_buffer_size": capacity, "num_epochs": num_epochs}
    batches = _data.experimental.make_batched_features_dataset(
        file_pattern, batch_size, features, reader, reader_args=reader_args, **order
    )
    return _data.make_one_shot_iterator(batches).get_next()
