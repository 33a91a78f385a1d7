"""Finds where a checkpoint keeps each tensor, so that one can be read in pieces.

TensorFlow's own reader loads a whole tensor, even for a slice of it. The index is a LevelDB table
with no compression, whose values are BundleEntryProtos.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.internal.decoder import _DecodeVarint
from tensorflow.core.protobuf import tensor_bundle_pb2

_FOOTER_BYTES = 48


@dataclasses.dataclass(frozen=True)
class Place:
    file: str
    offset: int


def places(prefix: str) -> dict[str, Place]:
    """Leaves out the variables that were saved in parts. Empty for TensorFlow's first format."""
    shards, entries = _index(prefix)
    return {
        key: Place(f"{prefix}.data-{entry.shard_id:05d}-of-{shards:05d}", entry.offset)
        for key, entry in entries.items()
        if not entry.slices
    }


def row_spans(prefix: str) -> dict[str, tuple[int, int]]:
    """The first row and the one after the last, for each key that holds one part alone.

    TensorFlow 1's optimizers save the slot of a variable's part so, with the shape of the whole.
    """
    spans = {}
    for key, entry in _index(prefix)[1].items():
        if len(entry.slices) == 1 and (rows := entry.slices[0].extent[0]).length:
            spans[key] = rows.start, rows.start + rows.length
    return spans


def _index(prefix: str) -> tuple[int, dict[str, Any]]:
    """The number of data files, and each tensor's entry."""
    if not tf.io.gfile.exists(f"{prefix}.index"):
        return 0, {}
    with tf.io.gfile.GFile(f"{prefix}.index", "rb") as file:
        entries = dict(_entries(file.read()))
    shards = tensor_bundle_pb2.BundleHeaderProto.FromString(entries.pop(b"")).num_shards
    parse = tensor_bundle_pb2.BundleEntryProto.FromString
    return shards, {k.decode(): parse(v) for k, v in entries.items() if not k.startswith(b"\0")}


def _entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    *_, offset, size = _numbers(table[-_FOOTER_BYTES:], 0, 4)[0]
    for _, handle in _block(table[offset : offset + size]):
        offset, size = _numbers(handle, 0, 2)[0]
        yield from _block(table[offset : offset + size])


def _block(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A key is stored as the part that differs from the key before it."""
    restart_count = int.from_bytes(block[-4:], "little")
    position, end, key = 0, len(block) - 4 * (restart_count + 1), b""
    while position < end:
        (shared, own, size), position = _numbers(block, position, 3)
        key = key[:shared] + block[position : position + own]
        position += own + size
        yield key, block[position - size : position]


def _numbers(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = _DecodeVarint(data, position)
        numbers.append(number)
    return numbers, position
