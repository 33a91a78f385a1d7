"""The collective operations on NumPy arrays, made of a transport's all-gather and all-to-all."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from estimator_harness.cluster.engines.transport import NO_BYTES, Bytes, Transport
from estimator_harness.errors import InconsistentState

Array = np.ndarray[Any, Any]

# Below this, one round with the whole array costs less than two with its parts.
SCATTER_BYTES = 2**12


def all_reduce(transport: Transport, key: int, array: Array) -> Array:
    """A reduce-scatter and an all-gather, in which a worker sends less than twice the array.

    It adds in the order of the ranks, so the bits don't depend on the hosts or on timing.
    """
    if transport.size == 2 or array.nbytes < SCATTER_BYTES:
        terms = transport.all_gather(key, _bytes(array))
        return _add(terms, array.dtype, transport.rank).reshape(array.shape)
    parts = [_bytes(part) for part in np.array_split(array.reshape(-1), transport.size)]
    own_sum = _add(transport.all_to_all(key, parts), array.dtype, transport.rank)
    sums = np.concatenate(transport.all_gather(key, _bytes(own_sum)))
    return sums.view(array.dtype).reshape(array.shape)


def all_gather(transport: Transport, key: int, *arrays: Array) -> list[Array]:
    messages = transport.all_gather(key, encode(*arrays))
    return decode_concat([array.dtype for array in arrays], *messages)


def broadcast(transport: Transport, key: int, array: Array) -> Array:
    message = transport.all_gather(key, NO_BYTES if transport.rank else encode(array))[0]
    return _Reader(message).array(array.dtype)


def all_to_all(transport: Transport, key: int, values: Array, counts: Array) -> list[Array]:
    parts = [_bytes(part) for part in np.split(values, np.cumsum(counts)[:-1])]
    received = [part.view(values.dtype) for part in transport.all_to_all(key, parts)]
    return [np.concatenate(received), np.array([len(part) for part in received], np.int32)]


def encode(*arrays: Array) -> Bytes:
    """Encodes the arrays' shapes and values.

    An object array holds TensorFlow's strings as bytes.
    """
    return np.concatenate([part for array in arrays for part in _encoded(np.asarray(array))])


def decode_concat(dtypes: Sequence[npt.DTypeLike], *messages: Bytes) -> list[Array]:
    """Joins the arrays that the workers have encoded. A message may hold several workers'."""
    columns: list[list[Array]] = [[] for _ in dtypes]
    for reader in map(_Reader, messages):
        while not reader.is_at_end:
            for column, dtype in zip(columns, dtypes, strict=True):
                column.append(reader.array(np.dtype(dtype)))
    # A worker without rows may not know how wide they are.
    return [np.concatenate(list(filter(len, column)) or column[:1]) for column in columns]


def _encoded(array: Array) -> Iterator[Bytes]:
    yield _bytes(np.array([array.ndim, *array.shape], np.int64))
    if array.dtype.kind in "OS":
        yield _bytes(np.fromiter(map(len, array.flat), np.int64, array.size))
        yield np.frombuffer(b"".join(array.flat), np.uint8)
    else:
        yield _bytes(array)


class _Reader:
    def __init__(self, data: Bytes) -> None:
        self._data = data

    @property
    def is_at_end(self) -> bool:
        return len(self._data) == 0

    def array(self, dtype: np.dtype[Any]) -> Array:
        (ndim,) = self._take(1, np.int64).tolist()
        shape = self._take(ndim, np.int64).tolist()
        if dtype.kind not in "OS":
            return self._take(math.prod(shape), dtype).reshape(shape)
        lengths = self._take(math.prod(shape), np.int64).tolist()
        strings = [self._take(length, np.uint8).tobytes() for length in lengths]
        return np.array(strings, object).reshape(shape)

    def _take(self, count: int, dtype: npt.DTypeLike) -> Array:
        end = count * np.dtype(dtype).itemsize
        taken = self._data[:end]
        self._data = self._data[end:]
        return taken.view(dtype)


def _bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _add(parts: list[Bytes], dtype: np.dtype[Any], own_rank: int) -> Array:
    if len({len(part) for part in parts}) > 1:
        raise InconsistentState(
            "The workers' tensors differ in size. All must build the same model."
        )
    first, second, *others = (part.view(dtype) for part in parts)
    received = first if own_rank else second
    with np.errstate(all="ignore"):  # Loss scaling expects overflows.
        if dtype == np.float16:
            result = np.add(first, second, dtype=np.float32)
        else:  # In place, since new pages cost more than the addition.
            result = np.add(first, second, out=received if received.flags.writeable else None)
        for term in others:
            result += term
        return result.astype(dtype, copy=False)
