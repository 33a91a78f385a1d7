"""What the user has said about a table."""

import dataclasses
import numbers
import re
from typing import Any

import numpy as np

from estimator_harness.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSpec:
    name: str
    dimension: int
    # The vocabulary's size, or for a dynamic table the most keys that it may hold.
    rows: int
    is_dynamic: bool
    trainable: bool = True
    initializer: Any = dataclasses.field(default=None, compare=False)
    # Keys and vectors that a new run starts with.
    initial_rows: Any = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        pattern = r"[A-Za-z0-9][\w.-]{0,99}"
        if not isinstance(self.name, str) or not re.fullmatch(pattern, self.name, re.ASCII):
            raise UsageError(
                "A table's name is also a folder's, so it takes letters, digits, '_', '-' and "
                f"'.', but this one is {self.name!r}."
            )
        size = "capacity" if self.is_dynamic else "vocabulary_size"
        for argument, value in ((size, self.rows), ("dimension", self.dimension)):
            if not isinstance(value, numbers.Integral) or int(value) < 1:
                raise self.error(f"needs a whole number above 0 as its {argument}, not {value!r}")
        if self.initial_rows is not None:
            self._check_initial_rows(*self.initial_rows)

    def _check_initial_rows(self, keys: Any, vectors: Any) -> None:
        if np.shape(vectors) != (len(keys), self.dimension):
            raise self.error(
                f"needs initial_rows with a vector of {self.dimension} for each of its {len(keys)} "
                f"keys, not vectors of the shape {np.shape(vectors)}"
            )
        if len(np.unique(keys)) < len(keys):
            raise self.error("has a key twice in its initial_rows")
        if not self.is_dynamic and len(keys):
            ids = np.asarray(keys)
            if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.rows:
                raise self.error(
                    f"takes ids from 0 to {self.rows - 1}, but initial_rows has others"
                )

    def error(self, problem: str) -> UsageError:
        return UsageError(f"The table '{self.name}' {problem}.")

    @property
    def signature(self) -> str:
        """What may not change during a run."""
        return f"table[{'any' if self.is_dynamic else self.rows}, {self.dimension}]"
