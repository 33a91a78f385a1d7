"""The largest difference between two arrays that arrive in pieces, relative to their size."""

import math
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


class Gap:
    def __init__(self) -> None:
        self.absolute = self._size = 0.0
        # The index of the largest difference.
        self.place: list[int] = []

    @property
    def relative(self) -> float:
        """Against the largest magnitude on either side. Anything but floats must be equal."""
        is_finite = 0 < self.absolute < math.inf
        return self.absolute / self._size if is_finite else self.absolute

    def add(self, old: Array, new: Array, first_row: int) -> bool:
        """Returns whether these rows hold the largest difference so far."""
        if old.shape != new.shape:
            differences = np.full(1, math.inf)
        elif old.dtype.kind in "biuOS" or new.dtype.kind in "biuOS":
            differences = np.where(old == new, 0, math.inf)
        else:
            differences = self._differences(old, new)
        if not differences.size or differences.max() <= self.absolute:
            return False
        row, *others = np.unravel_index(differences.argmax(), differences.shape)
        self.absolute, self.place = (
            float(differences.max()),
            [first_row + int(row), *map(int, others)],
        )
        return True

    def _differences(self, old: Array, new: Array) -> Array:
        wide = complex if "c" in (old.dtype.kind, new.dtype.kind) else float
        old, new = old.astype(wide), new.astype(wide)
        for values in (old, new):
            magnitudes = np.abs(values)
            self._size = max(self._size, magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
        with np.errstate(invalid="ignore"):
            differences = np.abs(old - new)
        is_same = (old == new) | (np.isnan(old) & np.isnan(new))
        return np.where(is_same, 0, np.nan_to_num(differences, nan=math.inf, posinf=math.inf))
