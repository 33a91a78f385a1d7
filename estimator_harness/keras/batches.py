"""The forms of `(x, y, sample_weights)` that `fit` takes, as flat arrays with their specs."""

import bisect
import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def standardized(value: Any) -> Any:
    """Converts to dicts and tuples of None, arrays, and sparse or ragged tensors.

    Call it eagerly.
    """
    if value is None or isinstance(value, tf.RaggedTensor):
        return value
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.reorder(value)
    if hasattr(value, "tocoo"):  # SciPy's sparse matrices.
        coo = value.tocoo()
        indices = np.stack([coo.row, coo.col], 1)
        return standardized(tf.SparseTensor(indices, _as_floatx(coo.data), coo.shape))
    if isinstance(value, tf.Tensor):  # `fit` leaves a tensor's type alone.
        return np.asarray(value)
    if isinstance(value, dict):
        return {key: standardized(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_rows(value):
        return _tuple_like(value, map(standardized, value))
    return _as_floatx(np.asarray(value))


def _tuple_like(value: Any, items: Iterable[Any]) -> Any:
    return getattr(type(value), "_make", tuple)(items)


def _is_rows(value: Any, kinds: Any = tuple) -> bool:
    """Whether a list or a tuple is one array's rows. A tuple of lists is several arrays."""
    kinds = (list, tuple) if isinstance(value, list) else kinds
    if isinstance(value, kinds):
        return bool(value) and _is_rows(value[0], kinds)
    return np.isscalar(value)


def _as_floatx(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.astype(tf.keras.backend.floatx(), copy=False) if array.dtype.kind == "f" else array


def leaves(structure: Any) -> tuple[Any, ...]:
    return tuple(leaf for leaf in tf.nest.flatten(structure) if leaf is not None)


def restructured(structure: Any, values: Sequence[Any]) -> Any:
    """The inverse of `leaves`."""
    given = iter(values)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(given), structure)


def completed(given: Any, batch: Any) -> tuple[Any, Any, Any]:
    """As in `fit` on arrays, a pandas Series becomes a column, and missing weights become ones."""

    def shaped(source: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shaped(source[key], item) for key, item in value.items()}
        if isinstance(value, tuple):
            return _tuple_like(value, map(shaped, source, value))
        return value[:, None] if hasattr(source, "to_frame") else value

    x, y, sample_weights = shaped(given, batch)
    present = leaves(sample_weights)
    if isinstance(sample_weights, tuple) and len(present) < len(tf.nest.flatten(sample_weights)):
        if not present:
            return x, y, None
        ones = tf.ones(tf.shape(present[0])[:1])
        sample_weights = tuple(ones if weight is None else weight for weight in sample_weights)
    return x, y, sample_weights


def hide_nones(structure: Any) -> Any:
    """Puts `()` for each None, which a graph's iterators don't handle in full."""
    return tf.nest.map_structure(lambda leaf: () if leaf is None else leaf, structure)


def restore_nones(structure: Any) -> Any:
    if isinstance(structure, dict):
        restored = copy.copy(structure)
        restored.update({key: restore_nones(item) for key, item in structure.items()})
        return restored
    if isinstance(structure, tuple):
        return _tuple_like(structure, map(restore_nones, structure)) if structure else None
    return structure


def spec_of(array: Any, shape: Sequence[int | None]) -> tf.TypeSpec:
    if isinstance(array, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, array.dtype)
    if isinstance(array, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, array.dtype, array.ragged_rank, array.row_splits.dtype)
    return tf.TensorSpec(shape, tf.string if array.dtype.kind in "OSU" else array.dtype)


def take_rows(array: Any, rows: np.ndarray[Any, Any]) -> Any:
    if isinstance(array, tf.RaggedTensor):
        return tf.gather(array, rows)
    if not isinstance(array, tf.SparseTensor):
        return array[rows]
    # A view, so that a batch costs what its rows do.
    indices = np.asarray(memoryview(array.indices))
    starts = [bisect.bisect_left(indices[:, 0], row) for row in rows]
    ends = [bisect.bisect_left(indices[:, 0], row) for row in rows + 1]
    spans = tf.ragged.range(starts, ends, dtype=tf.int64)
    columns = tf.gather(array.indices, spans.values)[:, 1:]
    return tf.SparseTensor(
        tf.concat([spans.value_rowids()[:, None], columns], 1),
        tf.gather(array.values, spans.values),
        [len(rows), *array.shape[1:]],
    )
