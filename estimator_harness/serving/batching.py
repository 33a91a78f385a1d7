"""Runs rows through a signature in batches, so that each gets the outputs it would get alone."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from estimator_harness.logs import logger
from estimator_harness.serving.rows import Array, Rows
from estimator_harness.serving.signature import Signature

BATCH_ROWS = 512
# Where the graph and the first batch show no mixing of rows, this many share a sample's check.
BATCHES_PER_SAMPLE = 16
# Keeps memory flat when outputs are wide.
_OUTPUT_BYTES = 2**24

# For each output, arrays that have one entry for each row when they are put end to end.
Outputs = dict[str, list[Array]]
_Arrays = dict[str, Array]


class Batcher:
    """Splits a batch's outputs among its rows.

    A shape can't show whether an output has an entry for each row: a transposed batch may have the
    same. So the entries are taken only if they stay the same when the rows are batched otherwise.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._size = signature.fixed_batch_size
        outputs = signature.outputs
        # One more call would change what the next one returns.
        self._is_stateful = any(each.changes_state for each in outputs.values())
        # Those with no batch dimension, as far as is known yet.
        self._whole = {
            name
            for name, each in outputs.items()
            if not each.reads_input or each.fixed_length not in (None, self._size)
        }
        # Those for which the shape has to do, since no other call would return the same.
        self._unchecked = {
            name
            for name, each in outputs.items()
            if each.reads_input and (self._is_stateful or (each.is_random and self._size))
        }
        self._has_warned = False
        self._may_sample = not (self._is_stateful or signature.may_mix_rows())
        self._batches_at_once = 1
        if self._unchecked and self._size != 1:
            logger.warning(
                "The model keeps state or draws random numbers, so %s can't be checked: an output "
                "that is as long as the batch is taken to have an entry for each row.",
                ", ".join(sorted(self._unchecked)),
            )

    @property
    def rows_at_once(self) -> int:
        return self._size or BATCH_ROWS * self._batches_at_once

    def predict(self, rows: Rows) -> Outputs:
        """Takes up to `rows_at_once` rows of the same shapes."""
        size = self._size or BATCH_ROWS
        batches = [rows.part(start, start + size) for start in range(0, len(rows), size)]
        if len(batches) > 1 and (outputs := self._with_sample_checked(rows, batches)):
            return outputs
        found = [self._with_all_checked(batch) for batch in batches]
        return {name: [array for each in found for array in each[name]] for name in found[0]}

    def _with_all_checked(self, rows: Rows) -> Outputs:
        if len(rows) == 1 and not self._is_stateful:
            return self._singly(rows)
        columns = self._columns(self._signature(rows), len(rows))
        # The first row doubled, and the rest reversed in halves.
        half = len(rows) // 2
        parts = [0, 0], range(half, 0, -1), range(len(rows) - 1, half, -1)
        if not self._is_stateful and (doubtful := self._batch_dependent(rows, columns, parts)):
            self._warn(doubtful)
            self._batches_at_once = 1
            return self._singly(rows)
        if len(rows) == BATCH_ROWS and self._may_sample and not self._has_warned:
            fitting = _OUTPUT_BYTES // (1 + sum(each.nbytes for each in columns.values()))
            self._batches_at_once = max(1, min(fitting, BATCHES_PER_SAMPLE))
        return {name: [array] for name, array in columns.items()}

    def _with_sample_checked(self, rows: Rows, batches: Sequence[Rows]) -> Outputs | None:
        found = [self._columns(self._signature(batch), len(batch)) for batch in batches]
        if any(len({each[name].shape[1:] for each in found}) > 1 for name in found[0]):
            return None
        columns = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        sample = range(len(rows) - 1, 0, -2 * BATCHES_PER_SAMPLE - 1)
        if self._batch_dependent(rows, columns, ([0, 0], sample)):
            return None
        return {name: [array] for name, array in columns.items()}

    def _warn(self, names: list[str]) -> None:
        if not self._has_warned:
            logger.warning(
                "A row has no entry of its own in %s, so each row is predicted alone, %s.",
                ", ".join(names),
                f"in a batch of {self._size} copies of it" if self._size else "which is slower",
            )
        self._has_warned = True

    def _columns(self, batch: _Arrays, count: int) -> _Arrays:
        """What each of `count` rows gets, going by the shapes."""
        return {
            name: array[:count]
            if name not in self._whole and array.shape[:1] == (self._size or count,)
            else np.broadcast_to(array, (count, *array.shape))
            for name, array in batch.items()
        }

    def _batch_dependent(
        self, rows: Rows, columns: _Arrays, parts: Sequence[Sequence[int]]
    ) -> list[str]:
        """The outputs that change when the rows of each part make a batch."""
        outputs = self._signature.outputs
        names = [name for name in columns.keys() - self._unchecked if outputs[name].reads_input]
        changed = set()
        for part in filter(None, parts):
            found = self._try(rows.take(part))
            again = self._columns(found, len(part))
            for name in names if found else ():
                is_same = _are_close(columns[name][list(part)], again[name])
                if not is_same or (part[0] == 0 and self._varies(name, found[name])):
                    changed.add(name)
        return sorted(changed)

    def _varies(self, name: str, alone: Array) -> bool:
        """Whether the entries of a fixed batch differ, though one row fills it."""
        if name in self._whole | self._unchecked or alone.shape[:1] != (self._size,):
            return False
        return not _are_close(alone, np.broadcast_to(alone[:1], alone.shape))

    def _singly(self, rows: Rows) -> Outputs:
        found = [self._signature(rows.part(index, index + 1)) for index in range(len(rows))]
        doubled = {} if self._size else self._try(rows.take([0, 0]))
        for name in self._signature.outputs:
            arrays = [each[name] for each in found]
            if self._size:
                is_whole = any(self._varies(name, array) for array in arrays)
            else:  # One entry is a batch dimension only if two rows give two.
                is_whole = bool(doubled) and doubled[name].shape[:1] != (2,)
            if is_whole:
                self._whole.add(name)
        # A ragged output's values may come to one for some rows.
        lengths = {name: {each[name].shape[:1] for each in found} for name in found[0]}
        self._whole |= {name for name, seen in lengths.items() if len(seen) > 1}
        outputs = self._signature.outputs
        padded = sorted(name for name in self._whole - self._unchecked if outputs[name].reads_input)
        if padded and (self._size or 0) > 1:
            self._warn(padded)
        found = [self._columns(each, 1) for each in found]
        return {name: [each[name] for each in found] for name in outputs}

    def _try(self, rows: Rows) -> _Arrays:
        """Empty if the model takes no batch of this size."""
        try:
            return self._signature(rows)
        except tf.errors.InvalidArgumentError:
            return {}


def _are_close(first: Array, second: Array) -> bool:
    """Equal, but for the rounding that depends on a batch's size."""
    if first.shape != second.shape:
        return False
    if first.dtype.kind in "biuOSU":
        return bool(np.array_equal(first, second))
    tolerance = 1e-5 if first.dtype.itemsize > 2 else 1e-2
    first, second = first.astype(float), second.astype(float)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, 10 * tolerance, tolerance * min(scale, 1), True))
