"""Tells whether an object that is not followed member by member has changed.

Reading a large data set at every call would cost more than some epochs do. So once a call has left
one unchanged, later calls of that kind compare a sample, and read it all only now and then.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import itertools
import os
import pickle
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from estimator_harness.objects.members import CONTAINERS

_SAMPLED_ITEMS = 256
# An object that is read more quickly than this is always read in full.
_CHEAP_SECS = 0.002
# The share of the time that reading a large one again may take.
_TIME_SHARE = 0.005
_MAX_REMEMBERED = 10_000


@dataclasses.dataclass
class _Reading:
    sample: bytes
    checksum: bytes
    secs: float
    at: float
    # The kinds of call that have left the object unchanged.
    trusted: set[str] = dataclasses.field(default_factory=set)
    # Whether it has ever changed in a way that its sample did not show.
    is_volatile: bool = False


class Checksums:
    """Remembers objects by their ids and samples, and so keeps none of them alive."""

    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}

    def before(self, value: Any, kind: str) -> bytes:
        known = self._trusted(value, kind)
        return known.checksum if known else self._read(value).checksum

    def after(self, value: Any, kind: str) -> bytes:
        known = self._trusted(value, kind)
        if known and time.monotonic() - known.at < known.secs / _TIME_SHARE:
            return known.checksum
        return self._read(value).checksum

    def trust(self, value: Any, kind: str) -> None:
        """Notes that a whole call of this kind has left the object unchanged."""
        if (reading := self._readings.get(id(value))) and not reading.is_volatile:
            reading.trusted.add(kind)

    def _trusted(self, value: Any, kind: str) -> _Reading | None:
        reading = self._readings.get(id(value))
        if reading and kind in reading.trusted and reading.sample == sample_of(value):
            return reading
        return None

    def _read(self, value: Any) -> _Reading:
        started = time.thread_time()
        checksum = checksum_of(value)
        reading = _Reading(b"", checksum, time.thread_time() - started, time.monotonic())
        former = self._readings.pop(id(value), None)
        if reading.secs > _CHEAP_SECS and _sampled(value) is not value:
            reading.sample = sample_of(value)
            if former and former.sample == reading.sample:
                reading.is_volatile = former.is_volatile or former.checksum != checksum
                reading.trusted = set() if reading.is_volatile else former.trusted
            if len(self._readings) > _MAX_REMEMBERED:
                self._readings.clear()
            self._readings[id(value)] = reading
        return reading


def checksum_of(value: Any) -> bytes:
    """Returns a checksum of an object's content. One that can't be read counts as unchanged."""
    if isinstance(value, np.memmap):  # Its file may be larger than the memory.
        value = _sampled(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest = hashlib.sha256(repr((value.dtype, value.shape)).encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return digest.digest()
    if is_table(value):
        return _table_checksum(value)
    if hasattr(type(value), "DESCRIPTOR") and hasattr(value, "SerializePartialToString"):
        return hashlib.sha256(value.SerializePartialToString(deterministic=True)).digest()
    if isinstance(value, io.IOBase | types.GeneratorType):
        return _position(value)
    return _pickle_checksum(value) or (os.urandom(8) if isinstance(value, Iterator) else b"")


def sample_of(value: Any) -> bytes:
    return str(len(value)).encode() + checksum_of(_sampled(value))


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _sampled(value: Any) -> Any:
    """Returns the object itself if it has no items to sample."""
    if isinstance(value, np.ndarray):
        return np.array(value.flat[:: _stride(value.size)])
    if is_table(value):
        return value.iloc[:: _stride(len(value))]
    if isinstance(value, list | tuple):
        return [*value[:: _stride(len(value))], *value[-1:]]
    if isinstance(value, CONTAINERS):  # Only its first items can be reached quickly.
        items = value.items() if isinstance(value, dict) else value
        return list(itertools.islice(items, _SAMPLED_ITEMS))
    return value


def _stride(count: int) -> int:
    return max(1, count // _SAMPLED_ITEMS)


def _table_checksum(table: Any) -> bytes:
    """Hashes a pandas table by its rows, since its pickle changes when pandas rearranges blocks."""
    try:
        rows = sys.modules["pandas"].util.hash_pandas_object(table).to_numpy()
    except TypeError:  # A cell holds a list.
        rows = _pickle_checksum([table.index.tolist(), table.to_numpy().tolist()])
    return hashlib.sha256(repr(list(getattr(table, "columns", ()))).encode() + bytes(rows)).digest()


def _position(reader: Any) -> bytes:
    """Returns a reader's position. If that is unknown it is random, so as to count as changed."""
    if isinstance(reader, types.GeneratorType):
        state = inspect.getgeneratorstate(reader)
        return state.encode() if state in ("GEN_CREATED", "GEN_CLOSED") else os.urandom(8)
    if reader.closed or reader.writable() or not reader.seekable():
        return b""
    try:
        return str(reader.tell()).encode()
    except OSError:  # A text file that is being iterated over.
        return os.urandom(8)


def _pickle_checksum(value: Any) -> bytes:
    for is_fast in (True, False):  # The fast way ignores sharing, and fails on a cycle.
        digest = hashlib.sha256()
        pickler = pickle.Pickler(types.SimpleNamespace(write=digest.update), protocol=4)
        pickler.fast = is_fast
        with contextlib.suppress(Exception):  # An object's own pickling may raise anything.
            pickler.dump(value)
            return digest.digest()
    return b""
