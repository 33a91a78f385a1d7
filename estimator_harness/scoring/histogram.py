"""Sums by predicted value, in bounded memory. The AUC and the calibration curve follow."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
_MAX_BINS = 2**16


class Histogram:
    """Each distinct float32 has a bin of its own, until there are too many.

    Neighbours are then joined, by dropping their last bits. So the bins are as fine as they can
    be for the range that the predictions have, and don't depend on the order of the rows.
    """

    def __init__(self) -> None:
        self._dropped_bits = 0
        self._keys = np.zeros(0, np.int64)
        # For each bin: its weight, and the weighted sums of its outcomes and of its predictions.
        self._sums = np.zeros((3, 0))

    def add(self, predictions: Array, outcomes: Array, weights: Array) -> None:
        bits = (predictions.astype(np.float32) + 0).view(np.int32).astype(np.int64)
        in_order = np.where(bits < 0, -1 - (bits & 0x7FFFFFFF), bits)
        keys = np.concatenate([self._keys, in_order >> self._dropped_bits])
        sums = np.hstack([self._sums, [weights, weights * outcomes, weights * predictions]])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while np.count_nonzero(np.diff(keys)) >= _MAX_BINS:
            keys >>= 1
            self._dropped_bits += 1
        starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        self._keys, self._sums = keys[starts], np.add.reduceat(sums[:, order], starts, axis=1)

    def auc(self) -> float | None:
        """For outcomes of 0 and 1. None unless both occur."""
        weights, positive, _ = self._sums
        negative = weights - positive
        pairs = positive.sum() * negative.sum()
        ordered = positive @ (np.cumsum(negative) - negative / 2)
        return float(ordered / pairs) if pairs > 0 else None

    def curve(self, points: int = 10) -> list[tuple[float, float]]:
        """The mean prediction and the mean outcome, in groups of about equal weight."""
        weights = self._sums[0]
        if not weights.sum() > 0:
            return []
        groups = ((np.cumsum(weights) - weights / 2) / weights.sum() * points).astype(int)
        totals = zip(*(np.bincount(groups, sums) for sums in self._sums), strict=True)
        return [(float(p / weight), float(y / weight)) for weight, y, p in totals if weight > 0]
