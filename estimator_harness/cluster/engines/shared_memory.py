"""Files in memory that one process writes and others read, and that grow as they are needed.

`multiprocessing.shared_memory` has names in /dev/shm, which outlive a killed job, and which a
container limits to 64 MB.
"""

import collections
import mmap
import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from estimator_harness.cluster.engines.transport import NO_BYTES, Bytes


def create() -> int:
    """Returns the descriptor of an empty file that has no name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("estimator-harness")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Memory:
    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor."""
        self.descriptor = descriptor
        self._mapped = NO_BYTES
        weakref.finalize(self, os.close, descriptor)

    def view(self, offset: int, length: int) -> Bytes:
        if offset + length > len(self._mapped):  # The file has grown.
            self._mapped = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._mapped[offset : offset + length]


class Block(NamedTuple):
    offset: int
    capacity: int


class Allocator:
    """Hands out blocks whose capacities are powers of two, so that later steps reuse them."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._end = self._file_size = 0
        self._free: dict[int, list[Block]] = collections.defaultdict(list)

    def allocate(self, length: int) -> Block:
        capacity = 1 << (length - 1).bit_length()
        if self._free[capacity]:
            return self._free[capacity].pop()
        block = Block(self._end, capacity)
        self._end += capacity
        if self._end > self._file_size:
            self._file_size = 2 * self._end  # A page takes no memory until it is written.
            os.ftruncate(self._memory.descriptor, self._file_size)
        return block

    def free(self, block: Block) -> None:
        self._free[block.capacity].append(block)
