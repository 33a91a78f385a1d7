"""Finds where a checkpoint keeps each tensor, so that one can be read in pieces.

TensorFlow's own reader loads a whole tensor, even for a slice of it. The index is a LevelDB table
with no compression, whose values are BundleEntryProtos.
"""

import dataclasses
from collections.abc import Iterator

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
    if not tf.io.gfile.exists(f"{prefix}.index"):
        return {}
    with tf.io.gfile.GFile(f"{prefix}.index", "rb") as file:
        entries = dict(_entries(file.read()))
    shards = tensor_bundle_pb2.BundleHeaderProto.FromString(entries.pop(b"")).num_shards
    found = {}
    for key, value in entries.items():
        entry = tensor_bundle_pb2.BundleEntryProto.FromString(value)
        if not (key.startswith(b"\0") or entry.slices):
            path = f"{prefix}.data-{entry.shard_id:05d}-of-{shards:05d}"
            found[key.decode()] = Place(path, entry.offset)
    return found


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
