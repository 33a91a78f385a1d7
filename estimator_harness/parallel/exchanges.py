"""Brings the slices' tensors together, with as few collective ops as their types allow."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from estimator_harness.cluster.collective import Collective

_HALVES = (tf.float16, tf.bfloat16)

# Takes one slice's terms and pieces, and returns those of all the slices of this worker.
Accumulate = Callable[[list[tf.Tensor], list[tf.Tensor]], tuple[list[tf.Tensor], list[tf.Tensor]]]


@dataclasses.dataclass(frozen=True)
class Term:
    """A slice's part of a sum."""

    tensor: tf.Tensor
    # Whether it may travel as float16.
    may_compress: bool = False


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """Casts a 16-bit float to float32, since a long sum would lose too much."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in _HALVES else tensor


class Exchanges:
    def __init__(self, collective: Collective, accumulate: Accumulate | None) -> None:
        self._collective = collective
        self._accumulate = accumulate
        # The results of the last collective op. The next one waits for them, so that all workers
        # run them in one order.
        self._last: list[tf.Tensor] = []

    def all_gather_now(self, tensor: tf.Tensor) -> tf.Tensor:
        """Gathers a tensor that is the same in all of a worker's slices, outside any round."""
        (joined,) = self._in_turn(lambda: self._collective.all_gather([tensor]), is_nested=False)
        return joined

    def run(
        self, terms: Sequence[Term], pieces: Sequence[tf.Tensor], *, is_nested: bool = False
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the sum of each term, and each piece joined along its first axis."""
        sums = [term.tensor for term in terms]
        joined = list(pieces)
        if self._accumulate:
            sums, joined = self._accumulate(sums, joined)
        if self._collective.size == 1:
            return sums, joined
        groups = collections.defaultdict(list)
        for index, term in enumerate(terms):
            groups[tf.float16 if term.may_compress else term.tensor.dtype].append(index)
        for dtype, indices in groups.items():
            totals = self._all_reduce([sums[index] for index in indices], dtype, is_nested)
            for index, total in zip(indices, totals, strict=True):
                sums[index] = total
        if joined:
            joined = self._in_turn(lambda: self._collective.all_gather(joined), is_nested)
        return sums, joined

    def _all_reduce(
        self, terms: list[tf.Tensor], dtype: tf.DType, is_nested: bool
    ) -> list[tf.Tensor]:
        flat = [tf.reshape(term, [-1]) for term in terms]
        sent = tf.cast(tf.concat(flat, 0), dtype)
        (total,) = self._in_turn(lambda: [self._collective.all_reduce(sent)], is_nested)
        sizes = tf.stack([tf.size(term) for term in terms])
        parts = tf.split(tf.cast(total, terms[0].dtype), sizes, num=len(terms))
        return [tf.reshape(part, tf.shape(term)) for part, term in zip(parts, terms, strict=True)]

    def _in_turn(self, build: Callable[[], list[tf.Tensor]], is_nested: bool) -> list[tf.Tensor]:
        if is_nested:  # It may run many times in a step, or never.
            return build()
        with tf.control_dependencies(self._last[:1]):
            self._last = build()
        return list(self._last)

    def branch_off(self, last: list[tf.Tensor] | None = None) -> list[tf.Tensor]:
        """Returns the end of the chain so far, and makes the next ops follow `last` instead."""
        former = self._last
        if last is not None:
            self._last = last
        return former
