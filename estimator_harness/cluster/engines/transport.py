"""All-gather and all-to-all of bytes, in any order and from any thread. Loads without TensorFlow.

    parts = transport.all_gather(key, data)

Workers come to a graph's ops in different orders, so calls pair up by their keys. A call makes one
or more *rounds*. A worker announces a round to each peer with a short message, and the data moves
once all have announced it. So a worker always knows whom it is waiting for, and can give a round
up if one of those has stopped. A subclass carries the messages and the data.
"""

import abc
import collections
import dataclasses
import itertools
import math
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimator_harness.errors import InconsistentState, RunError, WorkerLost

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# The most that a worker sends or receives in a round. It bounds the buffers, and MPI's counts.
ROUND_BYTES = 2**26
NO_BYTES: Bytes = np.empty(0, np.uint8)

# The keys of rounds without data, by which a worker says that it has stopped. Others are positive.
_FAILED, _REGROUPING, _LEAVING = -1, -2, -3
# The sender, the round's id, the length of the sender's longest part, and whether it gathers.
_HEADER = struct.Struct("<iqqqq?")


class RoundId(NamedTuple):
    # How often the workers have reconnected.
    epoch: int
    key: int
    # How many rounds of this key have come before it.
    number: int


@dataclasses.dataclass(eq=False)
class Round:
    id: RoundId
    # This worker's part for each rank, once it has come to the round.
    outgoing: Sequence[Bytes] = ()
    # What the subclass's `_read` has returned for each peer's message.
    arrivals: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The values of `is_gather` that the workers have announced, which must agree.
    kinds: set[bool] = dataclasses.field(default_factory=set)
    # The longest part that any worker has left to send, in this round and later ones.
    longest: int = 0
    is_moving: bool = False
    result: list[Bytes] | RunError | None = None
    # Set if its thread sleeps while another one polls.
    wake: threading.Event | None = None

    @property
    def is_gather(self) -> bool:
        return True in self.kinds


class Transport(abc.ABC):
    def __init__(
        self, rank: int, size: int, timeout_secs: float, on_arrival: Callable[[], None]
    ) -> None:
        """`on_arrival` is called whenever this worker is about to wait for the others."""
        self.rank, self.size = rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self._timeout_secs = timeout_secs
        self._on_arrival = on_arrival
        self._lock = threading.Lock()
        self._epoch = 0
        self._numbers: collections.Counter[int] = collections.Counter()
        self._rounds: dict[RoundId, Round] = {}
        # The rounds that a thread waits for, and the one of them whose thread polls for all.
        self._awaited: set[Round] = set()
        self._poller: Round | None = None
        # The last epoch in which each worker has stopped, which is infinite once it has left.
        self._stopped = [-1.0] * size
        self._leaving_round: Round | None = None
        # Set once a wait has timed out, after which no other is tried.
        self._stall: WorkerLost | None = None

    def all_gather(self, key: int, data: Bytes) -> list[Bytes]:
        """Returns every rank's data."""
        return self._transfer(key, [data] * self.size, is_gather=True)

    def all_to_all(self, key: int, parts: Sequence[Bytes]) -> list[Bytes]:
        """Sends each rank its part, and returns the part that each has sent."""
        return self._transfer(key, parts, is_gather=False)

    def reconnect(self) -> None:
        """Breaks off the others' rounds with this rank, and waits until they call it too."""
        self._transfer(_REGROUPING, [NO_BYTES] * self.size, is_gather=True)
        with self._lock:
            self._epoch += 1
            self._numbers.clear()
            self._rounds = {
                round_id: round
                for round_id, round in self._rounds.items()
                if round_id.epoch >= self._epoch or round_id.key == _LEAVING
            }

    def leave(self) -> None:
        """Breaks off the others' rounds with this rank, for good."""
        if self._leaving_round is None:
            with self._lock:
                self._leaving_round = self._announce(_LEAVING, [NO_BYTES] * self.size)
            self._wait(Round(self._leaving_round.id, result=[]))  # Only until the messages are out.

    def have_all_left(self) -> bool:
        """Leaves, and waits until the others have. Returns False if that times out."""
        self.leave()
        assert self._leaving_round is not None
        self._wait(self._leaving_round)
        return self._stall is None

    # A subclass implements these. All but `_idle` are called with the lock held.

    @abc.abstractmethod
    def _send(self, round: Round, header: bytes) -> None:
        """Sends each peer a message that begins with `header`, after all earlier ones."""

    @abc.abstractmethod
    def _poll(self) -> None:
        """Moves messages and data on without waiting, and gives each message to `_deliver`."""

    @abc.abstractmethod
    def _read(self, peer: int, body: bytes) -> Any:
        """Returns the peer's entry in `Round.arrivals`, from what has followed the header."""

    @abc.abstractmethod
    def _move_data(self, round: Round) -> None:
        """Starts a round that all have come to. `_finish` ends it, now or in a later poll."""

    @abc.abstractmethod
    def _has_unsent(self) -> bool: ...

    @abc.abstractmethod
    def _idle(self) -> None:
        """Returns when it is worth polling again."""

    def _transfer(self, key: int, parts: Sequence[Bytes], *, is_gather: bool) -> list[Bytes]:
        step = max(1, ROUND_BYTES // self.size)
        longest = max(map(len, parts))
        received = []
        for start in itertools.count(0, step):
            self._on_arrival()
            pieces = [part[start : start + step] for part in parts]
            with self._lock:
                if self._stall or (key > 0 and self._stopped[self.rank] >= self._epoch):
                    raise WorkerLost(str(self._stall or "A worker has left the others."))
                round = self._announce(key, pieces, longest - start, is_gather)
            self._wait(round)
            if not isinstance(round.result, list):
                raise round.result or WorkerLost(str(self._stall))
            received.append(round.result)
            if round.longest <= step:
                break
        if len(received) == 1:
            return received[0]
        return [np.concatenate(pieces) for pieces in zip(*received, strict=True)]

    def _announce(
        self, key: int, parts: Sequence[Bytes], longest: int = 0, is_gather: bool = True
    ) -> Round:
        epoch = 0 if key == _LEAVING else self._epoch  # A worker may leave in mid-reconnection.
        round = self._join(self.rank, RoundId(epoch, key, self._numbers[key]), longest, is_gather)
        self._numbers[key] += 1
        round.outgoing = parts
        self._send(round, _HEADER.pack(self.rank, *round.id, longest, is_gather))
        self._advance(round)
        return round

    def _deliver(self, message: bytes) -> None:
        peer, epoch, key, number, longest, is_gather = _HEADER.unpack_from(message)
        round = self._join(peer, RoundId(epoch, key, number), longest, is_gather)
        round.arrivals[peer] = self._read(peer, message[_HEADER.size :])
        affected_rounds = list(self._rounds.values()) if key < 0 else [round]
        for affected in affected_rounds:
            self._advance(affected)

    def _join(self, rank: int, round_id: RoundId, longest: int, is_gather: bool) -> Round:
        if round_id.key < 0:
            epoch = math.inf if round_id.key == _LEAVING else round_id.epoch
            self._stopped[rank] = max(self._stopped[rank], epoch)
        if (round := self._rounds.get(round_id)) is None:
            round = self._rounds[round_id] = Round(round_id)
        round.kinds.add(is_gather)
        round.longest = max(round.longest, longest)
        return round

    def _advance(self, round: Round) -> None:
        if not round.outgoing or round.is_moving or round.result is not None:
            return
        if len(round.arrivals) < len(self.peers):
            if (peer := self._stopped_peer(round)) is not None:
                self._finish(round, WorkerLost(f"Worker {peer} has left the others."))
        elif len(round.kinds) > 1:
            cause = "The workers' tensors differ in size. All must build the same model."
            self._finish(round, InconsistentState(cause))
        elif round.longest == 0:
            self._finish(round, [NO_BYTES] * self.size)
        else:
            round.is_moving = True
            self._move_data(round)

    def _stopped_peer(self, round: Round) -> int | None:
        """Returns a peer that has stopped, and so will never announce the round."""
        if round.id.key in (_FAILED, _LEAVING):
            return None
        since = math.inf if round.id.key == _REGROUPING else round.id.epoch
        return next((peer for peer in self._missing(round) if self._stopped[peer] >= since), None)

    def _missing(self, round: Round) -> list[int]:
        return [peer for peer in self.peers if peer not in round.arrivals]

    def _finish(self, round: Round, result: list[Bytes] | RunError) -> None:
        round.result = result
        self._rounds.pop(round.id, None)
        if round.wake:
            round.wake.set()
        if isinstance(result, RunError) and self._stopped[self.rank] < self._epoch:
            # TensorFlow now starts no more of the step's ops, and a peer may wait in one of them.
            self._announce(_FAILED, [NO_BYTES] * self.size)

    def _wait(self, round: Round) -> None:
        """One thread polls for all, and wakes each of the others only when its round is over."""
        started = time.monotonic()
        try:
            while self._is_pending(round, time.monotonic() - started):
                if round.wake:
                    round.wake.wait()
                else:
                    self._idle()
        finally:
            with self._lock:
                self._awaited.discard(round)
                if self._poller is round:
                    self._poller = None
                successor = None if self._poller else next(iter(self._awaited), None)
                if successor and successor.wake:
                    successor.wake.set()

    def _is_pending(self, round: Round, waited_secs: float) -> bool:
        with self._lock:
            if self._stall:
                return False
            self._awaited.add(round)
            self._poller = self._poller or round
            if self._poller is not round:
                round.wake = threading.Event()
                return round.result is None
            round.wake = None
            self._poll()
            if round.result is not None and not self._has_unsent():
                self._poller = None
                return False
            if waited_secs > self._timeout_secs:
                self._stall = self._timeout_error(self._missing(round) or self.peers)
            return self._stall is None

    def _timeout_error(self, ranks: Sequence[int]) -> WorkerLost:
        return WorkerLost(
            f"Worker {', '.join(map(str, ranks))} is frozen or dead: worker {self.rank} has waited "
            f"for more than {self._timeout_secs:g} s. If it is only slow, raise "
            "worker_timeout_secs."
        )
