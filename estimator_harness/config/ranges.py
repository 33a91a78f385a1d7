"""The ranges that a search draws hyperparameters from.

found = find({"rate": {"type": "log", "min": 1e-4, "max": 1e-1}})
pin(hyperparameters, {"rate": 0.01})
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from estimator_harness.errors import UsageError, suggest

INT = "int"
FLOAT = "float"
LOG = "log"
CATEGORICAL = "categorical"
TYPES = (INT, FLOAT, LOG, CATEGORICAL)
KEYS = frozenset({"type", "min", "max", "values", "count"})
MAX_GRID_POINTS = 100_000
_MAX_INT = 2**53
_FOREIGN_TYPES = ("choice", "double", "loguniform")
_FOREIGN_KEYS = {"minval": "min", "maxval": "max", "vals": "values", "low": "min", "high": "max"}


@dataclasses.dataclass(frozen=True)
class Range:
    # Its place in the hyperparameters, with dots.
    name: str
    type: str
    min: float = 0
    max: float = 0
    values: tuple[Any, ...] = ()
    # How many points a grid takes from it.
    count: int | None = None

    @property
    def grid_size(self) -> int:
        if self.type == CATEGORICAL:
            return len(self.values)
        if self.type == INT:
            whole_numbers = int(self.max - self.min) + 1
            return min(self.count or whole_numbers, whole_numbers)
        if self.count is None:
            raise _refusal(self.name, "needs a `count` of points for a grid, such as count: 4")
        return 1 if self.min == self.max else self.count

    def points(self, count: int) -> list[Any]:
        """Evenly spread values, from end to end. A single one is the middle."""
        if self.type == CATEGORICAL:
            return list(self.values[:count])
        if count == 1:
            return [self._between(1, 2)]
        return [self._between(index, count - 1) for index in range(count)]

    def _between(self, part: int, whole: int) -> float:
        if self.type == INT:  # Rounds a half up, without a float.
            return self.min + (2 * part * (self.max - self.min) + whole) // (2 * whole)
        share = part / whole
        if self.type == LOG:
            value = self.min ** (1 - share) * self.max**share
        else:
            value = self.min * (1 - share) + self.max * share
        return min(max(float(f"{value:.12g}"), self.min), self.max)  # 0.01, not 0.009999...


def is_range(value: Any) -> bool:
    has_type = isinstance(value, dict) and value.get("type") in TYPES
    return has_type and value.keys() <= KEYS and not value.keys() <= {"type", "count"}


def names(hyperparameters: Mapping[Any, Any]) -> list[str]:
    return [name for name, value in _candidates(hyperparameters) if is_range(value)]


def find(hyperparameters: Mapping[Any, Any]) -> list[Range]:
    """Checks the ranges. A mapping that has a range's type, but is no range, is an error too."""
    found: dict[str, Range] = {}
    for name, value in _candidates(hyperparameters):
        if name in found:
            raise _refusal(name, "has the same name as another; take the dot out of its key")
        found[name] = _parse(name, value)
    return list(found.values())


def grid_size(ranges: list[Range]) -> int:
    size = math.prod(one_range.grid_size for one_range in ranges)
    if size > MAX_GRID_POINTS:
        raise UsageError(
            f"The grid has {size:,} points, and the limit is {MAX_GRID_POINTS:,}. Give its ranges "
            "a lower `count`, or use another search.method."
        )
    return size


def values_of(ranges: Iterable[Range], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each range's value. `drawn` holds the value, or its index in a categorical range."""
    return {
        one_range.name: one_range.values[drawn[one_range.name]]
        if one_range.values
        else drawn[one_range.name]
        for one_range in ranges
    }


def pin(value: Any, chosen: Mapping[str, Any], prefix: str = "") -> Any:
    """Copies hyperparameters, with the chosen value in the place of each range."""
    if prefix and is_range(value):
        return chosen[prefix[:-1]]
    if isinstance(value, dict):
        return {key: pin(item, chosen, f"{prefix}{key}.") for key, item in value.items()}
    if isinstance(value, list):
        return [pin(item, chosen, f"{prefix}{index}.") for index, item in enumerate(value)]
    return value


def _is_meant_as_range(value: Any) -> bool:
    if not isinstance(value, dict) or "type" not in value:
        return False
    names_a_range = str(value["type"]).lower() in (*TYPES, *_FOREIGN_TYPES)
    has_fields = value.keys() & {*KEYS, *_FOREIGN_KEYS} != {"type"}
    return value.keys() >= {"min", "max"} or (names_a_range and has_fields)


def _candidates(container: Any, prefix: str = "") -> Iterator[tuple[str, dict[Any, Any]]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in items:
        if _is_meant_as_range(value):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list):
            yield from _candidates(value, f"{prefix}{key}.")


def _parse(name: str, fields: dict[Any, Any]) -> Range:
    kind = fields["type"]
    if kind not in TYPES:
        raise _refusal(name, f"has the type {kind!r:.40}; use one of {', '.join(TYPES)}")
    needed = {"values"} if kind == CATEGORICAL else {"min", "max"}
    allowed = {"type", "values"} if kind == CATEGORICAL else {"type", "min", "max", "count"}
    if unknown := fields.keys() - allowed:
        key = next(iter(unknown))
        hint = suggest(_FOREIGN_KEYS.get(key, str(key)), allowed)
        raise UsageError(
            f"The {kind} range hyperparameters.{name} can't have the key '{key}'.{hint} A mapping "
            "that is not meant as a range can go under 'data'."
        )
    if missing := needed - fields.keys():
        raise _refusal(name, f"needs `{min(missing)}`")
    if kind == CATEGORICAL:
        if not isinstance(fields["values"], list) or not fields["values"]:
            raise _refusal(name, "needs a list of `values`, such as [16, 32]")
        return Range(name, kind, values=tuple(fields["values"]))
    low, high, count = fields["min"], fields["max"], fields.get("count")
    if not all(type(bound) in (int, float) and abs(bound) < 1e300 for bound in (low, high)):
        raise _refusal(name, "needs finite numbers as `min` and `max`")
    if low > high:
        raise _refusal(name, f"has its min, {low}, above its max, {high}")
    if kind == LOG and low <= 0:
        raise _refusal(name, "needs a min above 0: give the values themselves, as in min: 1e-4")
    if kind == INT and not all(end == int(end) and abs(end) < _MAX_INT for end in (low, high)):
        raise _refusal(name, "needs whole numbers below 2^53 as `min` and `max`")
    if count is not None and (type(count) is not int or count < 1):
        raise _refusal(name, "needs a whole number of at least 1 as its `count`")
    number = int if kind == INT else float
    return Range(name, kind, number(low), number(high), count=count)


def _refusal(name: str, problem: str) -> UsageError:
    return UsageError(f"The range hyperparameters.{name} {problem}.")
