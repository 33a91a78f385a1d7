"""The `local` engine's transport: shared memory, and sockets that the workers inherit.

Each worker has an inbox, which is a socket that all can send to, and a file in memory that all can
read. A message holds a small part itself, and says where a large one is in its sender's file.
Neither sockets nor files have a name, so no other process can reach them, and none outlives the
job.
"""

import collections
import contextlib
import dataclasses
import errno
import os
import select
import socket
import struct
from collections.abc import Callable, Iterator

import numpy as np

from estimator_harness.cluster.engines import shared_memory
from estimator_harness.cluster.engines.transport import Bytes, Round, Transport

# How many of the receiver's messages the sender has read, and the part's offset and length.
_BODY = struct.Struct("<qqq")
_INLINE = -1
_INLINE_BYTES = 1024
_MESSAGE_BYTES = 2048
_SLEEP_MILLISECONDS = 50


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """The file descriptors that one worker inherits."""

    rank: int
    inbox: int
    # By rank: the sending ends of the inboxes, and the files in memory.
    outboxes: list[int]
    memories: list[int]

    @property
    def descriptors(self) -> list[int]:
        return [self.inbox, *self.outboxes, *self.memories]


@contextlib.contextmanager
def endpoints(size: int) -> Iterator[list[Endpoint]]:
    """Yields each worker's endpoint. Leave the block once all workers have inherited theirs."""
    with contextlib.ExitStack() as stack:
        inboxes, outboxes, memories = [], [], []
        for _ in range(size):
            inbox, outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
            inboxes.append(stack.enter_context(inbox).fileno())
            outboxes.append(stack.enter_context(outbox).fileno())
            memories.append(shared_memory.create())
            stack.callback(os.close, memories[-1])
        yield [Endpoint(rank, inbox, outboxes, memories) for rank, inbox in enumerate(inboxes)]


class LocalTransport(Transport):
    def __init__(
        self, endpoint: Endpoint, timeout_secs: float, on_arrival: Callable[[], None]
    ) -> None:
        """Takes over the endpoint's descriptors."""
        super().__init__(endpoint.rank, len(endpoint.outboxes), timeout_secs, on_arrival)
        for descriptor in endpoint.descriptors:
            os.set_inheritable(descriptor, False)
        self._inbox = socket.socket(fileno=endpoint.inbox)
        self._outboxes = [socket.socket(fileno=descriptor) for descriptor in endpoint.outboxes]
        self._memories = [shared_memory.Memory(descriptor) for descriptor in endpoint.memories]
        self._blocks = shared_memory.Allocator(self._memories[self.rank])
        self._readable = select.poll()
        self._readable.register(self._inbox, select.POLLIN)
        # Messages that wait for room in a peer's inbox.
        self._unsent: dict[int, collections.deque[bytes]] = {}
        # Counts of messages: sent to every peer, read from each, and read by each.
        self._sent = 0
        self._read_from = dict.fromkeys(self.peers, 0)
        self._read_by = dict.fromkeys(self.peers, 0)
        # Blocks that a peer may not have read yet, each with the number of its message.
        self._lent: collections.deque[tuple[int, shared_memory.Block]] = collections.deque()

    def _send(self, round: Round, header: bytes) -> None:
        self._sent += 1
        if round.is_gather and len(round.kinds) == 1:
            offsets = dict.fromkeys(self.peers, self._share(round.outgoing[self.rank]))
        else:
            offsets = {peer: self._share(round.outgoing[peer]) for peer in self.peers}
        for peer, offset in offsets.items():
            part = round.outgoing[peer]
            body = _BODY.pack(self._read_from[peer], offset, len(part))
            inline = part.tobytes() if offset == _INLINE else b""
            self._unsent.setdefault(peer, collections.deque()).append(header + body + inline)
        self._flush()

    def _share(self, part: Bytes) -> int:
        """Returns the offset at which the peers find the part."""
        if len(part) <= _INLINE_BYTES:
            return _INLINE
        read_by_all = min(self._read_by.values())
        while self._lent and self._lent[0][0] <= read_by_all:
            self._blocks.free(self._lent.popleft()[1])
        block = self._blocks.allocate(len(part))
        self._lent.append((self._sent, block))
        self._memories[self.rank].view(block.offset, len(part))[:] = part
        return block.offset

    def _flush(self) -> None:
        for peer, messages in list(self._unsent.items()):
            try:
                while messages:
                    self._outboxes[peer].send(messages[0], socket.MSG_DONTWAIT)
                    messages.popleft()
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ENOBUFS):
                    continue
                # The peer has ended. If it has died, the launcher ends the job.
            del self._unsent[peer]

    def _poll(self) -> None:
        self._flush()
        while self._readable.poll(0):
            self._deliver(self._inbox.recv(_MESSAGE_BYTES))

    def _read(self, peer: int, body: bytes) -> Bytes:
        self._read_by[peer], offset, length = _BODY.unpack_from(body)
        self._read_from[peer] += 1
        if offset == _INLINE:
            return np.frombuffer(body[_BODY.size :], np.uint8)
        return self._memories[peer].view(offset, length).copy()

    def _move_data(self, round: Round) -> None:
        parts = round.arrivals | {self.rank: round.outgoing[self.rank]}
        self._finish(round, [parts[rank] for rank in range(self.size)])

    def _has_unsent(self) -> bool:
        return bool(self._unsent)

    def _idle(self) -> None:
        """Sleeps rather than spins, so that the input's threads can use the core."""
        self._readable.poll(1 if self._unsent else _SLEEP_MILLISECONDS)
