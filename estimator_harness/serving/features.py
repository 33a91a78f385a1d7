"""Reads the model's columns from each chunk, and refuses an input that lacks one."""

import collections

import numpy as np

from estimator_harness.errors import UsageError
from estimator_harness.serving import columns
from estimator_harness.serving.cells import Column
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import Chunk
from estimator_harness.serving.rows import Array, Rows
from estimator_harness.serving.signature import Signature
from estimator_harness.serving.spelling import SpellingCheck

# Ignored names only serve to suggest a spelling, and a file's keys may differ in every row.
_MAX_IGNORED_NAMES = 1000


class FeatureReader:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        vocabularies = signature.vocabularies()
        self._checks = {
            column.name: SpellingCheck(column.name, vocabularies.get(column.name))
            for column in signature.columns
        }
        # For each file, the features that some row has, and its columns that the model ignores.
        self._found: dict[str, set[str]] = collections.defaultdict(set)
        self._ignored: dict[str, set[str]] = collections.defaultdict(set)

    def rows_of(self, chunk: Chunk) -> Rows:
        records = self._records(chunk)
        if records is not None and (chunk.records is None or not self._signature.parses_examples):
            return Rows(len(chunk), {}, records)
        found = self._found[chunk.source]
        values = {}
        for column in self._signature.columns:
            name = column.name
            check = self._checks[name]
            if records is not None and name in found and not check.may_all_miss:
                continue  # The model parses it, and there is nothing left to check.
            values[name] = columns.read(column, chunk)
            check.check(values[name], chunk)
            if name not in found and chunk.cells(name) is not None:
                found.add(name)
        if len(self._ignored[chunk.source]) < _MAX_IGNORED_NAMES:
            self._ignored[chunk.source] |= set(chunk.names) - self._checks.keys()
        return Rows(len(chunk), values) if records is None else Rows(len(chunk), {}, records)

    def _records(self, chunk: Chunk) -> Array | None:
        """The chunk's serialized records, if it has some that go to the model as they are."""
        name = self._signature.records_input
        if name is None:
            return None
        if not self._signature.parses_examples:
            return None if name in chunk.names else chunk.records
        if chunk.records is not None or name not in chunk.names:
            return chunk.records
        if any(chunk.cells(feature) is not None for feature in self._checks):
            return None
        return columns.read(Column(name, np.dtype(object), ()), chunk).flat

    def finish(self) -> None:
        """Call it after the last row, since only then is it known that no row has a feature."""
        for name in sorted(self._signature.used_columns):
            self._check_is_present(name)
        for check in self._checks.values():
            check.finish()

    def _check_is_present(self, name: str) -> None:
        having = [source for source, found in self._found.items() if name in found]
        usual = {other for source in having for other in self._ignored[source]}
        for source, found in self._found.items():
            # One shard may well lack a rare feature, but not with a similar name in its place.
            hint = "" if name in found else names.hint(name, self._ignored[source] - usual)
            if hint or not having:
                raise UsageError(
                    f"No row of {source} has '{name}', which the model reads.{hint} If it is left "
                    "out on purpose, name it in one row with no value, which in JSON is null."
                )
