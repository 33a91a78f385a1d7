"""The metrics of one model on one set of rows."""

import collections
import dataclasses
import enum
from typing import Any

import numpy as np

from estimator_harness.scoring.histogram import Array, Histogram

NAMES = ("rows", "auc", "log_loss", "accuracy", "calibration", "mse", "mae")
# A slice is judged only if it has this many rows, and for a binary label this many of each kind.
MIN_ROWS, MIN_OF_EACH_CLASS = 100, 10
_EPSILON = float(np.finfo(np.float32).eps)


class Task(enum.Enum):
    BINARY = "binary"
    MULTI_CLASS = "multi-class"
    REGRESSION = "regression"
    # The output is the class itself.
    CLASS = "class"


@dataclasses.dataclass(frozen=True)
class Scored:
    """For each row: the prediction, the outcome that it estimates, and the label's probability.

    With several classes, these are the probability of the likeliest, and whether that was right.
    """

    predictions: Array
    outcomes: Array
    likelihoods: Array

    @classmethod
    def of_values(cls, predictions: Array, labels: Array) -> "Scored":
        return cls(predictions, labels, np.where(labels == 1, predictions, 1 - predictions))

    @classmethod
    def of_classes(cls, probabilities: Array, labels: Array) -> "Scored":
        rows, is_right = np.arange(len(labels)), probabilities.argmax(1) == labels
        return cls(probabilities.max(1), is_right.astype(float), probabilities[rows, labels])

    @classmethod
    def joined(cls, parts: list["Scored"]) -> "Scored":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: Array) -> "Scored":
        return Scored(*(values[rows] for values in vars(self).values()))


class Metrics:
    def __init__(self) -> None:
        self.histogram = Histogram()
        self._rows = self._positive_rows = 0
        self._sums: dict[str, float] = collections.defaultdict(float)

    def add(self, scored: Scored, weights: Array) -> None:
        predictions, outcomes = scored.predictions, scored.outcomes
        self.histogram.add(predictions, outcomes, weights)
        self._rows += len(weights)
        self._positive_rows += int((outcomes == 1).sum())
        terms = {
            "weight": np.ones(len(weights)),
            "predictions": predictions,
            "outcomes": outcomes,
            "log_loss": -np.log(np.clip(scored.likelihoods, _EPSILON, 1 - _EPSILON)),
            "accuracy": (predictions > 0.5) == outcomes,
            "mse": (predictions - outcomes) ** 2,
            "mae": np.abs(predictions - outcomes),
        }
        for name, values in terms.items():
            self._sums[name] += float(weights @ values)

    def is_too_small(self, task: Task) -> bool:
        rarer = min(self._positive_rows, self._rows - self._positive_rows)
        has_few = task is Task.BINARY and rarer < MIN_OF_EACH_CLASS
        return self._rows < MIN_ROWS or has_few or not self._sums["weight"]

    def values(self, task: Task) -> dict[str, Any]:
        """A metric that these rows leave undefined is None."""

        def ratio(above: str, below: str = "weight") -> float | None:
            return self._sums[above] / self._sums[below] if self._sums[below] else None

        calibration = ratio("predictions", "outcomes")
        by_task = {
            Task.BINARY: {
                "auc": self.histogram.auc(),
                **{name: ratio(name) for name in ("log_loss", "accuracy")},
                "calibration": calibration,
                **{name: ratio(name) for name in ("mse", "mae")},
            },
            Task.MULTI_CLASS: {
                "log_loss": ratio("log_loss"),
                "accuracy": ratio("outcomes"),
                "calibration": calibration,
            },
            Task.REGRESSION: {"calibration": calibration, "mse": ratio("mse"), "mae": ratio("mae")},
            Task.CLASS: {"accuracy": ratio("outcomes")},
        }
        return {"rows": self._rows, **by_task[task]}
