"""What a reader is asked for, and what it yields."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from estimator_harness.errors import UsageError

# About as much of a file as one chunk holds, which keeps memory flat when rows are wide.
CHUNK_BYTES = 2**22

# One column: typed if the file has types, and else Python's strings or JSON values.
Cells: TypeAlias = pa.Array | list[Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wanted:
    features: Sequence[str]
    # The other columns, each with the flag that names it.
    kept: Mapping[str, str]
    max_rows: int
    # A column of serialized records, which a file may have in place of the features.
    records: str | None = None
    # Whether a row in which every cell is empty can be predicted.
    takes_empty_rows: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """Consecutive rows of one file."""

    source: str
    format: str
    # What the file's rows are called in a message, and the number of each.
    unit: str
    numbers: Sequence[int]
    # Returns a wanted column, or None if no row has it.
    cells: Callable[[str], Cells | None]
    # The file's own column names, as far as they are known.
    names: Collection[str]
    # The serialized records, for TFRecords.
    records: np.ndarray[Any, Any] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def error(self, index: int, problem: str) -> UsageError:
        return UsageError(f"{self.source}, {self.unit} {self.numbers[index]}{problem}")
