"""The replicas of all workers, where each computes gradients on a batch of its own.

That is what a mirrored strategy and SyncReplicasOptimizer mean. Unlike a global batch, it makes the
result depend on the number of replicas.

A replica whose input has ended still has to take part in each reduction. It runs a batch that it
borrows from another, and its results get a weight of zero.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.tf_types import Session, Variable
from estimator_harness.parallel.global_batch import Feeds, end_of_input

# The values of one replica's input tensors.
_Batch = list[Any]


class ReplicaGroup:
    def __init__(self, collective: Collective, local_count: int) -> None:
        self.rank, self.size = collective.rank, collective.size
        self._collective, self._local_count = collective, local_count
        self._inputs: list[list[tf.Tensor]] = []
        # How many of this worker's replicas got no batch of their own in the last step.
        self.missed_reads = 0

    def connect(self, batches: Sequence[Any]) -> list[Any]:
        """Takes each local replica's batch, and returns what its model_fn is to be given."""
        self._inputs = [_tensors_of(batch) for batch in batches]
        count = self.size * self._local_count
        self._has_batch = tf.compat.v1.placeholder_with_default(
            tf.ones([count], tf.bool), [count], name="harness_has_batch"
        )

        def hand_over(part: Any) -> Any:
            # An op that waits for a fed tensor's op would run it, and so read another batch.
            return tf.identity(part) if isinstance(part, tf.Tensor) else part

        return [
            tf.nest.map_structure(hand_over, batch, expand_composites=True) for batch in batches
        ]

    def reduce(self, values: Sequence[Sequence[Any]], *, is_mean: bool) -> list[Any]:
        """Takes each value with one part for each local replica. Returns sums or means."""
        results: dict[int, Any] = {}
        dense: dict[tf.DType, dict[int, tf.Tensor]] = collections.defaultdict(dict)
        for index, parts in enumerate(values):
            if any(isinstance(part, tf.IndexedSlices) for part in parts):
                results[index] = self._joined_slices(parts)
            else:
                total = tf.add_n(self._weighted([tf.convert_to_tensor(part) for part in parts]))
                dense[total.dtype][index] = total
        for totals in dense.values():
            results.update(zip(totals, self._all_reduce(list(totals.values())), strict=True))
        ordered = [results[index] for index in range(len(values))]
        return [self._mean(total) for total in ordered] if is_mean else ordered

    def gather(self, parts: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
        """Takes one part for each local replica, and joins those of all replicas."""
        own = tf.experimental.numpy.swapaxes(tf.concat(parts, axis), 0, axis)
        (joined,) = self._collective.all_gather([own])
        return tf.experimental.numpy.swapaxes(joined, 0, axis)

    def mean_by_row(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        """Averages each row over the replicas that have it, as a sparse accumulator does."""
        rows, positions = tf.unique(slices.indices)
        sums = tf.math.unsorted_segment_sum(slices.values, positions, tf.size(rows))
        sums, ones = (self._weighted([part])[0] for part in (sums, tf.ones_like(rows)))
        rows, sums, ones = self._collective.all_gather([rows, sums, ones])
        rows, positions = tf.unique(rows)
        sums = tf.math.unsorted_segment_sum(sums, positions, tf.size(rows))
        counts = tf.math.unsorted_segment_sum(ones, positions, tf.size(rows))
        shape = tf.concat([[-1], tf.ones([tf.rank(sums) - 1], tf.int32)], 0)
        means = sums / tf.reshape(tf.cast(counts, sums.dtype), shape)
        means.set_shape([None, *slices.values.shape[1:]])
        return tf.IndexedSlices(means, rows, slices.dense_shape)

    def average(self, variables: Sequence[Sequence[Variable]]) -> tf.Operation:
        """Takes each variable with its local copies, and gives all copies their mean."""
        values = [[copy.read_value() for copy in copies] for copies in variables]
        means = zip(variables, self.reduce(values, is_mean=True), strict=True)
        return tf.group([copy.assign(mean) for copies, mean in means for copy in copies])

    def _weighted(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        first = self.rank * self._local_count
        return [
            part * tf.cast(self._has_batch[first + number], part.dtype)
            for number, part in enumerate(parts)
        ]

    def _joined_slices(self, parts: Sequence[tf.IndexedSlices]) -> tf.IndexedSlices:
        values = tf.concat(self._weighted([part.values for part in parts]), 0)
        indices = tf.concat([part.indices for part in parts], 0)
        all_values, all_indices = self._collective.all_gather([values, indices])
        return tf.IndexedSlices(all_values, all_indices, parts[0].dense_shape)

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sends them in one message."""
        joined = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        sizes = tf.stack([tf.size(tensor) for tensor in tensors])
        pieces = tf.split(self._collective.all_reduce(joined), sizes, num=len(tensors))
        return [
            tf.reshape(piece, tf.shape(tensor))
            for piece, tensor in zip(pieces, tensors, strict=True)
        ]

    def _mean(self, total: Any) -> Any:
        if isinstance(total, tf.IndexedSlices):
            return tf.IndexedSlices(self._mean(total.values), total.indices, total.dense_shape)
        return total / tf.reduce_sum(tf.cast(self._has_batch, total.dtype))

    def read(self, session: Session, feeds: Feeds) -> Mapping[tf.Tensor, Any]:
        """Takes a step's batches, and returns its feeds. Raises once every input has ended."""
        batches = [self._read_one(session, feeds) for _ in self._inputs]
        own = [batch is not None for batch in batches]
        everyone = self._collective.all_gather_object("replicas' batches", own)
        has_batch = [flag for flags in everyone for flag in flags]
        if not any(has_batch):
            raise end_of_input()
        self.missed_reads = own.count(False)
        if not all(has_batch):
            offers = self._collective.all_gather_object("borrowed batch", batches[0])
            borrowed = next(offer for offer in offers if offer is not None)
            batches = [borrowed if batch is None else batch for batch in batches]
        fed = {self._has_batch: has_batch}
        for tensors, batch in zip(self._inputs, batches, strict=True):
            pairs = zip(tensors, batch or (), strict=True)
            fed.update(pair for pair in pairs if session.graph.is_feedable(pair[0]))
        return fed

    def _read_one(self, session: Session, feeds: Feeds) -> _Batch | None:
        try:
            return list(session.run(self._inputs[0], feeds))
        except tf.errors.OutOfRangeError:
            return None


def _tensors_of(batch: Any) -> list[tf.Tensor]:
    parts = tf.nest.flatten(batch, expand_composites=True)
    return [part for part in parts if isinstance(part, tf.Tensor)]
