"""Values that would silently miss the model's vocabulary, because of how a file spells them.

No value is ever changed, so that every format, and TensorFlow Serving, scores a row alike.
"""

import collections
import functools
import unicodedata
from typing import Any

import numpy as np

from estimator_harness.logs import logger
from estimator_harness.serving import formats
from estimator_harness.serving.readers.chunk import Chunk
from estimator_harness.serving.readers.names import folded, listed
from estimator_harness.serving.rows import Values

_TRUTHS = ("true", "false")


class SpellingCheck:
    """Checks one column over the whole input, and gives each warning only once."""

    def __init__(self, name: str, vocabulary: set[Any] | None) -> None:
        self._name = name
        self._vocabulary = vocabulary
        self._has_hit = False
        self._misses: list[Any] = []
        self._has_warned = False

    @property
    def may_all_miss(self) -> bool:
        return self._vocabulary is not None and not self._has_hit

    def check(self, values: Values, chunk: Chunk) -> None:
        is_text = values.flat.dtype == object
        if self._vocabulary is None:
            if is_text and chunk.format in formats.TEXT and not self._has_warned:
                self._warn_of_odd_spelling(values)
            return
        if not (is_text or self.may_all_miss):
            return
        distinct = dict.fromkeys(values.flat.tolist())
        misses = [value for value in distinct if value not in self._vocabulary]
        self._has_hit |= len(misses) < len(distinct)
        self._misses = self._misses or misses[:3]
        if is_text:
            for value in misses:
                self._check_miss(value, values, chunk)

    def finish(self) -> None:
        if self.may_all_miss and self._misses:
            logger.warning(
                "No value in the column '%s' is in the model's vocabulary. The input has such "
                "values as %s, and the vocabulary has %s.",
                self._name,
                listed(list(map(_shown, self._misses))),
                listed(list(map(_shown, sorted(self._vocabulary or ()))), 5),
            )

    @functools.cached_property
    def _entries(self) -> dict[str, list[str]]:
        entries = collections.defaultdict(list)
        for entry in map(_shown, sorted(self._vocabulary or ())):
            entries[folded(entry)].append(entry)
        return entries

    def _check_miss(self, value: bytes, values: Values, chunk: Chunk) -> None:
        text = _shown(value)
        near = self._entries.get(folded(text))
        if not near:
            return
        problem = f"{text!a} misses the vocabulary, which has {' and '.join(map(ascii, near))}"
        # Saving a CSV file can change a value in these ways, so it is not known which is meant.
        if chunk.format in formats.DELIMITED and _cleaned(text) in map(_cleaned, near):
            row = np.searchsorted(values.offsets, values.flat.tolist().index(value), "right") - 1
            raise chunk.error(
                int(row),
                f", column '{self._name}': {problem}. Spell it as the vocabulary does, or use "
                "JSON Lines or Parquet to score it as an unknown word.",
            )
        self._warn_once(f"{problem}. The model gets it as it is")

    def _warn_of_odd_spelling(self, values: Values) -> None:
        """Warns of a likely slip where no vocabulary shows the right spelling, as with hashing."""
        for text in map(_shown, dict.fromkeys(values.flat.tolist())):
            if text != text.strip() and text.strip():
                oddity = "has a space at its start or end"
            elif text in ("TRUE", "FALSE"):
                oddity = "is a spreadsheet's spelling"
            elif not unicodedata.is_normalized("NFC", text):
                oddity = "has a decomposed accent"
            else:
                continue
            if "\\x" not in text:  # Bytes that are not text have no spelling.
                advice = "The model gets it as it is, so check that it was trained on such values"
                self._warn_once(f"{text!a:.60} {oddity}. {advice}")

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("In the column '%s', %s.", self._name, problem)


def _shown(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _cleaned(text: str) -> str:
    """Drops what saving a file may change. Letter case stays, since it may mark another word."""
    text = unicodedata.normalize("NFC", text).strip()
    return text.lower() if text.lower() in _TRUTHS else text
