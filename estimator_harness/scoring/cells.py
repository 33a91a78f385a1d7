"""Reads a chunk's labels, weights and slices, each of which has one value in a row."""

import contextlib
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimator_harness.scoring.histogram import Array
from estimator_harness.serving.readers.chunk import Cells, Chunk

_TRUTHS = {"true": 1.0, "false": 0.0}


class Column:
    def __init__(self, chunk: Chunk, name: str, cells: Cells) -> None:
        self._chunk, self._name = chunk, name
        if isinstance(cells, list):
            is_text = set(map(type, cells)) <= {str, type(None)}
            cells = pa.array(cells if is_text else map(_as_text, cells), pa.string())
        elif pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
            cells = pa.array(map(_as_text, cells.to_pylist()), pa.string())
        self._cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells

    def texts(self) -> tuple[list[str], Array]:
        """The distinct values, of which a missing one is "", and each row's place among them."""
        texts = pc.utf8_trim_whitespace(self._cells.cast(pa.string())).fill_null("")
        encoded = texts.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def numbers(self) -> Array:
        with contextlib.suppress(pa.ArrowException):
            if not pa.types.is_temporal(self._cells.type):
                values = self._cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
                if np.isfinite(values).all():
                    return values
        texts, places = self.texts()
        values = np.array([_number(text) for text in texts])[places]
        self.require(np.isfinite(values), "a number, true or false")
        return values

    def places_among(self, classes: Sequence[str]) -> Array:
        texts, places = self.texts()
        numbers = {_number(name): place for place, name in enumerate(classes)}
        names = {name: place for place, name in enumerate(classes)}
        found = np.array([names.get(text, numbers.get(_number(text), -1)) for text in texts])[
            places
        ]
        shown = ", ".join(f"{name!r:.30}" for name in classes[:8]) + ", ..." * (len(classes) > 8)
        self.require(found >= 0, f"one of the model's classes: {shown}")
        return found

    def require(self, is_valid: Array, expected: str) -> None:
        if not is_valid.all():
            row = int(is_valid.argmin())
            texts, places = self.texts()
            found = f"is {texts[places[row]]!r:.60}" if texts[places[row]] else "is empty"
            raise self._chunk.error(
                row, f", column '{self._name}': it {found}, and must be {expected}."
            )


def _as_text(value: object) -> str | None:
    if isinstance(value, list) and len(value) <= 1:
        value = next(iter(value), None)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | None) else json.dumps(value, default=str)


def _number(text: str) -> float:
    """NaN for any other text."""
    with contextlib.suppress(ValueError):
        if text.isascii() and "_" not in text:
            return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else float(text)
    return float("nan")
