"""metrics.jsonl as curves that are short enough to draw."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

MAX_POINTS = 1000
# A plot's axis can't span more. Such a value is drawn as a gap, like a NaN.
_LARGEST = 1e150


@dataclasses.dataclass(frozen=True)
class Curve:
    steps: np.ndarray[Any, Any]
    values: np.ndarray[Any, Any]


def from_rows(
    rows: Iterable[dict[str, Any]], max_points: int = MAX_POINTS
) -> dict[tuple[str, str], Curve]:
    """By kind and name, the metrics that are single numbers."""
    columns: dict[tuple[str, str], tuple[list[int], list[Any]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for row in rows:
        for name, value in row["metrics"].items():
            if value is None or isinstance(value, int | float):
                steps, values = columns[row["kind"], name]
                steps.append(row["step"])
                values.append(value)
    return {
        key: thinned(np.array(steps), np.array(values, float), max_points)
        for key, (steps, values) in columns.items()
    }


def thinned(steps: np.ndarray[Any, Any], values: np.ndarray[Any, Any], max_points: int) -> Curve:
    """Keeps both ends, and the lowest and highest point of each stretch, so that spikes show."""
    values = np.where(np.abs(values) < _LARGEST, values, np.nan)
    if len(steps) <= max_points:
        return Curve(steps, values)
    kept = {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), max_points // 2 - 1):
        part = values[stretch]
        is_gap = np.isnan(part).all()
        kept.update(stretch[[0] if is_gap else [np.nanargmin(part), np.nanargmax(part)]])
    return Curve(steps[sorted(kept)], values[sorted(kept)])
