"""The batch that one worker would read for a step, which is what the model_fn is given."""

import contextlib
import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, batching
from estimator_harness.logs import logger
from estimator_harness.parallel import fields
from estimator_harness.parallel.fields import Arrays, Dense, Field, Ragged, Sparse

Feeds = Mapping[Any, Any]


class Reading(enum.Enum):
    # Every worker reads the whole batch.
    SAME = enum.auto()
    # Each reads a shard of its own.
    SHARDS = enum.auto()
    # What they read depends on timing, so all take what rank 0 has read.
    RANK_0 = enum.auto()
    # Each is a task with an input of its own, which may end before the others' do.
    TASKS = enum.auto()


class DifferentBatches(UsageError):
    """The workers were to read the same input, and have not."""


def end_of_input() -> Exception:
    return tf.errors.OutOfRangeError(None, None, "The input of every task has ended.")


@dataclasses.dataclass(frozen=True)
class BatchValues:
    """The values of one read of the global batch.

    `own` and `whole` have an entry for each field.
    """

    # What this worker has read first.
    own: list[Arrays]
    whole: list[Arrays]
    # The values of `GlobalBatch.others`.
    others: list[Any]


class GlobalBatch:
    def __init__(
        self,
        batch: Any,
        collective: Collective,
        *,
        reading: Reading,
        reads_per_step: int,
        dataset: tf.Operation | None,
        per_slot_size: int | None,
        has_fixed_parts: bool = True,
        may_be_copies: bool = True,
    ) -> None:
        """`batch` has the features and the labels that one read of the input gives.

        The last two are for tasks: whether their batches are always there and of one size, and
        whether they may all be the same.
        """
        self._collective = collective
        self._reading = reading
        self.reads_per_step = reads_per_step
        # How many batches of the input make one step's.
        readers = collective.size if reading in (Reading.SHARDS, Reading.TASKS) else 1
        self.parts = reads_per_step * readers
        self._fixed_parts = self.parts if has_fixed_parts else None
        self._may_be_copies, self._has_read = may_be_copies, False
        # How many tasks gave a batch to the last read, and whether this one gave none.
        self.joined_count, self.missed_reads = 1, 0
        # Whether the plain graph has its batch only if a run feeds it.
        self.needs_feeding = self.parts > 1 or reading is Reading.RANK_0
        # Whether `read` gives all that a step takes from the input.
        self.is_readable = True
        self.are_copies = reading is Reading.SAME and collective.size > 1
        self._per_slot_size = per_slot_size
        self._is_batched = dataset is not None and batching.ends_in_batching(dataset)
        self._may_be_transposed = dataset is not None and batching.may_transpose_batches(dataset)
        named = _named_leaves(batch)
        paddings = (dataset and batching.padding_values(dataset)) or [None] * len(named)
        found = {
            id(leaf): self._field(name, leaf, padding)
            for (name, leaf), padding in zip(named, paddings, strict=False)
        }
        self.fields = [field for field in found.values() if field]
        self.others = _other_tensors(batch, self.fields)
        # For each field, the tensors that a run may feed, and those that the model gets.
        self._inlets: list[list[tf.Tensor]] = []
        self.tensors: list[list[tf.Tensor]] = []
        with tf.name_scope("harness_batch"):
            given = {key: self._hand_over(field) for key, field in found.items() if field}
        self.value = tf.nest.map_structure(lambda leaf: given.get(id(leaf), leaf), batch)

    @property
    def runs_on_own_rows(self) -> bool:
        """Whether a step can use each worker's batch as its slice, and leave it where it is."""
        is_joined = (
            self._reading is Reading.SHARDS and self.reads_per_step == 1 and bool(self.fields)
        )
        return is_joined and all(
            isinstance(field, Dense)
            and field.axis == 0
            and field.tensors[0].shape[1:].is_fully_defined()
            for field in self.fields
        )

    def _field(self, name: str, leaf: Any, padding: Any) -> Field | None:
        if isinstance(leaf, tf.SparseTensor):
            tensors = [leaf.indices, leaf.values, leaf.dense_shape]
            return Sparse(name, tensors, leaf.shape, self._fixed_parts)
        if isinstance(leaf, tf.RaggedTensor):
            return Ragged(name, [leaf.flat_values, *leaf.nested_row_splits])
        is_data = isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.resource, tf.variant)
        if is_data and leaf.shape.rank != 0:
            return Dense(name, [leaf], self._axis_of_rows(name, leaf.shape), padding)
        tensors = [part for part in tf.nest.flatten(leaf, True) if isinstance(part, tf.Tensor)]
        if self.needs_feeding and any(map(ancestry.reads_input, ancestry.ancestors(tensors))):
            raise self._refusal(f"{name} has no rows")
        self.is_readable &= all(tensor.dtype not in (tf.resource, tf.variant) for tensor in tensors)
        return None

    def _axis_of_rows(self, name: str, shape: tf.TensorShape) -> int:
        """Finds the axis, since a `map` after the batching may have made a tensor time-major."""
        if self.parts == 1 or self._is_batched:
            return 0
        dims = [None, None] if shape.rank is None else shape.as_list()
        size = self._per_slot_size
        fitting = [axis for axis, length in enumerate(dims) if length in (None, size)]
        if not self._may_be_transposed:
            return fitting[0] if fitting and size else 0
        if len(dims) > 1 and len(fitting) != 1:
            raise self._refusal(f"it is not known along which axis {name} has its rows")
        return fitting[0] if fitting else 0

    def _hand_over(self, field: Field) -> Any:
        inlets = field.tensors
        if self.needs_feeding:
            # The default, of the wrong size, only shows which ops the batch comes from.
            shapes = field.joined_shapes(self._fixed_parts)
            inlets = [
                _with_default(_with_default(inlet, None), shape)
                for inlet, shape in zip(inlets, shapes, strict=True)
            ]
        self._inlets.append(inlets)
        # An op that waits for a fed tensor's op would run it, and so read another batch.
        self.tensors.append([tf.identity(inlet) for inlet in inlets])
        return field.assemble(self.tensors[-1])

    def is_read_by(self, ops: set[tf.Operation]) -> bool:
        return any(tensor.op in ops for tensors in self._inlets for tensor in tensors)

    def read(self, run: Callable[..., Any], feeds: Feeds, *, is_alone: bool = False) -> BatchValues:
        """Takes the next batch from the input, with a session's `run`.

        All workers call it, unless one `is_alone`. Its own rows then stand in for the others'.
        """
        fetches = [field.tensors for field in self.fields], self.others
        if self._reading is Reading.TASKS and not is_alone:
            return self._read_of_tasks(lambda: run(fetches, feeds))
        with self._checking_first_read(is_alone):
            reads = [run(fetches, feeds) for _ in range(self.reads_per_step)]
        own = [[list(map(np.asarray, arrays)) for arrays in read] for read, _ in reads]
        everyone = [own]
        if is_alone:
            everyone *= self.parts // self.reads_per_step
        elif self._reading is Reading.SHARDS:
            everyone = self._collective.all_gather_object("batch", own)
        elif self._reading is Reading.RANK_0:
            sent = own if self._collective.rank == 0 else []
            everyone = self._collective.all_gather_object("batch", sent)[:1]
        if self.parts == 1:
            return BatchValues(own[0], everyone[0][0], reads[0][1])
        joined = [self._join(turn, in_turns=True) for turn in zip(*everyone, strict=True)]
        return BatchValues(own[0], self._join(joined, in_turns=False), reads[0][1])

    @contextlib.contextmanager
    def _checking_first_read(self, is_alone: bool) -> Iterator[None]:
        """An input that is empty on some workers alone is not the same on all."""
        if self._has_read or is_alone or not self.are_copies:
            yield
            return
        self._has_read, end = True, None
        try:
            yield
        except tf.errors.OutOfRangeError as error:
            end = error
        if len(set(self._collective.all_gather_object("has a batch", end is None))) > 1:
            raise DifferentBatches(DIFFERENT_BATCHES)
        if end:
            raise end

    def _read_of_tasks(self, read_own: Callable[[], Any]) -> BatchValues:
        try:
            by_field, others = read_own()
            own = [list(map(np.asarray, arrays)) for arrays in by_field], others
        except tf.errors.OutOfRangeError:
            own = None
        given = list(filter(None, self._collective.all_gather_object("batch", own)))
        if not given:
            raise end_of_input()
        self.joined_count, self.missed_reads = len(given), int(own is None)
        parts = [part for part, _ in given]
        if not self._has_read and len(parts) > 1 and len(set(map(_digest, parts))) == 1:
            self._on_copies()
        self._has_read = True
        # A task whose input has ended feeds another's batch, so that it does not read again.
        first, others = own or given[0]
        return BatchValues(first, self._join(parts, in_turns=False), others)

    def _on_copies(self) -> None:
        if not self._may_be_copies:
            raise UsageError(
                "The tasks have read the same batch, so each would train on the same records. Have "
                "each read a shard of its own, call context.wrap_dataset, or set auto_wrap."
            )
        logger.warning(
            "All tasks have read the same first batch, so more tasks add nothing to a step. Give "
            "each a shard of its own, or a shuffle with no seed."
        )

    def _join(self, parts: Sequence[list[Arrays]], *, in_turns: bool) -> list[Arrays]:
        if len(parts) == 1:
            return parts[0]
        counts = [self.count_rows(part) for part in parts]
        if None in counts:
            raise self._refusal("its tensors differ in their numbers of rows")
        self._check_rows_come_first(parts[0])
        order = fields.in_turns([count or 0 for count in counts]) if in_turns else None
        joined = []
        for field, arrays in zip(self.fields, zip(*parts, strict=True), strict=True):
            try:
                whole = field.concat(arrays)
            except fields.CannotJoin as cause:
                raise self._refusal(f"{field.name} {cause}") from None
            joined.append(whole if order is None else field.take(whole, order))
        return joined

    def _check_rows_come_first(self, values: list[Arrays]) -> None:
        """Refuses a generator's time-major batches, which show only in their sizes."""
        size = self._per_slot_size
        for field, (array, *_) in zip(self.fields, values, strict=True):
            if size and isinstance(field, Dense) and not (self._is_batched or field.axis):
                is_fixed = field.tensors[0].shape[1:2].is_fully_defined()
                if not is_fixed and array.ndim > 1 and array.shape[0] > size == array.shape[1]:
                    raise self._refusal(f"{field.name} has its rows along its second axis")

    def count_rows(self, values: list[Arrays]) -> int | None:
        """Returns the number of rows, or None unless all fields have equally many."""
        counts = {field.count(arrays) for field, arrays in zip(self.fields, values, strict=True)}
        return counts.pop() if len(counts) == 1 else None

    def first_rows(self, values: list[Arrays], count: int) -> list[Arrays]:
        rows = np.arange(count)
        return [field.take(arrays, rows) for field, arrays in zip(self.fields, values, strict=True)]

    def feeds(self, values: BatchValues) -> dict[tf.Tensor, Any]:
        """Returns the feeds with which a run takes `values`, and does not read the input."""
        sources = zip((field.tensors for field in self.fields), values.own, strict=True)
        inlets = zip(self._inlets, values.whole, strict=True)
        return {
            tensor: array
            for tensors, arrays in ((self.others, values.others), *sources, *inlets)
            for tensor, array in zip(tensors, arrays, strict=True)
            if tensor.graph.is_feedable(tensor)
        }

    def check_is_same(self, values: BatchValues) -> None:
        if not self.are_copies:
            return
        digests = self._collective.all_gather_object("batch's digest", _digest(values.whole))
        if len(set(digests)) > 1:
            raise DifferentBatches(DIFFERENT_BATCHES)

    def _refusal(self, cause: str) -> UsageError:
        fix = "Set auto_wrap" if self.reads_per_step == 1 else "Leave accumulate_steps at 1"
        if self._reading is Reading.TASKS:
            fix = "Use SyncReplicasOptimizer"
        return UsageError(
            f"A step joins {self.parts} batches of the training input into one, but {cause}. "
            f"{fix}, or have the input_fn end in batch or padded_batch, and do the rest in the "
            "model_fn."
        )


DIFFERENT_BATCHES = (
    "The workers have read different batches, so slices of them would leave rows out. With "
    "auto_wrap, each worker must read the whole input: don't shard it by task, seed what it draws "
    "in other ways than from TensorFlow, `random` or `np.random`, and let no hook of the chief's "
    "alone take batches from it."
)


def _digest(values: list[Arrays]) -> bytes:
    digest = hashlib.sha256()
    for arrays in values:
        for array in arrays:
            is_text = array.dtype == object
            digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
    return digest.digest()


def _other_tensors(batch: Any, known: list[Field]) -> list[tf.Tensor]:
    """Returns a read's tensors outside `known`. A run that is not fed these may read again."""
    given = [part for part in tf.nest.flatten(batch, True) if isinstance(part, tf.Tensor)]
    readers = ancestry.in_order(filter(ancestry.reads_input, ancestry.ancestors(given)))
    outputs = [tensor for op in readers for tensor in op.outputs]
    tensors = {id(tensor): tensor for tensor in (*given, *outputs)}
    for field in known:
        for tensor in field.tensors:
            tensors.pop(id(tensor), None)
    return [tensor for tensor in tensors.values() if tensor.dtype not in (tf.resource, tf.variant)]


def _with_default(tensor: tf.Tensor, shape: tf.TensorShape | None) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(tensor, shape)


def _named_leaves(batch: Any) -> list[tuple[str, Any]]:
    named = []
    for kind, part in zip(("the feature", "the label"), batch, strict=True):
        keys = sorted(part) if isinstance(part, Mapping) else [None]
        for key in keys:
            name = f"{kind}s' tensor" if key is None else f"{kind} '{key}'"
            leaves = tf.nest.flatten(part if key is None else part[key])
            named += [(name, leaf) for leaf in leaves if leaf is not None]
    return named
