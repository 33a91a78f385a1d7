"""Takes a script's evaluations, and decides which of them can use a model that it has kept.

The input's graph has a session of its own, so the input is exactly stock's. Its batches are fed
to the model.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators, evaluations
from estimator_harness.compat.tf_types import Estimator
from estimator_harness.graphs import fast_columns
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.reuse import causes
from estimator_harness.scripts.reuse.draws import DrawCounter, Draws
from estimator_harness.scripts.reuse.input_graph import InputGraph
from estimator_harness.scripts.reuse.model_graph import ModelGraph

# Enough for a script that scores its training set too, where that has other features.
_MAX_KEPT = 2


@dataclasses.dataclass(frozen=True, eq=False)
class _Kept:
    model: ModelGraph
    # All that the model's graph has followed from.
    causes: list[Any]
    table_files: list[Any]
    draws: Draws


class Evaluator:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._kept: list[_Kept] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def taking(self, estimator: Estimator) -> Iterator[None]:
        """The block calls the Estimator's `evaluate`."""
        with contextlib.ExitStack() as stack:
            if self._process.config.fast_columns:
                fields = estimators.model_fn_within(estimator, fast_columns.active)
                stack.enter_context(overriding(estimator, **fields))
            if evaluations.can_take_over(estimator) and self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
                own = _Evaluation(self._process, estimator, self._kept)
                stack.enter_context(own.file_use.watching(estimator))
                stack.enter_context(
                    evaluations.taking_over(estimator, needs_model=own.needs_model, run=own.run)
                )
            yield


class _Evaluation:
    def __init__(self, process: Process, estimator: Estimator, kept: list[_Kept]) -> None:
        self._process, self._estimator, self._kept = process, estimator, kept
        self._config, self.file_use = estimators.session_config(estimator), causes.FileUse()

    def needs_model(self, given: evaluations.Input) -> bool:
        self._input = InputGraph(given)
        self._causes = self._find_causes() if self._input.can_run_apart else None
        self._counter = DrawCounter(self._process.randomness)
        for kept in self._kept:
            if kept.causes == self._causes and kept.table_files == kept.model.table_files():
                kept.draws.repeat(self._process.randomness)
                self._kept.remove(kept)
                self._reused = kept
                return False
        return True

    def _find_causes(self) -> list[Any] | None:
        found = causes.in_python(self._estimator, tf.estimator.ModeKeys.EVAL)
        return found and [found, self._input.signature]

    def run(
        self, built: evaluations.Model | None, prefix: str, run_batches: Callable[..., None]
    ) -> dict[str, Any] | None:
        kept: _Kept | None
        if built is None:
            model, kept = self._reused.model, self._reused
        elif not self._input.can_run_apart:
            return None
        else:
            wants_native_kernels = self._process.config.native_kernels
            model = ModelGraph(built, self._input, self._config, wants_native_kernels)
            if not model.can_run_apart:
                return None
            kept = self._to_keep(model)
        try:
            values = self._score(model, prefix, run_batches)
        except BaseException:
            model.close_session()
            raise
        if not (kept and model.may_keep_session):
            model.close_session()
        self._kept += filter(None, [kept])
        while len(self._kept) > _MAX_KEPT:
            self._kept.pop(0).model.close_session()
        return values

    def _to_keep(self, model: ModelGraph) -> _Kept | None:
        if self.file_use.has_happened:
            return None
        if self._causes is None or self._causes != self._find_causes():
            return None
        draws, table_files = self._counter.draws(), model.table_files()
        if draws is None or table_files is None:
            return None
        return _Kept(model, self._causes, table_files, draws)

    def _score(
        self, model: ModelGraph, prefix: str, run_batches: Callable[..., None]
    ) -> dict[str, Any]:
        log, start = tf.get_logger().info, time.time()
        log("Starting evaluation at %s", time.strftime("%Y-%m-%dT%H:%M:%S"))
        update = model.start(prefix)
        with self._input.reading(model.positions, self._config) as read:

            def run_batch() -> bool:
                with contextlib.suppress(tf.errors.OutOfRangeError, StopIteration):
                    if (values := read()) is not None:
                        update(values)
                        return True
                return False

            run_batches(run_batch)
        values = model.results()
        log("Inference Time : %0.5fs", time.time() - start)
        log("Finished evaluation at %s", time.strftime("%Y-%m-%d-%H:%M:%S"))
        return values
