"""Gives a slice of a batch the random numbers that its rows would get in the whole batch."""

import dataclasses
import re
from collections.abc import Callable

import tensorflow as tf

from estimator_harness.graphs import ancestry

# Ops that take a shape first, and fill it value by value.
FILLING = frozenset(
    {"RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt"}
)
# After these, a tensor's size may depend on the values of the rows.
_RESIZING = re.compile(
    r"Where|Unique|Sparse|Ragged|Split(V2)?$|Partition|Segment|Parse|PyFunc|Max$"
)


@dataclasses.dataclass(frozen=True)
class Rows:
    """This worker has the rows from `begin` up to `end`, out of `count`."""

    begin: tf.Tensor
    end: tf.Tensor
    count: tf.Tensor
    # The ops that give them, and those among these that give parts of sparse or ragged tensors.
    sources: set[tf.Operation]
    uneven_sources: set[tf.Operation]


class RowDraws:
    def __init__(self, rows: Rows, ops: set[tf.Operation], shared: set[tf.Operation]) -> None:
        """`shared` are the ops whose values are the same on all workers again."""
        self._rows = rows
        self._from_rows = ancestry.fed_by(rows.sources.__contains__, ops, stop_at=shared)
        from_values = ancestry.fed_by(
            lambda op: op in self._from_rows and bool(_RESIZING.search(op.type)), ops
        )
        self._uneven = from_values | ancestry.fed_by(rows.uneven_sources.__contains__, ops)

    def is_for_whole_batch(self, op: tf.Operation) -> bool:
        """Whether it draws once for all rows, so that the workers must all draw the same."""
        has_fixed_shape = op.type in FILLING and op.outputs[0].shape.is_fully_defined()
        return has_fixed_shape or op not in self._from_rows

    def draw(
        self, op: tf.Operation, fill: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """`fill(shape, is_shared)` draws from one worker's stream, or else from this worker's."""
        rows, static = self._rows, op.outputs[0].shape
        shape = tf.cast(op.inputs[0], tf.int64)
        own, size = tf.maximum(rows.end - rows.begin, 1), tf.reduce_prod(shape)
        length = tf.concat([shape, [1]], 0)[0]
        # Only if each row has equally many values can a worker tell where its own ones start.
        if op not in self._uneven:
            is_even = tf.equal(length % own, 0)
        else:
            is_even = tf.equal(length, own) & bool(static.rank and static[1:].is_fully_defined())
        total = tf.where(is_even, size // own * tf.maximum(rows.count, 1), size)
        start = tf.where(is_even, size // own * rows.begin, 0 * size)
        values = fill(total[None], is_even | tf.equal(own, rows.count))
        return tf.ensure_shape(tf.reshape(values[start : start + size], shape), static)
