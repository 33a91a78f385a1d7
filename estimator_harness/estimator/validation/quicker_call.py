"""Finds out which of two calls with the same effect is quicker, while they do real work.

Validation uses it to choose between TensorFlow's thread pool and the calling thread. The second is
quicker for a small graph, but no rule says which graphs are small for a given machine.
"""

import statistics
import time
from collections.abc import Callable

Call = Callable[[], object]

# Making the second call takes a moment, which only many calls earn back.
_CALLS_BEFORE_COMPARING = 100
_CALLS_PER_TURN = 5
_TURNS = 12
# The second is meant to save the waking of threads, which a longer call does not notice.
_MAX_SECS = 0.005


class QuickerCall:
    def __init__(
        self,
        first: Call,
        make_second: Callable[[], Call],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._calls, self._make_second, self._clock = [first], make_second, clock
        self._secs: tuple[list[float], list[float]] = [], []
        self._count = 0
        self._chosen: Call | None = None

    def __call__(self) -> None:
        if self._chosen:
            self._chosen()
            return
        which = self._count // _CALLS_PER_TURN % len(self._calls)
        start = self._clock()
        self._calls[which]()
        self._secs[which].append(self._clock() - start)
        self._count += 1
        if self._count == _CALLS_BEFORE_COMPARING:
            self._start_comparing()
        elif self._count == _CALLS_BEFORE_COMPARING + _TURNS * _CALLS_PER_TURN:
            first, second = map(statistics.median, self._secs)
            self._chosen = self._calls[1 if second < first else 0]

    def _start_comparing(self) -> None:
        if statistics.median(self._secs[0]) > _MAX_SECS:
            self._chosen = self._calls[0]
        else:
            self._calls.append(self._make_second())
            self._secs[0].clear()
