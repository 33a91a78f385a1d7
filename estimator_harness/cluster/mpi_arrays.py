"""The collective operations on NumPy arrays, each as rounds of the transport."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from estimator_harness.cluster.mpi_transport import Bytes, Transport
from estimator_harness.errors import UnsoundState

Array = np.ndarray[Any, Any]

# From here on, a second round costs less than sending the whole array to everyone.
SCATTER_BYTES = 2**16


def gather(transport: Transport, tag: int, value: Any) -> list[Any]:
    """Every rank's Python value."""
    data = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
    return [pickle.loads(each.data) for each in transport.trade(tag, [data] * transport.size)]


def total(transport: Transport, tag: int, array: Array) -> Array:
    """Adds in the order of the ranks, so the bits don't depend on the hosts or on timing."""
    flat, size = array.reshape(-1), transport.size
    if size == 2 or array.nbytes < SCATTER_BYTES:
        return _add(_trade(transport, tag, [flat] * size)).reshape(array.shape)
    own_part = _add(_trade(transport, tag, np.array_split(flat, size)))
    return np.concatenate(_trade(transport, tag, [own_part] * size)).reshape(array.shape)


def concat(transport: Transport, tag: int, *arrays: Array) -> list[Array]:
    return [np.concatenate(parts) for parts in zip(*gather(transport, tag, arrays), strict=True)]


def broadcast(transport: Transport, tag: int, array: Array) -> Array:
    return gather(transport, tag, None if transport.rank else array)[0]


def all_to_all(transport: Transport, tag: int, values: Array, counts: Array) -> list[Array]:
    received = _trade(transport, tag, np.split(values, np.cumsum(counts)[:-1]))
    return [np.concatenate(received), np.array([len(each) for each in received], np.int32)]


def _trade(transport: Transport, tag: int, parts: Sequence[Array]) -> list[Array]:
    outgoing: list[Bytes] = [np.ascontiguousarray(each).view(np.uint8) for each in parts]
    return [each.view(parts[0].dtype) for each in transport.trade(tag, outgoing)]


def _add(terms: list[Array]) -> Array:
    if len({len(each) for each in terms}) > 1:
        raise UnsoundState("The workers' gradients differ in size. All must build the same model.")
    dtype = terms[0].dtype
    with np.errstate(all="ignore"):  # Loss scaling expects overflows.
        result = np.add(*terms[:2], dtype=np.float32 if dtype == np.float16 else dtype)
        for term in terms[2:]:
            result += term
        return result.astype(dtype, copy=False)
