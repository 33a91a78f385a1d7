"""Values that would silently miss the model's vocabulary, because of how a file spells them."""

import collections
import dataclasses
import functools
import unicodedata
from typing import Any

import numpy as np

from estimator_harness.logs import logger
from estimator_harness.serving.readers.names import folded, listed
from estimator_harness.serving.rows import Values

_TRUTHS = ("true", "false")


class SpellingCheck:
    """Of one column, over the whole input. It says each thing once."""

    def __init__(self, name: str, vocabulary: set[Any] | None) -> None:
        self._name, self._vocabulary = name, vocabulary
        self._has_hit = False
        self._misses: list[Any] = []
        self._said: set[str] = set()

    @property
    def may_all_miss(self) -> bool:
        return self._vocabulary is not None and not self._has_hit

    def checked(self, values: Values, *, is_typed_text: bool) -> Values:
        """Only text that people type and save is respelled. Binary formats hold what was meant."""
        is_text = values.flat.dtype == object
        if not (self.may_all_miss or (is_text and (self._vocabulary or is_typed_text))):
            return values
        distinct = dict.fromkeys(values.flat.tolist())
        if self._vocabulary is None:
            self._warn_of_odd_spelling(distinct)
            return values
        misses = [value for value in distinct if value not in self._vocabulary]
        meant = {m: e for m in misses if is_text and (e := self._entry_meant(m, is_typed_text))}
        self._has_hit |= bool(meant) or len(misses) < len(distinct)
        self._misses = self._misses or misses[:3]
        if not meant:
            return values
        flat = np.array([meant.get(value, value) for value in values.flat], object)
        return dataclasses.replace(values, flat=flat)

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
    def _entries(self) -> dict[str, list[bytes]]:
        entries = collections.defaultdict(list)
        for entry in sorted(self._vocabulary or ()):
            entries[folded(_shown(entry))].append(entry)
        return entries

    def _entry_meant(self, value: bytes, may_respell: bool) -> bytes | None:
        text = _shown(value)
        near = self._entries.get(folded(text), [])
        same = [entry for entry in near if _cleaned(_shown(entry)) == _cleaned(text)]
        if may_respell and len(same) == 1:
            entry = _shown(same[0])
            self._say_once("respelled", f"{text!a} is read as {entry!a}, as the vocabulary has it")
            return same[0]
        if near:
            entries = " and ".join(ascii(_shown(entry)) for entry in near)
            problem = f"{text!a} misses the vocabulary, which has {entries}"
            self._say_once("near", f"{problem}. The model gets it as it is")
        return None

    def _warn_of_odd_spelling(self, values: dict[bytes, None]) -> None:
        """With no vocabulary, as in a hashed column, nothing shows which spelling is meant."""
        for text in map(_shown, values) if "odd" not in self._said else ():
            if text != text.strip() and text.strip():
                oddity = "has a space at its start or end"
            elif text in ("TRUE", "FALSE"):
                oddity = "is a spreadsheet's spelling"
            elif not unicodedata.is_normalized("NFC", text):
                oddity = "has a decomposed accent"
            else:
                continue
            advice = "The model gets it as it is, so check that it was trained on such values"
            self._say_once("odd", f"{text!a:.60} {oddity}. {advice}")

    def _say_once(self, kind: str, problem: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("In the column '%s', %s.", self._name, problem)


def _shown(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _cleaned(text: str) -> str:
    """Without what saving a file may change. Another letter case may be another word."""
    text = unicodedata.normalize("NFC", text).strip()
    return text.lower() if text.lower() in _TRUTHS else text
