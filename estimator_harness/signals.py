"""SIGINT and SIGTERM: the first asks for a clean stop, and the second exits at once.

with signals.handled() as stop:   # a signal raises Interrupted here...
    with stop.deferred():         # ...and here only sets stop.signal_number
        ...
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from estimator_harness.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignal:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._deferrals = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferrals += 1
        try:
            yield
        finally:
            self._deferrals -= 1

    def receive(self, signal_number: int, frame: Any = None) -> None:
        self.signal_number = signal_number
        if not self._deferrals:
            raise Interrupted(signal_number)


@contextlib.contextmanager
def handled() -> Iterator[StopSignal]:
    stop = StopSignal()
    if threading.current_thread() is not threading.main_thread():
        yield stop  # Only the main thread may handle signals.
        return
    previous = {number: signal.signal(number, stop.receive) for number in _SIGNALS}
    # A Python handler waits for TensorFlow to return. This descriptor is written at once.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    previous_descriptor = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    threading.Thread(target=_exit_on_second_signal, args=[read_end], daemon=True).start()
    try:
        yield stop
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        os.close(write_end)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _exit_on_second_signal(descriptor: int) -> None:
    count = 0
    with open(descriptor, "rb", buffering=0) as pipe:
        while byte := pipe.read(1):
            count += byte[0] in _SIGNALS
            if count == 2:
                os._exit(128 + byte[0])


def _forget_in_child() -> None:
    """A forked data loader's signals must not count as the run's."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignal):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run still needs it for its last step.


os.register_at_fork(after_in_child=_forget_in_child)
