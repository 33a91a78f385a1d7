"""Sends keys to the workers that own them, and vectors and gradients back.

A lookup only notes what it must send. Once the graph is complete, transfers that don't depend on
each other are joined into one all-to-all, so that many tables take no more rounds than one.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import graph_edits
from estimator_harness.embedding.table import owners_of
from estimator_harness.graphs import ancestry


@dataclasses.dataclass(frozen=True, eq=False)
class _Transfer:
    # The flat values, sorted by the worker that they go to, and how many go to each worker.
    values: tf.Tensor
    counts: tf.Tensor
    # How many come from each worker, where that is already known.
    expected: tf.Tensor | None
    # Identities of the first two, until `connect` points them at what arrives.
    received: tf.Tensor
    received_counts: tf.Tensor


class Exchange:
    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._size = collective.size
        self._transfers: list[_Transfer] = []
        # For each table, the ops that give its shard's gradients.
        self.gradient_ops: dict[str, set[tf.Operation]] = collections.defaultdict(set)

    def lookup(
        self, name: str, keys: tf.Tensor, gather: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Returns the vectors of `keys`, each from the `gather` of the worker that owns it."""
        unique, places = tf.unique(keys)
        owners = owners_of(unique, self._size)
        order = tf.argsort(owners, stable=True)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, self._size)
        asked, asked_counts = self._send_keys(
            tf.gather(unique, order), tf.gather(owners, order), counts
        )

        @tf.custom_gradient
        def answer(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def backward(gradient: tf.Tensor) -> tf.Tensor:
                gradient = tf.ensure_shape(tf.convert_to_tensor(gradient), vectors.shape)
                result = self._send_rows(gradient, counts, asked_counts)
                self.gradient_ops[name].add(result.op)
                return result

            return self._send_rows(vectors, asked_counts, counts), backward

        return tf.gather(
            answer(gather(asked)), tf.gather(tf.math.invert_permutation(order), places)
        )

    def _send_keys(
        self, keys: tf.Tensor, owners: tf.Tensor, counts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if keys.dtype != tf.string:
            sent = self._send(keys, counts)
            return sent.received, sent.received_counts
        # An engine sends only numbers, so text goes as its lengths and its bytes.
        lengths = tf.strings.length(keys)
        octets = tf.io.decode_raw(tf.strings.reduce_join(keys), tf.uint8)
        octet_counts = tf.math.unsorted_segment_sum(lengths, owners, self._size)
        sizes = self._send(tf.cast(lengths, tf.int64), counts)
        text = self._send(tf.cast(octets, tf.int64), octet_counts)
        characters = tf.gather(tf.constant([bytes([byte]) for byte in range(256)]), text.received)
        count = tf.size(sizes.received)
        of_key = tf.repeat(tf.range(count), sizes.received)
        joined = tf.strings.unsorted_segment_join(characters, of_key, count)
        return tf.reshape(joined, [-1]), sizes.received_counts

    def _send_rows(self, rows: tf.Tensor, counts: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
        width = rows.shape[1]
        sent = self._send(tf.reshape(rows, [-1]), counts * width, expected * width)
        return tf.reshape(sent.received, [-1, width])

    def _send(
        self, values: tf.Tensor, counts: tf.Tensor, expected: tf.Tensor | None = None
    ) -> _Transfer:
        unsized = tf.compat.v1.placeholder_with_default(values, [None])  # More or fewer arrive.
        transfer = _Transfer(values, counts, expected, tf.identity(unsized), tf.identity(counts))
        self._transfers.append(transfer)
        return transfer

    def connect(self, needed: set[tf.Operation]) -> list[tf.Tensor]:
        """Builds the rounds. Returns what arrives for `needed`, the ops that every batch runs."""
        levels: dict[tf.Operation, int] = {}
        rounds = collections.defaultdict(list)
        for index, transfer in enumerate(self._transfers):
            sent = (transfer.values, transfer.counts, transfer.expected)
            sources = [tensor.op for tensor in sent if tensor is not None]
            behind = ancestry.ancestors(sources, stop_at=levels)
            level = 1 + max((levels[op] for op in behind if op in levels), default=0)
            levels[transfer.received.op] = levels[transfer.received_counts.op] = level
            # A transfer that only a summary or a hook asks for must not run with the rest.
            alone = None if transfer.received.op in needed else index
            rounds[level, transfer.values.dtype, alone].append(transfer)
        for transfers in rounds.values():
            self._join(transfers)
        return [transfer.received for transfer in self._transfers if transfer.received.op in needed]

    def _join(self, transfers: Sequence[_Transfer]) -> None:
        """Joins transfers into one all-to-all, with a header of their counts for each worker."""
        size = self._size
        parts = len(transfers)
        counts = tf.stack([transfer.counts for transfer in transfers], 1)
        headers = tf.unstack(tf.cast(counts, transfers[0].values.dtype), size)
        pieces = [tf.split(transfer.values, transfer.counts, num=size) for transfer in transfers]
        message = tf.concat(
            [piece for for_one in zip(headers, *pieces, strict=True) for piece in for_one], 0
        )
        arrived, lengths = self._collective.all_to_all(message, tf.reduce_sum(counts, 1) + parts)
        if transfers[0].expected is None:
            starts = tf.cumsum(lengths, exclusive=True)
            expected = tf.cast(tf.gather(arrived, starts[:, None] + tf.range(parts)), tf.int32)
        else:  # A float32 header is not exact beyond 2**24.
            expected = tf.stack([transfer.expected for transfer in transfers], 1)
        sizes = tf.reshape(tf.concat([tf.fill([size, 1], parts), expected], 1), [-1])
        arrived_pieces = tf.split(arrived, sizes, num=size * (parts + 1))
        for index, transfer in enumerate(transfers):
            values = tf.concat(arrived_pieces[index + 1 :: parts + 1], 0)
            graph_edits.replace_input(transfer.received.op, 0, values)
            graph_edits.replace_input(transfer.received_counts.op, 0, expected[:, index])
