"""The ops that deal rows out to a slice, and that take a slice from a tensor or put it back."""

import dataclasses
import functools

import tensorflow as tf

from estimator_harness.parallel.layouts import Rows, ShapeOfSlice
from estimator_harness.parallel.sizes import ONE


@dataclasses.dataclass(frozen=True)
class Dealing:
    """This slice has `count` rows, `stride` apart from `start` on, out of `total`.

    A slice that would have no rows gets the first one, since many ops fail on none. Its results
    then don't count.
    """

    total: tf.Tensor
    start: tf.Tensor
    count: tf.Tensor
    # None stands for 1.
    stride: tf.Tensor | None = None
    # Whether its results count, or None if they always do.
    counts: tf.Tensor | None = None

    @classmethod
    def evenly(cls, total: tf.Tensor, index: tf.Tensor, slices: int) -> "Dealing":
        """Deals each slice consecutive rows. The first slice gets some, if there are any."""
        start, end = ((total * number + (slices - 1)) // slices for number in (index, index + 1))
        known = tf.get_static_value(total)
        if known is not None and known >= slices:
            return cls(total, start, end - start)
        has_rows = end > start
        return cls(
            total,
            start=tf.where(has_rows, start, 0),
            count=tf.where(has_rows, end - start, tf.minimum(total, 1)),
            counts=has_rows | tf.equal(index, 0),
        )

    @classmethod
    def as_read(cls, counts: tf.Tensor, rank: int, workers: int) -> "Dealing":
        """Makes each worker's own batch its slice.

        The rows are dealt in turns, as by `Dataset.shard`, if the batches' sizes allow that.
        """
        total = tf.reduce_sum(counts)
        in_turns = tf.reduce_all(tf.equal(counts, (total - tf.range(workers) - 1) // workers + 1))
        return cls(
            total,
            start=tf.where(in_turns, rank, tf.reduce_sum(counts[:rank])),
            count=counts[rank],
            stride=tf.where(in_turns, workers, 1),
        )

    def unless_as_long_as(self, other: "Dealing") -> "Dealing":
        """Takes on `other` if the totals are equal, since equal partitions must be dealt alike."""
        is_same = tf.equal(self.total, other.total)
        return Dealing(
            self.total,
            start=tf.where(is_same, other.start, self.start),
            count=tf.where(is_same, other.count, self.count),
            stride=tf.where(is_same, 1 if other.stride is None else other.stride, 1),
            counts=None if self.counts is None else is_same | self.counts,
        )


class Slices:
    """Takes and joins the slices of the tensors of one partition."""

    def __init__(self, dealing: Dealing) -> None:
        self.dealing = dealing
        self._factors: dict[tuple[int, int, tf.DType], tuple[tf.Tensor, tf.Tensor]] = {}

    @functools.cached_property
    def _positions(self) -> tf.Tensor:
        steps = tf.range(self.dealing.count)
        return self.dealing.start + steps * _or_one(self.dealing.stride)

    @functools.cached_property
    def _order(self) -> tf.Tensor:
        """Where each row is among those of all slices, one slice after another."""
        turns = tf.range(self.dealing.total) % self.dealing.stride
        return tf.math.invert_permutation(tf.argsort(turns, stable=True))

    @functools.cached_property
    def share(self) -> tf.Tensor:
        return tf.cast(self.dealing.count, tf.float64) / tf.cast(self.dealing.total, tf.float64)

    def take(self, whole: tf.Tensor, rows: Rows, *, has_one_per_row: bool) -> tf.Tensor:
        """Takes this slice's rows.

        An axis of length 1, which an op would broadcast, is repeated.
        """
        if has_one_per_row:
            return tf.raw_ops.GatherV2(params=whole, indices=self._positions, axis=rows.axis)
        length = tf.shape(whole)[rows.axis]
        total = self.dealing.total
        outer, inner = _blocks(rows, tf.maximum(length // tf.maximum(total, 1), 1))
        starts = (tf.range(outer)[:, None] * total + self._positions) * inner
        indices = tf.minimum(tf.reshape(starts[:, :, None] + tf.range(inner), [-1]), length - 1)
        return tf.raw_ops.GatherV2(params=whole, indices=indices, axis=rows.axis)

    def shape_of_slice(self, shape: tf.Tensor, wanted: ShapeOfSlice) -> tf.Tensor:
        """Converts a whole tensor's shape to this slice's. A -1 is kept."""
        own, total = self._factors_for(wanted, shape.dtype)
        return tf.maximum(shape // tf.maximum(total, 1) * own, -1)

    def shape_of_whole(self, shape: tf.Tensor, given: ShapeOfSlice) -> tf.Tensor:
        own, total = self._factors_for(given, shape.dtype)
        return tf.maximum(shape // tf.maximum(own, 1) * total, -1)

    def _factors_for(self, shape: ShapeOfSlice, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        key = shape.rows.axis, shape.rank, dtype
        if key not in self._factors:
            own, total = (
                tf.cast(tf.one_hot(shape.rows.axis, shape.rank, length, 1), dtype)
                for length in (self.dealing.count, self.dealing.total)
            )
            self._factors[key] = own, total
        return self._factors[key]

    def counted(self, partial: tf.Tensor) -> tf.Tensor:
        """Returns `partial`, or zeros if this slice's results don't count."""
        return partial if self.dealing.counts is None else kept_if(self.dealing.counts, partial)

    def to_send(self, own: tf.Tensor, rows: Rows, rank: int) -> tf.Tensor:
        """Moves a slice's rows to the first axis, along which an all-gather joins them."""
        if not self._is_in_sending_order(rows):
            shape = tf.shape(own)
            axis = rows.axis
            count = self.dealing.count
            outer, inner = _blocks(rows, shape[axis] // tf.maximum(count, 1))
            own = tf.reshape(
                own, tf.concat([shape[:axis], [outer, count, inner], shape[axis + 1 :]], 0)
            )
            own = tf.transpose(own, [axis + 1, *range(axis + 1), *range(axis + 2, rank + 2)])
        if self.dealing.counts is None:
            return own
        return own[: tf.shape(own)[0] * tf.cast(self.dealing.counts, tf.int32)]

    def from_sent(self, joined: tf.Tensor, rows: Rows, rank: int) -> tf.Tensor:
        if self.dealing.stride is not None:
            joined = tf.raw_ops.GatherV2(params=joined, indices=self._order, axis=0)
        if self._is_in_sending_order(rows):
            return joined
        axis = rows.axis
        joined = tf.transpose(joined, [*range(1, axis + 2), 0, *range(axis + 2, rank + 2)])
        shape = tf.shape(joined)
        length = tf.reduce_prod(shape[axis : axis + 3], keepdims=True)
        return tf.reshape(joined, tf.concat([shape[:axis], length, shape[axis + 3 :]], 0))

    def _is_in_sending_order(self, rows: Rows) -> bool:
        is_consecutive = self.dealing.stride is None or rows.inner == ONE
        return rows.axis == 0 and rows.outer == ONE and is_consecutive


def kept_if(condition: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns `values` if `condition` holds, and else zeros, even if they are not finite."""
    weight = tf.cast(condition, values.dtype)
    return tf.raw_ops.MulNoNan(x=values, y=weight) if values.dtype.is_floating else values * weight


def _or_one(value: tf.Tensor | None) -> tf.Tensor | int:
    return 1 if value is None else value


def _blocks(rows: Rows, per_row: tf.Tensor) -> tuple[tf.Tensor | int, tf.Tensor | int]:
    """Returns `rows.outer` and `rows.inner` as values, given their product."""
    if outer := rows.outer.number:
        return outer, tf.maximum(per_row // outer, tf.minimum(per_row, 1))
    inner = rows.inner.factor
    return tf.maximum(per_row // inner, tf.minimum(per_row, 1)), inner
