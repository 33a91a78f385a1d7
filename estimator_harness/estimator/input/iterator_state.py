"""Saves and restores the training iterator's state, for the pipelines where that is exact.

TensorFlow restores some dataset ops to another element than they were saved at, and says nothing.
So a state is taken only if every op is known to be exact. Any other input is replayed.
"""

import collections
import time

import tensorflow as tf

from estimator_harness.compat.private import datasets, op_facts
from estimator_harness.compat.private.errors import gist
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import UsageError
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.graphs import ancestry, pipelines
from estimator_harness.logs import logger

# Beyond this, `auto` skips ahead: every checkpoint would pay for what only a restart needs.
MAX_STATE_BYTES = 16 * 2**20
# A state larger than this is saved only so often that it takes the given share of the time.
_SMALL_STATE_BYTES = 2**17
_STATE_SHARE_OF_TIME = 0.01

# tests/estimator/test_iterator_state.py restores each of these at every position.
TRUSTED_DATASETS = frozenset(
    [
        "FixedLengthRecordDatasetV2",
        "ListDataset",
        "RangeDataset",
        "TFRecordDataset",
        "TensorDataset",
        "TensorSliceDataset",
        "TextLineDataset",
        "AssertCardinalityDataset",
        "CacheDataset",
        "ConcatenateDataset",
        "FilterDataset",
        "IgnoreErrorsDataset",
        "MapDataset",
        "OptionsDataset",
        "ParallelMapDatasetV2",
        "ParseExampleDatasetV2",
        "PrefetchDataset",
        "RepeatDataset",
        "RewriteDataset",
        "ScanDataset",
        "ShardDataset",
        "SkipDataset",
        "TakeDataset",
        "TakeWhileDataset",
        "UniqueDataset",
        "ZipDataset",
        "BatchDatasetV2",
        "DenseToSparseBatchDataset",
        "MapAndBatchDataset",
        "PaddedBatchDatasetV2",
        "ParallelBatchDataset",
        "RebatchDatasetV2",
        "UnbatchDataset",
        "FlatMapDataset",
        "GroupByWindowDataset",
        "InterleaveDataset",
        "LegacyParallelInterleaveDatasetV2",
        "ParallelInterleaveDatasetV4",
        "WindowDataset",
        "RandomDataset",
        "RandomDatasetV2",
        "ShuffleAndRepeatDataset",
        "ShuffleDataset",
    ]
)
_SEEDED = ("Shuffle", "RandomDataset")
# These keep part of their state in the dataset, where all its iterators share it.
_SHARING = (*_SEEDED, "CacheDataset")
# Ops that TensorFlow calls stateful, though a function that has them keeps no state.
_STATELESS = frozenset(
    [
        "Assert",
        "PrintV2",
        "ReadFile",
        "LookupTableFindV2",
        "LookupTableSizeV2",
        "Case",
        "If",
        "While",
        "StatefulPartitionedCall",
    ]
)
# Each seeded iterator writes this key into a state. One that has run out, or has yet to start,
# does not, and would come back with the order of its first epoch.
_SEED_KEY = b"epoch_num_random_samples"
# A buffer that has read ahead to a bad record saves that error, which no fix of the data would end.
_ERROR_KEYS = (b"error_message", b"_msg")


class IteratorState:
    """The state of a ModelInput's iterator. `mode` is the config's `input_resume`."""

    def __init__(self, source: ModelInput, mode: str) -> None:
        self._source = source
        self._mode = mode
        self._next_at = 0.0
        self._is_usable = self._is_taken = False
        if source.iterator is None:
            if mode == "state":
                raise _cannot_save("the input_fn returns tensors, not a Dataset")
            return
        handle = datasets.iterator_handle(source.iterator)
        policy = 2  # Fail on state outside the iterator, rather than leave it out.
        state = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=policy)
        self._serialized = tf.io.serialize_tensor(state)
        self._saved = tf.compat.v1.placeholder(tf.string, [])
        self._deserialize = tf.raw_ops.DeserializeIterator(
            resource_handle=handle, serialized=tf.io.parse_tensor(self._saved, tf.variant)
        )
        pipeline = ancestry.ancestors([source.initializer])
        self._seeded_datasets = sum(
            op.type.startswith(_SEEDED) for op in pipeline if datasets.is_dataset(op.type)
        )
        self._untrusted = _untrusted_datasets(pipeline)
        self._stateful = _stateful_calls(pipeline)
        self._is_usable = mode != "replay" and not (self._untrusted or self._stateful)
        self._is_taken = self._is_usable

    def probe(self, session: Session) -> None:
        """Reports, before the first step, if the iterator's state can't be saved."""
        if self._source.iterator is None or self._mode == "replay":
            return
        if self._mode == "state" and not self._untrusted:
            self._serialize(session)
        if not self._is_usable:
            log = logger.warning if self._mode == "state" else logger.info
            log(
                "TensorFlow can't be relied on to restore this input (it has %s), so a resume "
                "skips ahead to its position.",
                ", ".join(sorted(self._untrusted | self._stateful)),
            )

    def take(self, session: Session) -> bytes | None:
        """Returns the serialized state, if it would restore exactly and is worth its cost now."""
        start = time.monotonic()
        if not self._is_taken or start < self._next_at:
            return None
        state = self._serialize(session)
        if state is None:
            return None
        if self._mode == "auto" and len(state) > MAX_STATE_BYTES:
            self._give_up(f"is large ({len(state) / 2**20:.0f} MiB)")
            return None
        if self._mode == "auto" and len(state) > _SMALL_STATE_BYTES:
            self._next_at = start + (time.monotonic() - start) / _STATE_SHARE_OF_TIME
        is_complete = state.count(_SEED_KEY) == self._seeded_datasets
        return state if is_complete and not _holds_error(state) else None

    def restore(self, session: Session, state: bytes) -> bool:
        """Returns False, with the iterator at its start, for a state that can't be used."""
        if not self._is_usable or _holds_error(state):  # Earlier releases saved any state.
            return False
        try:
            session.run(self._deserialize, {self._saved: state})
        except tf.errors.OpError as error:
            logger.warning("The input's saved state does not fit (%s).", gist(error))
            self._source.after_create_session(session, None)
            return False
        return True

    def _serialize(self, session: Session) -> bytes | None:
        try:
            return session.run(self._serialized)
        except tf.errors.OpError as error:
            if self._mode == "state":
                raise _cannot_save(gist(error)) from None
            self._give_up(f"can't be saved ({gist(error)})")
            return None

    def _give_up(self, cause: str) -> None:
        self._is_taken = False
        logger.info("The input's state %s, so a resume skips ahead to its position.", cause)


def _holds_error(state: bytes) -> bool:
    return any(key in state for key in _ERROR_KEYS)


def _untrusted_datasets(pipeline: set[tf.Operation]) -> set[str]:
    """Names the dataset ops that TensorFlow may save and then restore wrongly."""
    outer = {op for op in pipeline if datasets.is_dataset(op.type)}
    inner = {node.op for op in pipeline for node in op_facts.nodes_in_functions(op)}
    inner = set(filter(datasets.is_dataset, inner))
    # TensorFlow refuses a generator by itself, and DatasetCardinality has no iterator.
    found = (inner | {op.type for op in outer}) - TRUSTED_DATASETS
    found -= {"GeneratorDataset", "DatasetCardinality"}
    found |= {f"{name} in a function" for name in inner if name.startswith(_SHARING)}
    found |= {
        f"{op.type} with many readers"
        for op in _reused(pipeline) & outer
        if op.type.startswith(_SHARING)
    }
    if any(op.type == "CacheDataset" and tf.get_static_value(op.inputs[1]) != b"" for op in outer):
        found.add("a file cache")
    if any(option.experimental_symbolic_checkpoint for option in pipelines.options(pipeline)):
        found.add("symbolic checkpoints")  # Each op then saves itself in another way.
    return found


def _reused(pipeline: set[tf.Operation]) -> set[tf.Operation]:
    """The ops whose dataset may have many iterators at once."""
    uses: collections.Counter[tf.Operation] = collections.Counter()
    for op in pipeline:
        for index, tensor in enumerate(op.inputs):
            if tensor.dtype == tf.variant and op.type != "DatasetCardinality":
                # A dataset that is captured or passed as a value is read any number of times.
                uses[tensor.op] += 1 if datasets.is_input_dataset(op, index) else 2
    return ancestry.ancestors(op for op, count in uses.items() if count > 1)


def _stateful_calls(pipeline: set[tf.Operation]) -> set[str]:
    """The types of the ops in the pipeline's functions whose state is outside the iterator."""
    return {
        node.op
        for op in pipeline
        for node in op_facts.nodes_in_functions(op)
        if (
            op_facts.is_stateful(node.op)
            and not datasets.is_dataset(node.op)
            and node.op not in _STATELESS
        )
        # Python that is declared stateless may not be, and a replay is exact either way.
        or (node.op == "PyFuncStateless" and not node.name.startswith(ancestry.PURE_PYTHON))
    }


def _cannot_save(cause: str) -> UsageError:
    return UsageError(
        f"input_resume is 'state', but the input's state can't be saved: {cause}. "
        "Set input_resume to 'auto' or 'replay'."
    )
