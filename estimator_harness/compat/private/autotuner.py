"""Keeps tf.data's autotuner from holding up the end of an iterator.

TensorFlow wakes that thread first, and tells it to stop a moment later. If the thread runs in
between, it goes back to sleep for up to a minute, and whatever ends the iterator waits for it.

A session can't be left to close on another thread. The process's exit would wait for an ordinary
thread, and aborts if a daemon thread returns from TensorFlow while Python is shutting down.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import patching
from estimator_harness.compat.private import datasets, sessions
from estimator_harness.compat.tf_types import Session

_THREADS = "/proc/self/task"


class IteratorEnder:
    """Ends what an iterator has been reading on another thread, so that its next start is quick."""

    def __init__(self, iterator: Any) -> None:
        nothing = tf.data.Dataset.range(0).map(
            lambda _: tf.experimental.Optional.empty(iterator.element_spec).get_value()
        )
        self._op = datasets.make_initializer(iterator, nothing)
        self._thread: threading.Thread | None = None

    def start(self, session: Session) -> None:
        self._thread = threading.Thread(target=session.run, args=[self._op])
        self._thread.start()

    def end_promptly(self, session: Session) -> None:
        """Ends it on the calling thread."""
        with _without_preemption():
            session.run(self._op, options=sessions.on_calling_thread())

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()


def close_promptly(session: Session) -> None:
    """Makes a session's `close` end its iterators without that wait."""
    close = type(session).close

    def prompt_close() -> None:
        patching.remove_override(session, "close")
        with _without_preemption():
            close(session)

    patching.override(session, close=prompt_close)


@contextlib.contextmanager
def _without_preemption() -> Iterator[None]:
    """Moves this process's threads to one core, where a woken thread doesn't preempt its waker."""
    if not os.path.isdir(_THREADS):  # Not Linux.
        yield
        return
    own = os.sched_getscheduler(0), os.sched_getaffinity(0)
    former = {}
    try:
        for thread in map(int, os.listdir(_THREADS)):
            with contextlib.suppress(OSError):  # It has ended, or the system says no.
                former[thread] = os.sched_getscheduler(thread), os.sched_getaffinity(thread)
                if former[thread][0] == os.SCHED_OTHER:
                    _schedule(thread, os.SCHED_BATCH, {min(own[1])})
        yield
    finally:
        for thread in map(int, os.listdir(_THREADS)):  # A new one has inherited the change.
            policy, cores = former.get(thread, own)
            if policy == os.SCHED_OTHER:
                with contextlib.suppress(OSError):
                    _schedule(thread, policy, cores)


def _schedule(thread: int, policy: int, cores: set[int]) -> None:
    os.sched_setaffinity(thread, cores)
    os.sched_setscheduler(thread, policy, os.sched_param(0))
