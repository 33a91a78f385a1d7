"""Chooses between TensorFlow's thread pool and the calling thread, while both do real work.

The second is quicker for a small graph, but no rule says which graphs are small for a given
machine. The results have the same bits either way.
"""

import functools
import re
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from estimator_harness.cluster import environment
from estimator_harness.graphs import ancestry, pipelines, random_ops
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.kernels import library

Call = Callable[..., Any]

# Making the second call takes a moment, which only many calls earn back.
_CALLS_BEFORE_COMPARING = 100
_CALLS_PER_TURN = 5
_TURNS = 12
# The second is meant to save the waking of threads, which a longer call does not notice.
_MAX_SECS = 0.02
_PARALLEL_DATASETS = re.compile("Parallel.*Dataset|MapAndBatchDataset|ParseExampleDataset")


def of(build: Callable[..., Call], ops: Collection[tf.Operation]) -> Call:
    """`build(is_inline=...)` returns a session's callable that runs these ops."""
    # One thread can't run ops that wait for each other, and two callables don't share all state.
    types = ancestry.op_types(ops)
    may_wait = any(is_collective_op(op.name) for op in ops)
    may_wait |= any(map(ancestry.has_hidden_state, types))
    has_state = any("PyFunc" in name or random_ops.is_random(name) for name in types)
    if may_wait or has_state or _input_needs_the_pool(ops) or not library.can_flush_denormals():
        return build(is_inline=False)
    return QuickerCall(
        build(is_inline=False),
        lambda: functools.partial(library.flushing_denormals, build(is_inline=True)),
    )


def _input_needs_the_pool(ops: Collection[tf.Operation]) -> bool:
    """An iterator that an inline call starts, as for a new epoch, maps on one thread alone."""
    types = ancestry.op_types(pipelines.behind(set(ops)))
    return environment.inter_op_threads() > 2 and any(map(_PARALLEL_DATASETS.search, types))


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

    def __call__(self, *args: Any) -> Any:
        if self._chosen:
            return self._chosen(*args)
        which = self._count // _CALLS_PER_TURN % len(self._calls)
        start = self._clock()
        result = self._calls[which](*args)
        self._secs[which].append(self._clock() - start)
        self._count += 1
        if self._count == _CALLS_BEFORE_COMPARING:
            self._start_comparing()
        elif self._count == _CALLS_BEFORE_COMPARING + _TURNS * _CALLS_PER_TURN:
            first, second = map(statistics.median, self._secs)
            self._chosen = self._calls[1 if second < first else 0]
        return result

    def _start_comparing(self) -> None:
        if statistics.median(self._secs[0]) > _MAX_SECS:
            self._chosen = self._calls[0]
        else:
            self._calls.append(self._make_second())
            self._secs[0].clear()
