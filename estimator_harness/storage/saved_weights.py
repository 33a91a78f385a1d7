"""The variables and sharded tables of any checkpoint, each of which can be read in pieces."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import bundles, savers
from estimator_harness.errors import UsageError
from estimator_harness.storage import table_files

Array = np.ndarray[Any, Any]
_NOT_WEIGHTS = ("_CHECKPOINTABLE_OBJECT_GRAPH", "keras_weight_names")


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: list[int]
    dtype: tf.DType
    # Takes the first row and the one after the last. A scalar has one row.
    rows: Callable[[int, int], Array]


def weights_in(prefix: str) -> dict[str, Weight]:
    """By the variables' names, also if the checkpoint was saved by object."""
    reader, places = tf.train.load_checkpoint(prefix), bundles.places(prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    names = {key: name for name, key in savers.checkpoint_keys(prefix).items() if name}
    spans, found = bundles.row_spans(prefix), {}
    for key, dtype in dtypes.items():
        if key in _NOT_WEIGHTS or dtype == tf.variant:
            continue
        shape, table = shapes[key], key.removesuffix("-keys").removesuffix("-values")
        if f"{table}-keys" in shapes and f"{table}-values" in shapes and table != key:
            rows = _whole(functools.partial(_sorted_by_keys, reader, key, f"{table}-keys"))
        elif dtype == tf.string or not shape:
            rows = _whole(functools.partial(reader.get_tensor, key))
        elif key in places:
            rows = functools.partial(_from_file, places[key], shape, dtype)
        elif key in spans:
            shape = [spans[key][1] - spans[key][0], *shape[1:]]
            rows = _whole(functools.partial(end_to_end, prefix, [key]))
        else:
            rows = functools.partial(_from_parts, prefix, key, shape, dtype)
        found[names.get(key, key)] = Weight(shape, dtype, rows)
    return found | _tables_beside(Path(prefix).parent)


def end_to_end(prefix: str, keys: Sequence[str]) -> Array:
    """Joins the rows that are saved under these keys."""
    reader, spans, parts = tf.train.load_checkpoint(prefix), bundles.row_spans(prefix), []
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    for key in keys:
        if key in spans:
            parts.append(_from_parts(prefix, key, shapes[key], dtypes[key], *spans[key]))
        else:
            parts.append(reader.get_tensor(key))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _whole(read: Callable[[], Any]) -> Callable[[int, int], Array]:
    return lambda start, stop: np.atleast_1d(read())[start:stop]


def _sorted_by_keys(reader: Any, key: str, of_keys: str) -> Array:
    """A hash table is saved in any order."""
    return reader.get_tensor(key)[np.argsort(reader.get_tensor(of_keys), axis=0).ravel()]


def _from_file(
    place: bundles.Place, shape: list[int], dtype: tf.DType, start: int, stop: int
) -> Array:
    row_bytes = math.prod(shape[1:]) * dtype.size
    with tf.io.gfile.GFile(place.file, "rb") as file:
        file.seek(place.offset + start * row_bytes)
        data = file.read((stop - start) * row_bytes)
    if len(data) < (stop - start) * row_bytes:
        raise UsageError(f"{place.file} is cut short. Copy the checkpoint again.")
    return np.frombuffer(data, dtype.as_numpy_dtype).reshape(stop - start, *shape[1:])


def _from_parts(
    prefix: str, key: str, shape: list[int], dtype: tf.DType, start: int, stop: int
) -> Array:
    """TensorFlow loads only those parts of a partitioned variable that have these rows."""
    spec = (
        " ".join(map(str, shape))
        + " "
        + ":".join([f"{start},{stop - start}", *"-" * len(shape[1:])])
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        restore = tf.raw_ops.RestoreV2
        return session.run(
            restore(prefix=prefix, tensor_names=[key], shape_and_slices=[spec], dtypes=[dtype])[0]
        )


def _tables_beside(checkpoint: Path) -> dict[str, Weight]:
    found = {}
    for name in table_files.table_names(checkpoint):
        table = table_files.SortedTable(table_files.table_folder(checkpoint, name))
        shape = [table.rows, table.header.dimension]
        for column in table.header.columns:
            label = name if column == table_files.VECTORS else f"{name}/{column}"
            found[label] = Weight(shape, tf.float32, functools.partial(table.read, column))
        if table.header.key_type:
            keys = _whole(functools.partial(getattr, table, "keys"))
            found[f"{name}/keys"] = Weight([table.rows], tf.as_dtype(table.header.key_type), keys)
    return found
