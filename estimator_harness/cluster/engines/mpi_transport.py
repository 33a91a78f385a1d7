"""The `mpi` engine's transport: MPI's non-blocking collectives. Loads without TensorFlow.

MPI pairs collectives up by their order, and can't cancel one. So a collective starts only when all
ranks have announced its round, and in the order in which rank 0 has seen that happen.
"""

import collections
import itertools
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from estimator_harness.cluster.engines.transport import Bytes, Round, RoundId, Transport

_ANNOUNCEMENT_TAG = 0
_ORDER_TAG = 1
# The length of the sender's part for the receiver.
_BODY = struct.Struct("<q")
_ROUND_ID = struct.Struct("<qqq")
_MESSAGE_BYTES = 64
# A wait spins at first, and then sleeps ever longer. A transfer goes on only while it is polled.
_SPIN_SECS = 0.002
_TRANSFER_SPIN_SECS = 5
_MAX_SLEEP_SECS = 0.005


class MpiTransport(Transport):
    def __init__(self, mpi: Any, timeout_secs: float, on_arrival: Callable[[], None]) -> None:
        """`mpi` is mpi4py's module. Returns once all ranks have called."""
        super().__init__(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size, timeout_secs, on_arrival)
        self._mpi = mpi
        # Requests, with the buffers that MPI may still use.
        self._sends: list[tuple[Any, bytes]] = []
        self._transfers: list[tuple[Any, Round, list[Bytes], Bytes]] = []
        # The rounds that all ranks have announced, and the order in which rank 0 wants them run.
        self._ready: dict[RoundId, Round] = {}
        self._order: collections.deque[RoundId] = collections.deque()
        self._moved_at = started = time.monotonic()
        on_arrival()
        self._communicator, request = mpi.COMM_WORLD.Idup()  # Apart from the user's own messages.
        while not request.Test():
            if time.monotonic() - started > timeout_secs:
                raise self._timeout_error(self.peers)
            self._idle()

    def _send(self, round: Round, header: bytes) -> None:
        for peer in self.peers:
            self._post(header + _BODY.pack(len(round.outgoing[peer])), peer, _ANNOUNCEMENT_TAG)

    def _post(self, message: bytes, peer: int, tag: int) -> None:
        self._sends.append((self._communicator.Isend(message, peer, tag), message))
        self._moved_at = time.monotonic()

    def _poll(self) -> None:
        status = self._mpi.Status()
        while message := self._communicator.Improbe(status=status):
            content = bytearray(_MESSAGE_BYTES)
            message.Recv(content)
            self._moved_at = time.monotonic()
            if status.tag == _ORDER_TAG:
                self._order.append(RoundId(*_ROUND_ID.unpack_from(content)))
            else:
                self._deliver(bytes(content))
        while self._order and self._order[0] in self._ready:
            self._start(self._ready.pop(self._order.popleft()))
        while self._transfers and self._transfers[0][0].Test():
            _, round, received, _ = self._transfers.pop(0)
            self._finish(round, received)
        self._sends = [send for send in self._sends if not send[0].Test()]

    def _read(self, peer: int, body: bytes) -> int:
        return _BODY.unpack_from(body)[0]

    def _move_data(self, round: Round) -> None:
        self._ready[round.id] = round
        if self.rank == 0:
            self._order.append(round.id)
            for peer in self.peers:
                self._post(_ROUND_ID.pack(*round.id), peer, _ORDER_TAG)

    def _start(self, round: Round) -> None:
        own = round.outgoing[self.rank]
        lengths = [round.arrivals.get(rank, len(own)) for rank in range(self.size)]
        incoming = np.empty(sum(lengths), np.uint8)
        senders = [rank for rank, length in enumerate(lengths) if length]
        if not round.is_gather:
            outgoing = np.concatenate(round.outgoing)
            counts = [len(part) for part in round.outgoing]
            request = self._communicator.Ialltoallv([outgoing, counts], [incoming, lengths])
        elif len(senders) == 1:
            outgoing = incoming
            incoming[: len(own)] = own
            request = self._communicator.Ibcast(incoming, senders[0])
        else:
            outgoing = own
            request = self._communicator.Iallgatherv(outgoing, [incoming, lengths])
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        received = [incoming[start:end] for start, end in bounds]
        self._transfers.append((request, round, received, outgoing))

    def _has_unsent(self) -> bool:
        return bool(self._sends)

    def _idle(self) -> None:
        quiet_secs = time.monotonic() - self._moved_at
        if quiet_secs < (_TRANSFER_SPIN_SECS if self._transfers else _SPIN_SECS):
            os.sched_yield()
        else:
            time.sleep(min(quiet_secs / 20, _MAX_SLEEP_SECS))
