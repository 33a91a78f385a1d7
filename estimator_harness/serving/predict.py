"""Streams rows through a signature, in batches and in their order."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.errors import gist
from estimator_harness.errors import UsageError, suggest
from estimator_harness.logs import logger
from estimator_harness.serving.columns import BadCell
from estimator_harness.serving.signature import Signature, Values
from estimator_harness.serving.tables import CSV, Row, TableReader

BATCH_ROWS = 512
# Keeps memory flat when rows are wide.
_BATCH_VALUES = 2**22

_Batch = list[tuple[int, Values]]


def predictions(signature: Signature, table: TableReader) -> Iterator[dict[str, Any]]:
    for batch in _batches(signature, _parsed(signature, table)):
        yield from _predict(signature, table, batch)


def _parsed(signature: Signature, table: TableReader) -> Iterator[tuple[int, Values]]:
    unseen = {column.name for column in signature.columns}
    row = None
    for count, row in enumerate(table.rows()):
        values = {}
        for column in signature.columns:
            try:
                values[column.name] = column.read(row.cells, from_text=table.format == CSV)
            except BadCell as problem:
                raise table.error(row.line, f", column '{column.name}': {problem}.") from None
        unseen = {name for name in unseen if name not in row.cells and values[name] is None}
        if count == 0 and table.format == CSV:
            _check_header(unseen, row, table)
        yield row.line, values
    if row is not None and unseen:
        logger.warning("No row has %s, which the model reads.", ", ".join(sorted(unseen)))


def _check_header(missing: set[str], row: Row, table: TableReader) -> None:
    """A tf.Example may lack a feature, but a whole column that is missing is a mistake."""
    for name in sorted(missing):
        hint = suggest(name, row.cells).replace("Did you mean", "Is it")
        raise UsageError(
            f"{table.path} has no column '{name}', which the model reads.{hint} "
            "Add it, with empty cells where it has no value."
        )


def _batches(signature: Signature, rows: Iterable[tuple[int, Values]]) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for line, values in rows:
        is_full = len(batch) == (signature.fixed_batch_size or BATCH_ROWS) or size > _BATCH_VALUES
        if batch and (is_full or not signature.can_batch(batch[0][1], values)):
            yield batch
            batch, size = [], 0
        batch.append((line, values))
        size += sum(array.size for array in values.values() if array is not None)
    if batch:
        yield batch


def _predict(signature: Signature, table: TableReader, batch: _Batch) -> list[dict[str, Any]]:
    try:
        return signature([values for _, values in batch])
    except tf.errors.InvalidArgumentError as error:
        if len(batch) == 1:
            raise table.error(batch[0][0], f": the model refuses it: {gist(error)}.") from None
    half = len(batch) // 2  # Halved until the row is found.
    return _predict(signature, table, batch[:half]) + _predict(signature, table, batch[half:])
