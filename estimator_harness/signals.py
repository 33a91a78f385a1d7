"""Signals: the first asks for a clean stop, and a later SIGINT or SIGTERM exits at once.

with signals.handled() as stop:   # a signal raises Interrupted here...
    with stop.deferred():         # ...and here only sets stop.signal_number
        ...
"""

import contextlib
import os
import re
import select
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from estimator_harness import scratch
from estimator_harness.errors import Interrupted

# GNU timeout, for one, signals both a process and its group. That is one request.
REPEAT_SECS = 0.3

_TERMINATING = (signal.SIGINT, signal.SIGTERM)
# A closed terminal or a scheduler sends these. `nohup` and the user's own handlers come first.
_NOTICES = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (*_TERMINATING, *_NOTICES)
_END_OF_WATCH = b"\0"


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

    def receive(self, signal_number: int, frame: FrameType | None = None) -> None:
        if self.signal_number is None:  # Raising again would break off the clean-up.
            self.signal_number = signal_number
            if not self._deferrals:
                raise Interrupted(signal_number)


@contextlib.contextmanager
def handled(*, yields_to_handlers: bool = False) -> Iterator[StopSignal]:
    """Handles the stop signals in the block.

    With `yields_to_handlers`, a handler that the caller has set keeps SIGINT and SIGTERM too.
    """
    stop = StopSignal()
    if threading.current_thread() is not threading.main_thread():
        yield stop  # Only the main thread may handle signals.
        return
    numbers = [sig for sig in _TERMINATING if not (yields_to_handlers and _has_handler(sig))]
    numbers += filter(_is_unclaimed, _NOTICES)
    previous = {number: signal.getsignal(number) for number in numbers}
    # A Python handler waits for TensorFlow to return. This descriptor is written at once.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    previous_descriptor = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    watcher = threading.Thread(target=_watch, args=[read_end, previous_descriptor], daemon=True)
    watcher.start()
    try:
        for number in numbers:
            signal.signal(number, stop.receive)
        yield stop
    finally:
        with stop.deferred():
            if watcher.is_alive():  # A forked child has no watcher.
                os.write(write_end, _END_OF_WATCH)
                # It outlasts a signal's repeats, so that none reaches the caller's handler.
                watcher.join()
            signal.set_wakeup_fd(previous_descriptor)
            os.close(write_end)
            os.close(read_end)
            for number, handler in previous.items():
                if _is_ours(number):
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_stop_signals() -> None:
    """Makes a helper process ignore a scheduler's signals, since its parent will end it."""
    for number in (signal.SIGTERM, *filter(_is_unclaimed, _NOTICES)):
        signal.signal(number, _do_nothing)  # SIG_IGN would look like `nohup` to its children.


def ignore_notices() -> None:
    """Ignores the notices while the process exits, since SIGXCPU comes again every second."""
    for number in filter(_is_unclaimed, _NOTICES):
        signal.signal(number, signal.SIG_IGN)


def _do_nothing(signal_number: int, frame: FrameType | None) -> None:
    pass


def _is_unclaimed(number: int) -> bool:
    handler = signal.getsignal(number)
    if handler is not signal.SIG_DFL:
        return handler is _do_nothing or _is_handled(number)
    # Python doesn't know of a handler that C code has set, such as `faulthandler.register`.
    with contextlib.suppress(OSError):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            is_caught = int(caught[1], 16) & (1 << (number - 1))
            return not is_caught
    return True


def _has_handler(number: int) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and handler is not signal.default_int_handler


def _is_handled(number: int) -> bool:
    return isinstance(getattr(signal.getsignal(number), "__self__", None), StopSignal)


def _is_ours(number: int) -> bool:
    return number in _TERMINATING or (number in _NOTICES and _is_handled(number))


def _watch(descriptor: int, callers_descriptor: int) -> None:
    """Exits on a second request. The caller's own signals go on to it, as asyncio needs."""
    pending = select.poll()
    pending.register(descriptor, select.POLLIN)
    is_stopping = False
    numbers = b""
    while _END_OF_WATCH not in numbers:
        numbers = os.read(descriptor, 4096)
        if is_stopping:
            if terminating := set(numbers).intersection(_TERMINATING):
                scratch.remove()
                os._exit(128 + terminating.pop())
        elif any(map(_is_ours, numbers)):
            is_stopping = True
            # Repeats are taken after a wait, and not told by when they are read, since a busy
            # interpreter would make one look late.
            time.sleep(REPEAT_SECS)
            if pending.poll(0):
                numbers += os.read(descriptor, 4096)
        if callers_descriptor >= 0:
            with contextlib.suppress(OSError):
                os.write(callers_descriptor, bytes(n for n in numbers if n and not _is_ours(n)))


def _forget_in_child() -> None:
    """Resets the handlers, so that a forked data loader's signals don't count as the run's."""
    if taken := [*filter(_is_handled, STOP_SIGNALS)]:
        signal.set_wakeup_fd(-1)
        for number in taken:  # The run still needs the loader for its last step.
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


os.register_at_fork(after_in_child=_forget_in_child)
