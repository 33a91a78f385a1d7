"""Where the training input stands, and how to get back there.

A position is a number of batches. To reach it, the input starts from the newest iterator state
that could be saved, or from its beginning, and skips the batches in between.
"""

import collections
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import datasets
from estimator_harness.compat.tf_types import Session
from estimator_harness.config import seeds
from estimator_harness.config.schema import Config
from estimator_harness.errors import RunError
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.input.iterator_state import IteratorState
from estimator_harness.graphs import ancestry, pipelines
from estimator_harness.logs import logger
from estimator_harness.storage.checkpoint_folder import CheckpointFolder

# How long a replay waits for a queue that no QueueRunner fills.
_QUEUE_TIMEOUT = tf.compat.v1.RunOptions(timeout_in_ms=3000)

_POSITION_FILE = "input.json"
_STATE_FILE = "iterator.bin"


class InputPosition:
    def __init__(
        self,
        source: ModelInput,
        state: IteratorState,
        train_ops: set[tf.Operation],
        config: Config,
        *,
        first_step: int,
        step_increment: int,
        repeated: bool,
        check_signal: Callable[[], None],
    ) -> None:
        # Batches are numbered as if the input had begun at step 0. `origin` is the number of the
        # first batch that it gives.
        self.origin = self.batches = first_step * config.accumulate_steps
        # By the reader's name: how many more batches hooks have taken, less those not read.
        self.extra_reads: collections.Counter[str] = collections.Counter()
        # Why the input can't be brought back exactly, as far as is known.
        self.inexact_causes: list[str] = []
        self._source = source
        self._step_increment = step_increment
        self._train_ops = train_ops
        self._is_deterministic = config.deterministic
        # An iterator's state holds the seeds of its shuffles.
        self._has_secret_seeds = seeds.is_drawn(config.seed)
        self._check_signal = check_signal
        self._layout = {
            # With auto_wrap, each worker reads the whole input.
            "workers": 1 if config.auto_wrap else config.workers,
            "accumulate_steps": config.accumulate_steps,
            "repeated": repeated,
        }
        self.first_batch: str | None = None
        # The newest iterator state that could be saved, and the batch at which it was taken.
        self._anchor: tuple[int, bytes] | None = None
        self._extra_reads_at_anchor = 0
        self._is_iterator_ahead = False
        self._find_readers(train_ops)
        self._state = state

    def _find_readers(self, train_ops: set[tf.Operation]) -> None:
        """Finds the ops that take a batch: our iterator's, and those of any other input."""
        readers = set(filter(ancestry.reads_input, train_ops))
        saveables = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
        saved = ancestry.ancestors(spec.tensor for saveable in saveables for spec in saveable.specs)
        # The model's checkpoint holds a reader that went through make_saveable_from_iterator.
        # Skipping ahead would move it twice.
        self._saved_readers = {op.name for op in readers if op.inputs and op.inputs[0].op in saved}
        self.is_in_model_checkpoint = bool(self._saved_readers)
        self._own_reader: list[tf.Operation] = []
        if self._source.iterator is not None:
            handle = datasets.iterator_handle(self._source.iterator)
            own = (op for op in readers if op.inputs and op.inputs[0] is handle)
            self._own_reader = ancestry.in_order(own)
        self._first_readers = readers & ancestry.ancestors(self._source.tensors)
        self._other_readers = ancestry.in_order(readers - set(self._own_reader))
        if any(op.type.startswith("QueueDequeue") for op in readers) and any(
            op.type.startswith("RandomShuffleQueue") for op in train_ops
        ):
            self.inexact_causes.append(
                "the input comes through a shuffle queue, whose order depends on timing "
                "(return a tf.data.Dataset instead)"
            )

    @property
    def step(self) -> int:
        return self.batches // self._layout["accumulate_steps"]

    @property
    def is_at_origin(self) -> bool:
        return self.batches == self.origin

    def advance(self, missed_reads: int = 0) -> None:
        """Counts the batches of one step. A task whose input has ended has missed its reads."""
        self.batches += self._layout["accumulate_steps"] * self._step_increment
        if unread := missed_reads + self._step_increment - 1:
            self.extra_reads.subtract({op.name: unread for op in self._first_readers})

    @property
    def first_batch_fetches(self) -> list[tf.Tensor]:
        return [
            tensor
            for tensor in self._source.tensors
            if tensor.dtype not in (tf.variant, tf.resource)
        ]

    def record_first_batch(self, values: list[Any]) -> None:
        self.first_batch = _digest(values)

    def rewind_to(self, step: int) -> None:
        """Forgets the batches of an unfinished step, which the iterator has already given."""
        self.batches = step * self._layout["accumulate_steps"]
        self._is_iterator_ahead = True

    def probe(self, session: Session) -> None:
        """Finds out before the first step how the input can be brought back, and how exactly."""
        self._state.probe(session)
        self.inexact_causes += pipelines.inexact_causes(
            pipelines.behind(self._train_ops), deterministic=self._is_deterministic
        )

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        is_in_place = self.batches > self.origin and not self._is_iterator_ahead
        if is_in_place and (state := self._state.take(session)):
            self._anchor = self.batches, state
            self._extra_reads_at_anchor = sum(self.extra_reads[op.name] for op in self._own_reader)
        if self._anchor:
            write = folder.write_secret if self._has_secret_seeds else folder.write
            write(_STATE_FILE, self._anchor[1])
        position = {
            **self._layout,
            "batches": self.batches,
            "state_at_batch": self._anchor and self._anchor[0],
            "extra_reads": self.extra_reads,
            "extra_reads_at_state": self._extra_reads_at_anchor,
            "first_batch_sha256": self.first_batch,
        }
        folder.write_json(_POSITION_FILE, position)

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        saved = folder.read_json(_POSITION_FILE)
        steps = saved["batches"] // saved["accumulate_steps"]
        self.batches = steps * self._layout["accumulate_steps"]
        # The batches that hooks have already taken in this process.
        taken = self.extra_reads.copy()
        self.extra_reads.clear()
        self.extra_reads.update(saved.get("extra_reads", {}))
        self._extra_reads_at_anchor = saved.get("extra_reads_at_state", 0)
        changed = [key for key, value in self._layout.items() if saved[key] != value]
        if not changed:
            self.first_batch = saved["first_batch_sha256"]
            if saved["state_at_batch"] and self._own_reader:
                state = folder.read(_STATE_FILE)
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
            self._replay(session, taken)
        except tf.errors.OutOfRangeError:
            raise RunError(
                f"The training input ends before step {steps}, where the run was saved. "
                "Restore the data that the run began with, or start a new run with warm_start."
            ) from None

    def _replay(self, session: Session, taken: collections.Counter[str]) -> None:
        """Skips each reader ahead to its saved position, from the position in `taken`."""
        readers = [op.name for op in (*self._own_reader[:1], *self._other_readers)]
        by_steps = collections.Counter(dict.fromkeys(readers, self.batches - self.origin))
        for replica in self._own_reader[1:]:  # The first reader can skip for all of one iterator.
            by_steps[readers[0]] += self.batches - self.origin + self.extra_reads[replica.name]
            taken[replica.name] = self.extra_reads[replica.name]
        goal = self.extra_reads + by_steps
        if self._anchor:
            steps = self._anchor[0] - self.origin
            at_anchor = steps * len(self._own_reader) + self._extra_reads_at_anchor
            taken[self._own_reader[0].name] = at_anchor
        behind = goal - taken
        left = {name: count for name, count in behind.items() if name not in self._saved_readers}
        if not left:
            return
        logger.info("Skipping %d batches of input to reach the saved position.", max(left.values()))
        if not (taken or self.extra_reads or self._saved_readers or self._may_block(readers)):
            self._check_first_batch(session, readers)
            left = {name: count - 1 for name, count in left.items()}
        # Readers that a step runs together are skipped together.
        while count := min(filter(None, left.values()), default=0):
            names = [name for name in left if left[name]]
            self._skip(session, names, count)
            left = {name: left[name] - count for name in names}

    def _check_first_batch(self, session: Session, readers: list[str]) -> None:
        first, _ = session.run([self.first_batch_fetches, readers])
        if self.first_batch not in (None, _digest(first)):
            self.inexact_causes.append(
                "the input's first batch is not the one that the run began with (the data "
                "has changed, or the input draws random numbers that `seed` does not reach)"
            )

    def _may_block(self, readers: list[str]) -> bool:
        """Whether a reader's queue may only be filled by a hook, or by the steps themselves."""
        graph = tf.compat.v1.get_default_graph()
        runners = graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS)
        filled = {runner.queue.queue_ref.op for runner in runners}
        ops = ancestry.ancestors(map(graph.get_operation_by_name, readers))
        return any(
            op.type.startswith("QueueDequeue") and op.inputs[0].op not in filled for op in ops
        )

    def _skip(self, session: Session, readers: list[str], count: int) -> None:
        take = session.make_callable(readers)
        if self._may_block(readers):
            take = functools.partial(session.run, readers, options=_QUEUE_TIMEOUT)
        try:
            for _ in range(count):
                self._check_signal()
                take()
        except tf.errors.DeadlineExceededError:
            self.inexact_causes.append(
                "the input comes through a queue that is filled as the steps go, and so can't be "
                "skipped ahead (return a tf.data.Dataset instead)"
            )


def _digest(values: list[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, values):
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()
