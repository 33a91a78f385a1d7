"""Rows as a signature takes and returns them, held by column."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
# For each output, arrays that have one entry for each row when they are put end to end.
Outputs = dict[str, list[Array]]


@dataclasses.dataclass(frozen=True)
class Values:
    """One column. A row with no values leaves an optional feature out."""

    # Row `i` has `flat[offsets[i] : offsets[i + 1]]`.
    flat: Array
    offsets: Array
    # Each row's shape, for a raw input whose shape the signature leaves open.
    shapes: Sequence[tuple[int, ...]] | None = None

    @classmethod
    def of_lengths(
        cls, flat: Array, lengths: Any, shapes: Sequence[tuple[int, ...]] | None = None
    ) -> "Values":
        return cls(flat, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), shapes)

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def part(self, start: int, stop: int) -> "Values":
        offsets = self.offsets[start : stop + 1]
        shapes = self.shapes and self.shapes[start:stop]
        return Values(self.flat[offsets[0] : offsets[-1]], offsets - offsets[0], shapes)

    def take(self, indices: Array) -> "Values":
        lengths = self.lengths[indices]
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        flat = self.flat[np.repeat(shifts, lengths) + np.arange(lengths.sum())]
        return self.of_lengths(flat, lengths, self.shapes and [self.shapes[i] for i in indices])


@dataclasses.dataclass(frozen=True)
class Rows:
    count: int
    columns: dict[str, Values]
    # In place of the columns: serialized records that the model parses itself.
    records: Array | None = None

    def __len__(self) -> int:
        return self.count

    def part(self, start: int, stop: int) -> "Rows":
        stop = min(stop, self.count)
        columns = {name: values.part(start, stop) for name, values in self.columns.items()}
        records = None if self.records is None else self.records[start:stop]
        return Rows(stop - start, columns, records)

    def take(self, indices: Sequence[int] | Array) -> "Rows":
        chosen = np.asarray(indices)
        if (np.diff(chosen) == 1).all():  # A slice copies nothing.
            return self.part(int(chosen[0]), int(chosen[-1]) + 1)
        columns = {name: values.take(chosen) for name, values in self.columns.items()}
        return Rows(len(chosen), columns, None if self.records is None else self.records[chosen])


def are_close(first: Array, second: Array, batch: Array) -> bool:
    """Equal, but for the rounding that depends on a batch's size. `batch` sets the scale."""
    if first.shape != second.shape:
        return False
    if first.dtype.kind in "biuOSU":
        return bool(np.array_equal(first, second))
    tolerance = 1e-5 if first.dtype.itemsize > 2 else 1e-2
    magnitudes = np.abs(batch.astype(float))
    scale = magnitudes[np.isfinite(magnitudes)].max(initial=0)
    first, second = first.astype(float), second.astype(float)
    return bool(np.allclose(first, second, 10 * tolerance, tolerance * scale, equal_nan=True))
