"""Where the training input stands, and how to get back there.

A position is a number of batches. To reach it, the input starts from the newest iterator state
that could be saved, or from its beginning, and skips the batches in between.
"""

import hashlib
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.compat.errors import gist
from estimator_harness.config.schema import Config
from estimator_harness.errors import RunError, UsageError
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger
from estimator_harness.training.inputs import ModelInput
from estimator_harness.training.state import CheckpointFolder

# Beyond this, `auto` skips ahead: every checkpoint would pay for what only a restart needs.
MAX_STATE_BYTES = 16 * 2**20
# A larger state than this is taken so seldom that it costs this share of the time.
_SMALL_STATE_BYTES, _STATE_SHARE_OF_TIME = 2**17, 0.01

_POSITION, _STATE = "input.json", "iterator.bin"
_SEEDED_DATASETS = ("ShuffleDataset", "RandomDataset")
# Each shuffle writes this key into a state. One that has just run out does not, and would come
# back with the order of its first epoch.
_SEED_KEY = b"epoch_num_random_samples"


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
        self._mode = config.input_resume
        self._check_signal = check_signal
        self._layout = {
            "workers": config.workers,
            "accumulate_steps": config.accumulate_steps,
            "repeated": repeated,
        }
        self._first_batch: str | None = None
        self._anchor: tuple[int, bytes] | None = None
        self._next_state_at = 0.0
        self._find_readers(train_ops)
        self._saves_state = self._mode != "replay" and source.iterator is not None
        if source.iterator is not None:
            self._build_state_ops(source)
        elif self._mode == "state":
            raise _cannot_save("the input_fn returns tensors, not a Dataset")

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

    def _build_state_ops(self, source: ModelInput) -> None:
        handle = internals.iterator_handle(source.iterator)
        policy = 2  # Fail on state outside the iterator, rather than leave it out.
        state = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=policy)
        self._serialized = tf.io.serialize_tensor(state)
        self._saved = tf.compat.v1.placeholder(tf.string, [])
        self._deserialize = tf.raw_ops.DeserializeIterator(
            resource_handle=handle, serialized=tf.io.parse_tensor(self._saved, tf.variant)
        )
        pipeline = ancestry.ancestors([source.initializer])
        self._seeded_datasets = sum(op.type.startswith(_SEEDED_DATASETS) for op in pipeline)

    @property
    def first_batch_fetches(self) -> list[tf.Tensor]:
        return [
            each for each in self._source.tensors if each.dtype not in (tf.variant, tf.resource)
        ]

    def record_first_batch(self, values: list[Any]) -> None:
        self._first_batch = _digest(values)

    def probe(self, session: Any) -> None:
        """Finds out before the first step whether a state that is required can be saved."""
        if self._mode == "state":
            self._take_state(session)

    def _take_state(self, session: Any) -> bytes | None:
        start = time.monotonic()
        try:
            state = session.run(self._serialized)
        except tf.errors.OpError as error:
            if self._mode == "state":
                raise _cannot_save(gist(error)) from None
            self._give_up_on_state(f"can't be saved ({gist(error)})")
            return None
        if self._mode == "auto" and len(state) > MAX_STATE_BYTES:
            self._give_up_on_state(f"is large ({len(state) / 2**20:.0f} MiB)")
            return None
        if self._mode == "auto" and len(state) > _SMALL_STATE_BYTES:
            self._next_state_at = start + (time.monotonic() - start) / _STATE_SHARE_OF_TIME
        return state

    def _give_up_on_state(self, cause: str) -> None:
        self._saves_state = False
        logger.info("The input's state %s, so a resume skips ahead to its position.", cause)

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        is_due = self._saves_state and self.batches and time.monotonic() >= self._next_state_at
        state = self._take_state(session) if is_due else None
        if state is not None and state.count(_SEED_KEY) == self._seeded_datasets:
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
            if saved["state_at_batch"] and self._mode != "replay" and self._own_reader:
                self._load_state(session, saved["state_at_batch"], (files / _STATE).read_bytes())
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

    def _load_state(self, session: Any, batches: int, state: bytes) -> None:
        try:
            session.run(self._deserialize, {self._saved: state})
            self._anchor = batches, state
        except tf.errors.OpError as error:
            logger.warning("The input's saved state does not fit (%s).", gist(error))
            self._source.after_create_session(session, None)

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


def _cannot_save(cause: str) -> UsageError:
    return UsageError(
        f"input_resume is 'state', but the input's state can't be saved: {cause}. "
        "Set input_resume to 'auto' or 'replay'."
    )
