"""Lets one worker run the script's own code, for as long as that takes, while the others wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from estimator_harness.cluster.collective import Collective
from estimator_harness.errors import WorkerLost
from estimator_harness.signals import StopSignal

_KEEP_ALIVE_SECS = 0.5


class Turns:
    """The worker that has the turn sends keep-alives from a thread, so that no other times out."""

    def __init__(
        self, collective: Collective, stop: StopSignal, on_signal: Callable[[int], None]
    ) -> None:
        """`on_signal` is called on all workers at once, unless they are in a call of `train`."""
        self._collective, self._stop, self._on_signal = collective, stop, on_signal
        self._is_training = False
        self._has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def take(self) -> None:
        if self._collective.size > 1:
            self._has_ended.clear()
            self._thread = threading.Thread(target=self._keep_alive, daemon=True)
            self._thread.start()

    def pass_on(self, message: Any = None) -> None:
        self.drop()
        self._exchange([message])

    def drop(self) -> None:
        if self._thread is not None:
            self._has_ended.set()
            self._thread.join()
            self._thread = None

    def wait(self, turns: int = 1) -> Any:
        """Returns the message that has ended the last of that many turns."""
        message = None
        for _ in range(turns):
            while not (passed := self._exchange([])):
                pass
            message = passed[0]
        return message

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Leaves signals to the training loop, which saves before it stops."""
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def on_rank_0(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0, and returns its result on every worker."""
        return self.wait() if self._collective.rank else self._work(work, is_shared=True)

    def one_by_one(self, work: Callable[[], Any]) -> Any:
        self.wait(self._collective.rank)
        result = self._work(work, is_shared=False)
        self.wait(self._collective.size - 1 - self._collective.rank)
        return result

    def _work(self, work: Callable[[], Any], *, is_shared: bool) -> Any:
        self.take()
        try:
            result = work()
        finally:
            self.drop()
        self.pass_on(result if is_shared else None)
        return result

    def _keep_alive(self) -> None:
        with contextlib.suppress(WorkerLost):  # The main thread's next exchange raises it.
            while not self._has_ended.wait(_KEEP_ALIVE_SECS):
                self._exchange([])

    def _exchange(self, messages: list[Any]) -> list[Any]:
        signal_number = None if self._is_training else self._stop.signal_number
        everyone = self._collective.all_gather_object("turn", (messages, signal_number))
        if received := next((number for _, number in everyone if number), None):
            self._on_signal(received)
        return [message for sent, _ in everyone for message in sent]
