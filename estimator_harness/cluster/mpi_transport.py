"""Bytes between the ranks of an MPI job. Loads without TensorFlow.

MPI's own collectives pair up by their order, which a graph does not fix, can't be broken off, and
add floats in an order that depends on the hosts. Here each round is a set of point-to-point
messages under a tag of its own, and is polled.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from estimator_harness.errors import WorkerLost

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# MPI counts in 32 bits. A piece of exactly this size says that another follows.
PIECE_BYTES = 2**30
FIRST_TAG = 1

_NOTICE_TAG = 0
_REGROUPING, _LEAVING = "regrouping", "leaving"
# A wait spins at first, and then sleeps ever longer. A transfer goes on only while it is polled.
_SPIN_SECS, _TRANSFER_SPIN_SECS, _MAX_SLEEP_SECS = 0.002, 5, 0.005


class Transport:
    def __init__(self, mpi: Any, timeout_secs: float, on_arrival: Callable[[], None]) -> None:
        """`mpi` is mpi4py's module. Returns once all ranks have called."""
        self._mpi, self._timeout_secs, self._on_arrival = mpi, timeout_secs, on_arrival
        self.rank: int = mpi.COMM_WORLD.rank
        self.size: int = mpi.COMM_WORLD.size
        self.tag_count: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - FIRST_TAG
        # Set once a wait has timed out, after which no other is tried.
        self.stall: str | None = None
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._lock = threading.Lock()
        # MPI may still read and write the buffers of rounds that were broken off.
        self._unfinished: list[Any] = []
        self._connect()

    def _connect(self) -> None:
        """A new communicator, which no earlier message can reach."""
        self._on_arrival()
        communicator, request = self._mpi.COMM_WORLD.Idup()
        self._wait(lambda: [] if request.Test() else self._peers)
        self._communicator = communicator
        self._notices: dict[int, str] = {}
        self._own_notice: str | None = None

    def trade(self, tag: int, outgoing: Sequence[Bytes]) -> list[Bytes]:
        """Sends each rank its bytes, and returns what each has sent under the same tag."""
        self._on_arrival()
        with self._lock:
            links = {
                peer: _Link(self._mpi, self._communicator, peer, tag, outgoing[peer])
                for peer in self._peers
            }

        def unfinished() -> list[int]:
            waiting = [peer for peer, link in links.items() if not link.poll()]
            for peer in waiting:
                if self._notice_of(peer) and not links[peer].poll():  # It may have sent both.
                    raise WorkerLost(f"Worker {peer} has left the others.")
            return waiting

        try:
            self._wait(unfinished, lambda: any(link.is_moving for link in links.values()))
        except BaseException:
            self._unfinished.append(links)
            raise
        return [links[r].received() if r in links else outgoing[r] for r in range(self.size)]

    def reconnect(self) -> None:
        """Breaks off the others' rounds with this rank, and waits until they call it too."""
        self._on_arrival()
        self._tell(_REGROUPING)
        self._wait(lambda: [peer for peer in self._peers if not self._notice_of(peer)])
        if _LEAVING in self._notices.values():
            raise WorkerLost("A worker has left the others.")
        self._connect()

    def leave(self) -> None:
        """Breaks off the others' rounds with this rank, for good."""
        self._tell(_LEAVING)

    def have_all_left(self) -> bool:
        """Waits for that, after `leave`."""
        with contextlib.suppress(WorkerLost):
            self._wait(lambda: [peer for peer in self._peers if self._notice_of(peer) != _LEAVING])
        return self.stall is None

    def _tell(self, notice: str) -> None:
        with self._lock:
            if notice != self._own_notice:
                self._own_notice = notice
                send = self._communicator.isend
                self._unfinished += [send(notice, peer, _NOTICE_TAG) for peer in self._peers]

    def _notice_of(self, peer: int) -> str | None:
        while message := self._communicator.improbe(peer, _NOTICE_TAG):
            self._notices[peer] = message.recv()
        return self._notices.get(peer)

    def _wait(
        self, awaited: Callable[[], list[int]], is_moving: Callable[[], bool] = lambda: False
    ) -> None:
        """Until `awaited`, which polls, returns no ranks."""
        started = time.monotonic()
        while self.stall is None:
            with self._lock:
                if not (ranks := awaited()):
                    return
            waited = time.monotonic() - started
            if waited > self._timeout_secs:
                self.stall = (
                    f"Worker {', '.join(map(str, ranks))} is frozen or dead: worker {self.rank} "
                    f"has waited for more than {self._timeout_secs:g} s. If it is only slow, "
                    "raise worker_timeout_secs."
                )
            elif waited < _SPIN_SECS or (waited < _TRANSFER_SPIN_SECS and is_moving()):
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, _MAX_SLEEP_SECS))
        raise WorkerLost(self.stall)


class _Link:
    """One round's message to a peer, and that peer's message back."""

    def __init__(self, mpi: Any, communicator: Any, peer: int, tag: int, data: Bytes) -> None:
        self._mpi, self._communicator, self._peer, self._tag = mpi, communicator, peer, tag
        self._requests = [
            communicator.Isend([data[start : start + PIECE_BYTES], mpi.BYTE], peer, tag)
            for start in range(0, len(data) + 1, PIECE_BYTES)
        ]
        self._pieces: list[Bytes] = []
        self._status = mpi.Status()
        self._expects_more, self._is_done = True, False

    @property
    def is_moving(self) -> bool:
        return bool(self._pieces) and not self._is_done

    def poll(self) -> bool:
        """Returns whether both messages are through."""
        while self._expects_more and (
            message := self._communicator.Improbe(self._peer, self._tag, self._status)
        ):
            piece = np.empty(self._status.Get_count(self._mpi.BYTE), np.uint8)
            self._requests.append(message.Irecv([piece, self._mpi.BYTE]))
            self._pieces.append(piece)
            self._expects_more = len(piece) == PIECE_BYTES
        if not self._expects_more and not self._is_done:
            self._is_done = self._mpi.Request.Testall(self._requests)
        return self._is_done

    def received(self) -> Bytes:
        return self._pieces[0] if len(self._pieces) == 1 else np.concatenate(self._pieces)
