"""Turns a row's cells into the values that a signature takes."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from estimator_harness.errors import suggest

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class BadCell(Exception):
    """Carries what is wrong with a cell to the place that knows its line."""


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    # `object` stands for text.
    dtype: np.dtype[Any]
    # Of one row's value; None where any size will do.
    shape: tuple[int | None, ...] | None
    is_required: bool = True

    def read(self, cells: dict[str, Any], *, from_text: bool) -> np.ndarray[Any, Any] | None:
        value = self._find(cells)
        is_blank = from_text and isinstance(value, str) and not value.strip()
        if value is None or (is_blank and (self.dtype != object or not self.is_required)):
            if self.is_required:
                raise BadCell(f"it is empty, and must be {self._expected()}")
            return None
        if from_text and isinstance(value, str) and self._is_list_text(value):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise BadCell(f"{value!r:.60} is not a valid JSON list") from None
        try:
            nested = np.array(value, dtype=object)
        except (ValueError, RecursionError):
            raise BadCell(f"it must be {self._expected()}") from None
        flat = np.array([self._scalar(each, from_text) for each in nested.ravel()], self.dtype)
        return self._shaped(flat.reshape(nested.shape))

    def _find(self, cells: dict[str, Any]) -> Any:
        if self.name in cells:
            return cells[self.name]
        spread: list[Any] = []
        while (key := f"{self.name}[{len(spread)}]") in cells:
            spread.append(cells[key])
        if not spread and self.is_required:
            hint = suggest(self.name, cells).replace("Did you mean", "Is it")
            raise BadCell(f"it is missing.{hint} The model needs {self._expected()} there")
        return spread or None

    def _is_list_text(self, text: str) -> bool:
        holds_one_text = self.dtype == object and self._size() == 1
        return text.lstrip().startswith("[") and not holds_one_text

    def _size(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)

    def _scalar(self, value: Any, from_text: bool) -> Any:
        kind = self.dtype.kind
        if kind == "O":
            if isinstance(value, str | int) and not isinstance(value, bool):
                return str(value).encode(errors="replace")
        elif kind == "b":
            if (truth := _TRUTHS.get(str(value).strip().lower())) is not None:
                return truth
        elif (number := _number(value, from_text)) is not None:
            if kind == "f" and abs(number) <= float(np.finfo(self.dtype).max):
                return number
            fits = kind in "iu" and np.iinfo(self.dtype).min <= number <= np.iinfo(self.dtype).max
            if fits and number == int(number):
                return int(number)
        raise BadCell(f"{value!r:.60} is not {self._kind()}")

    def _shaped(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if self.shape is None:
            return array
        if self._size() == array.size:
            return array.reshape([size or 0 for size in self.shape])
        if not array.ndim and len(self.shape) == 1:
            array = array.reshape(1)
        sizes = zip(self.shape, array.shape, strict=False)
        if array.ndim == len(self.shape) and all(size in (None, found) for size, found in sizes):
            return array
        raise BadCell(f"it has {array.size} values, and must be {self._expected()}")

    def _kind(self) -> str:
        whole = f"a whole number that fits {self.dtype.name}"
        names = {
            "O": "text",
            "b": "true or false",
            "f": f"a finite number that fits {self.dtype.name}",
        }
        return names.get(self.dtype.kind, whole)

    def _expected(self) -> str:
        if self.shape is None or self._size() == 1:
            return self._kind()
        shape = " x ".join("any" if size is None else str(size) for size in self.shape)
        return f"a list of {shape} values, each {self._kind()}"


def _number(value: Any, from_text: bool) -> int | float | None:
    if isinstance(value, int | float):
        return value
    if from_text and isinstance(value, str) and value.isascii() and "_" not in value:
        for parse in (int, float):  # int first: a float can't hold every int64.
            try:
                return parse(value)
            except ValueError:
                continue
    return None
