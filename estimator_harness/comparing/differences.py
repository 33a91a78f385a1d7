"""Compares two sides' variables, or their outputs, by name."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from estimator_harness.comparing.gap import Gap
from estimator_harness.errors import UsageError
from estimator_harness.serving.predict import Predictor, wanted_by
from estimator_harness.serving.readers.files import Input
from estimator_harness.storage.saved_weights import Weight

_VALUES_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True)
class Differences:
    # How many names both sides have.
    compared: int
    # Those that are not equal, the worst first, each with `name`, `relative` and `detail`.
    differences: list[dict[str, Any]]
    only_old: list[str]
    only_new: list[str]

    @classmethod
    def of(
        cls, found: list[tuple[str, float, str]], old: Collection[str], new: Collection[str]
    ) -> "Differences":
        unequal = sorted((item for item in found if item[1]), key=lambda item: (-item[1], item[0]))
        listed = [dict(zip(("name", "relative", "detail"), item, strict=True)) for item in unequal]
        return cls(len(found), listed, sorted({*old} - {*new}), sorted({*new} - {*old}))

    def exceed(self, tolerance: float) -> bool:
        return any(difference["relative"] > tolerance for difference in self.differences)


def of_variables(old: Mapping[str, Weight], new: Mapping[str, Weight]) -> Differences:
    found = [(name, *_of_variable(old[name], new[name])) for name in old if name in new]
    return Differences.of(found, old, new)


def _of_variable(old: Weight, new: Weight) -> tuple[float, str]:
    if old.shape != new.shape:
        return math.inf, f"its shape is {old.shape} and {new.shape}"
    if not old.shape and not old.dtype.is_floating:
        first, second = (side.rows(0, 1).tolist()[0] for side in (old, new))
        return 0 if first == second else math.inf, f"it is {first!r:.40} and {second!r:.40}"
    gap, count = Gap(), (old.shape or [1])[0]
    step = max(1, _VALUES_AT_ONCE // max(1, math.prod(old.shape[1:])))
    for start in range(0, count, step):
        stop = min(start + step, count)
        gap.add(old.rows(start, stop), new.rows(start, stop), start)
    return gap.relative, _detail(gap, f" at {gap.place}" * bool(old.shape))


def of_predictions(old: Predictor, new: Predictor, source: Input) -> tuple[Differences, int]:
    """Also returns the number of rows."""
    gaps: dict[str, Gap] = collections.defaultdict(Gap)
    places, count = {}, 0
    names = [name for name in old.output_names if name in new.output_names]
    for chunk in source.chunks(wanted_by([old, new], {})):
        outputs = [side.outputs_of(chunk) for side in (old, new)]
        count += len(chunk)
        for name in names:
            row = 0
            for first, second in _side_by_side(outputs[0][name], outputs[1][name]):
                if gaps[name].add(first, second, row):
                    number = chunk.numbers[gaps[name].place[0]]
                    places[name] = f" in {chunk.source}, {chunk.unit} {number}"
                row += len(first)
    if not count:
        raise UsageError("The input has no rows to compare.")
    old.finish()
    new.finish()
    found = [
        (name, gaps[name].relative, _detail(gaps[name], places.get(name, ""))) for name in names
    ]
    return Differences.of(found, old.output_names, new.output_names), count


def _side_by_side(old: list[Any], new: list[Any]) -> list[tuple[Any, Any]]:
    """Pairs all rows at once, or one by one if their shapes vary."""
    if all(len({array.shape[1:] for array in side}) == 1 for side in (old, new)):
        return [(np.concatenate(old), np.concatenate(new))]
    rows = ([array[n : n + 1] for array in side for n in range(len(array))] for side in (old, new))
    return list(zip(*rows, strict=True))


def _detail(gap: Gap, place: str) -> str:
    return (
        f"it differs by {gap.absolute:.3g}{place}"
        if gap.absolute < math.inf
        else f"it differs{place}"
    )
