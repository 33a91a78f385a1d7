"""What one cell means as the value of an input, or why it is none."""

import dataclasses
import decimal
import json
import math
import re
from typing import Any

import numpy as np

from estimator_harness.serving import binary

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_MEANT_AS_LIST = re.compile(r"""\s*\[[\s\[]*["']""")
_GROUPED_DIGITS = re.compile(r"\s*[+-]?\d[\d.]*([,'_\s]\d[\d.]*)+(e[+-]?\d+)?\s*", re.IGNORECASE)


class BadCell(Exception):
    """Carries what is wrong with a cell to the place that knows its line."""


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    # The dtype `object` stands for text.
    dtype: np.dtype[Any]
    # The shape of one row's value, with None where any size will do.
    shape: tuple[int | None, ...] | None
    is_required: bool = True

    @property
    def takes_empty_cell(self) -> bool:
        return not self.is_required or (self.dtype == object and self.size in (1, None))

    def read(self, value: Any, *, from_text: bool) -> np.ndarray[Any, Any] | None:
        """Returns None if the cell leaves an optional feature out."""
        if from_text and isinstance(value, str):
            value = self._parsed(value)
        if value is None or (value == [] and not self.is_required):
            if self.is_required:
                raise BadCell(f"it is empty, and must be {self.expected}")
            return None
        try:
            nested = np.array(value, dtype=object)
        except (ValueError, RecursionError):
            raise BadCell(f"it must be {self.expected}") from None
        flat = np.array([self._scalar(item, from_text) for item in nested.ravel()], self.dtype)
        return self._shaped(flat.reshape(nested.shape))

    def _parsed(self, text: str) -> Any:
        is_text = self.dtype == object
        if not text.strip() and not (is_text and self.is_required):
            return None
        if is_text and binary.START.match(text):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise BadCell(f"{text!r:.60} is not a valid JSON object") from None
        if not text.lstrip().startswith("[") or (is_text and self.size == 1):
            return text
        is_plain = is_text and not _MEANT_AS_LIST.match(text)  # Such as [deleted].
        try:
            items = json.loads(text)
        except (ValueError, RecursionError):
            if is_plain:
                return text
            raise BadCell(f"{text!r:.60} is not a valid JSON list") from None
        are_texts = all(type(item) in (str, int, list) or binary.is_encoded(item) for item in items)
        return text if is_plain and not are_texts else items

    @property
    def size(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)

    def _scalar(self, value: Any, from_text: bool) -> Any:
        kind = self.dtype.kind
        if kind == "O":
            if isinstance(value, bytes):
                return value
            if binary.is_encoded(value) or type(value) in (str, int):
                return _bytes(value)
        elif kind == "b":
            if (truth := _TRUTHS.get(str(value).strip().lower())) is not None:
                return truth
        elif isinstance(value, bool):
            if kind in "iu":  # As a tf.Example holds a flag.
                return int(value)
        elif (number := _number(value, from_text)) is not None:
            if kind == "f" and abs(number) <= float(np.finfo(self.dtype).max):
                return number
            fits = kind in "iu" and np.iinfo(self.dtype).min <= number <= np.iinfo(self.dtype).max
            if fits and number == int(number):
                return int(number)
        shown = json.dumps(value) if isinstance(value, bool | None) else f"{value!r:.60}"
        raise BadCell(f"{shown} is not {self._kind()}{self._fix(value, from_text)}")

    def _fix(self, value: Any, from_text: bool) -> str:
        if self.dtype.kind not in "iuf":
            return ""
        if str(value).strip().lower() in ("true", "false"):
            return ". Write 1 or 0"
        if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value):
            return ". Write it with no decimal comma or thousands separator, as in 1234.5"
        is_quoted = not from_text and isinstance(value, str) and _number(value, True) is not None
        return ", but text. Store it as a number" if is_quoted else ""

    def _shaped(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if self.shape is None:
            return array
        if self.size == array.size:
            return array.reshape([size or 0 for size in self.shape])
        if not array.ndim and len(self.shape) == 1:
            array = array.reshape(1)
        sizes = zip(self.shape, array.shape, strict=False)
        if array.ndim == len(self.shape) and all(size in (None, found) for size, found in sizes):
            return array
        raise BadCell(f"it has {array.size} values, and must be {self.expected}")

    def _kind(self) -> str:
        whole = f"a whole number that fits {self.dtype.name}"
        names = {
            "O": "text",
            "b": "true or false",
            "f": f"a finite number that fits {self.dtype.name}",
        }
        return names.get(self.dtype.kind, whole)

    @property
    def expected(self) -> str:
        if self.shape is None or self.size == 1:
            return self._kind()
        shape = " x ".join("any" if size is None else str(size) for size in self.shape)
        return f"a list of {shape} values, each {self._kind()}"


def _bytes(value: Any) -> bytes:
    try:
        return binary.decode(value) if binary.is_encoded(value) else str(value).encode()
    except UnicodeEncodeError:
        raise BadCell(f'{value!a:.60} is not Unicode text. Write bytes as {{"b64": ...}}') from None
    except ValueError:
        raise BadCell(f"{value['b64']!r:.60} is not base64 in the standard alphabet") from None


def _number(value: Any, from_text: bool) -> int | float | None:
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, int | float):
        return value
    if from_text and isinstance(value, str) and value.isascii() and "_" not in value:
        for parse in (int, float):  # int first: a float can't hold every int64.
            try:
                return parse(value)
            except ValueError:
                continue
    return None
