"""How a process talks with one that it has started: a launcher and a worker, a search and a trial.

Each message is a line of JSON. That works through ssh, needs no port, and its end tells a child
that its parent has died.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from estimator_harness.signals import StopSignal

# Takes a validation's step and metric, and returns whether the search prunes the trial there.
AskSearch = Callable[[int, float], bool]


class Pipe:
    def __init__(self, incoming: int, outgoing: int) -> None:
        """Takes over two file descriptors."""
        # Unbuffered, so that `select`, a fork and an exec all find what has not been read.
        self._incoming = open(incoming, "rb", buffering=0)  # noqa: SIM115
        self._outgoing = open(outgoing, "wb")  # noqa: SIM115
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self._incoming.fileno()

    def send(self, **message: Any) -> None:
        """Sends a message. If the other end has died, `receive` will notice."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._outgoing.write(json.dumps(message).encode() + b"\n")
            self._outgoing.flush()

    def receive(self) -> dict[str, Any] | None:
        """Returns the next message, or None once the other end has closed."""
        with contextlib.suppress(OSError):
            for line in self._incoming:
                with contextlib.suppress(ValueError):  # A login's banner.
                    if isinstance(message := json.loads(line), dict):
                        return message
        return None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.receive, None)

    def close_outgoing(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._outgoing.close()

    def close_incoming(self) -> None:
        self._incoming.close()


class Parent:
    """A child's connection to its parent, which passes signals on and answers questions."""

    def __init__(self, pipe: Pipe, stop: StopSignal, on_death: Callable[[], None]) -> None:
        self._pipe = pipe
        self._verdicts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[stop, on_death], daemon=True).start()

    def ask_search(self, step: int, metric: float) -> bool:
        """Waits for the verdict, with no time limit, since a child dies with its parent."""
        self._pipe.send(question=[step, metric])
        return self._verdicts.get()

    def _listen(self, stop: StopSignal, on_death: Callable[[], None]) -> None:
        for message in self._pipe:
            if "signal" in message:
                stop.signal_number = message["signal"]
            else:
                self._verdicts.put(message["verdict"])
        on_death()
