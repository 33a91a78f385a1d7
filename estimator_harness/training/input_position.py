"""Where the training input stands, and how to get back there.

A position is a number of batches. To reach it, the input starts from the newest iterator state
that could be saved, or from its beginning, and skips the batches in between.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.config.schema import Config
from estimator_harness.errors import RunError
from estimator_harness.graphs import ancestry, pipelines
from estimator_harness.logs import logger
from estimator_harness.training.inputs import ModelInput
from estimator_harness.training.iterator_state import IteratorState
from estimator_harness.training.state import CheckpointFolder

_POSITION, _STATE = "input.json", "iterator.bin"


class InputPosition:
    def __init__(
        self,
        source: ModelInput,
        train_ops: set[tf.Operation],
        config: Config,
        *,
        repeated: bool,
        check_signal: Callable[[], None],
    ) -> None:
        self.batches = 0
        # Why the input can't be brought back exactly, as far as is known.
        self.inexact_causes: list[str] = []
        self._source = source
        self._train_ops = train_ops
        self._is_deterministic = config.deterministic
        self._check_signal = check_signal
        self._layout = {
            "workers": config.workers,
            "accumulate_steps": config.accumulate_steps,
            "repeated": repeated,
        }
        self._first_batch: str | None = None
        self._anchor: tuple[int, bytes] | None = None
        self._find_readers(train_ops)
        self._state = IteratorState(source, config.input_resume)

    def _find_readers(self, train_ops: set[tf.Operation]) -> None:
        """Finds the ops that take a batch: our iterator's, and those of any other input."""
        readers = set(filter(ancestry.reads_input, train_ops))
        self._own_reader: list[tf.Operation] = []
        if self._source.iterator is not None:
            handle = internals.iterator_handle(self._source.iterator)
            self._own_reader = [op for op in readers if op.inputs and op.inputs[0] is handle]
        self._other_readers = ancestry.in_order(readers - set(self._own_reader))
        if any(op.type.startswith("QueueDequeue") for op in readers) and any(
            op.type.startswith("RandomShuffleQueue") for op in train_ops
        ):
            self.inexact_causes.append(
                "the input comes through a shuffle queue, whose order depends on timing "
                "(return a tf.data.Dataset instead)"
            )

    @property
    def first_batch_fetches(self) -> list[tf.Tensor]:
        return [
            each for each in self._source.tensors if each.dtype not in (tf.variant, tf.resource)
        ]

    def record_first_batch(self, values: list[Any]) -> None:
        self._first_batch = _digest(values)

    def probe(self, session: Any) -> None:
        """Finds out before the first step how the input can be brought back, and how exactly."""
        self._state.probe(session)
        self.inexact_causes += pipelines.inexact_causes(
            pipelines.behind(self._train_ops), deterministic=self._is_deterministic
        )

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        if self.batches and (state := self._state.take(session)):
            self._anchor = self.batches, state
        if self._anchor:
            (folder.harness_files() / _STATE).write_bytes(self._anchor[1])
        position = {
            **self._layout,
            "batches": self.batches,
            "state_at_batch": self._anchor and self._anchor[0],
            "first_batch_sha256": self._first_batch,
        }
        (folder.harness_files() / _POSITION).write_text(json.dumps(position, indent=2) + "\n")

    def restore(self, session: Any, folder: CheckpointFolder) -> None:
        files = folder.harness_files(min(folder.rank, folder.saved_workers - 1))
        saved = json.loads((files / _POSITION).read_text())
        steps = saved["batches"] // saved["accumulate_steps"]
        self.batches = steps * self._layout["accumulate_steps"]
        changed = [key for key, value in self._layout.items() if saved[key] != value]
        if not changed:
            self._first_batch = saved["first_batch_sha256"]
            if saved["state_at_batch"] and self._own_reader:
                state = (files / _STATE).read_bytes()
                if self._state.restore(session, state):
                    self._anchor = saved["state_at_batch"], state
        elif changed != ["repeated"]:
            logger.info(
                "The run was saved with %s. Each worker's input starts anew and skips ahead %d "
                "steps, which is the same position if the global batches are the same.",
                " and ".join(f"{key}={saved[key]}" for key in changed if key != "repeated"),
                steps,
            )
        try:
            self._replay(session)
        except tf.errors.OutOfRangeError:
            raise RunError(
                f"The training input ends before step {steps}, where the run was saved. "
                "Restore the data that the run began with, or start a new run with warm_start."
            ) from None

    def _replay(self, session: Any) -> None:
        start = self._anchor[0] if self._anchor else 0
        if self._other_readers and start:
            self._skip(session, self._other_readers, start)
        readers = [*self._own_reader, *self._other_readers]
        if not readers or start == self.batches:
            return
        logger.info(
            "Skipping %d batches of input to reach the saved position.", self.batches - start
        )
        if start == 0:
            first, _ = session.run([self.first_batch_fetches, readers])
            if self._first_batch not in (None, _digest(first)):
                self.inexact_causes.append(
                    "the input's first batch is not the one that the run began with (the data "
                    "has changed, or the input draws random numbers that `seed` does not reach)"
                )
            start = 1
        self._skip(session, readers, self.batches - start)

    def _skip(self, session: Any, readers: list[tf.Operation], count: int) -> None:
        take = session.make_callable(readers)
        for _ in range(count):
            self._check_signal()
            take()


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, values):
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()
