"""Streams rows through a signature, in batches and in their order."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.errors import gist
from estimator_harness.errors import UsageError, suggest
from estimator_harness.logs import logger
from estimator_harness.serving.columns import BadCell
from estimator_harness.serving.row_files import CSV, Row, TableReader
from estimator_harness.serving.signature import Signature, Values

BATCH_ROWS = 512
# Keeps memory flat when rows are wide.
_BATCH_VALUES = 2**22

_Batch = list[tuple[int, Values]]
_Array = np.ndarray[Any, Any]
_Arrays = dict[str, _Array]


def predictions(signature: Signature, table: TableReader) -> Iterator[dict[str, Any]]:
    splitter = _Splitter(signature)
    for batch in _batches(signature, _parsed(signature, table)):
        yield from _predict(splitter, table, batch)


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


def _predict(splitter: "_Splitter", table: TableReader, batch: _Batch) -> list[dict[str, Any]]:
    try:
        return splitter.by_row([values for _, values in batch])
    except tf.errors.InvalidArgumentError as error:
        if len(batch) == 1:
            raise table.error(batch[0][0], f": the model refuses it: {gist(error)}.") from None
    half = len(batch) // 2  # Halved until the row is found.
    return _predict(splitter, table, batch[:half]) + _predict(splitter, table, batch[half:])


class _Splitter:
    """Gives each row the outputs that it would get alone.

    A shape can't show whether an output has an entry for each row: a transposed batch may have the
    same. So the entries are taken only if they stay the same when the rows are batched otherwise.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._size = signature.fixed_batch_size
        outputs = signature.outputs
        # One more call would change what the next one returns.
        self._is_stateful = any(each.changes_state for each in outputs.values())
        # Those with no batch dimension, as far as is known yet.
        self._whole = {
            name
            for name, each in outputs.items()
            if not each.reads_input or each.fixed_length not in (None, self._size)
        }
        # Those for which the shape has to do, since no other call would return the same.
        self._unchecked = {
            name
            for name, each in outputs.items()
            if each.reads_input and (self._is_stateful or (each.is_random and self._size))
        }
        self._has_warned = False
        if self._unchecked and self._size != 1:
            logger.warning(
                "The model keeps state or draws random numbers, so %s can't be checked: an output "
                "that is as long as the batch is taken to have an entry for each row.",
                ", ".join(sorted(self._unchecked)),
            )

    def by_row(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        if len(rows) == 1 and not self._is_stateful:
            return self._singly(rows)
        batch = self._signature(rows)
        columns = {name: self._entries(name, array, len(rows)) for name, array in batch.items()}
        doubtful = [] if self._is_stateful else self._batch_dependent(rows, columns)
        if not doubtful:
            plain = {name: _plain_rows(each) for name, each in columns.items()}
            return [{name: each[i] for name, each in plain.items()} for i in range(len(rows))]
        self._warn(doubtful)
        return self._singly(rows)

    def _warn(self, names: list[str]) -> None:
        if not self._has_warned:
            logger.warning(
                "A row has no entry of its own in %s, so each row is predicted alone, %s.",
                ", ".join(names),
                f"in a batch of {self._size} copies of it" if self._size else "which is slower",
            )
        self._has_warned = True

    def _entries(self, name: str, array: _Array, count: int) -> Any:
        """What each of `count` rows gets, going by the shape."""
        is_split = name not in self._whole and array.shape[:1] == (self._size or count,)
        return array[:count] if is_split else [array] * count

    def _batch_dependent(self, rows: Sequence[Values], columns: dict[str, Any]) -> list[str]:
        """The outputs that change with the first row doubled, or the rest reversed in halves."""
        outputs, half = self._signature.outputs, len(rows) // 2
        names = [name for name in columns.keys() - self._unchecked if outputs[name].reads_input]
        changed = set()
        for part in filter(None, ([0, 0], range(half, 0, -1), range(len(rows) - 1, half, -1))):
            found = self._try([rows[index] for index in part])
            for name in names if found else ():
                before = [columns[name][index] for index in part]
                is_same = _are_close(before, self._entries(name, found[name], len(part)))
                if not is_same or (part[0] == 0 and self._varies(name, found[name])):
                    changed.add(name)
        return sorted(changed)

    def _varies(self, name: str, alone: _Array) -> bool:
        """Whether the entries of a fixed batch differ, though one row fills it."""
        if name in self._whole | self._unchecked or alone.shape[:1] != (self._size,):
            return False
        return not _are_close(alone, [alone[0]] * len(alone))

    def _singly(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        found = [self._signature([row]) for row in rows]
        doubled = {} if self._size else self._try([rows[0]] * 2)
        for name in self._signature.outputs:
            arrays = [each[name] for each in found]
            if self._size:
                is_whole = any(self._varies(name, array) for array in arrays)
            else:  # One entry is a batch dimension only if two rows give two.
                is_whole = bool(doubled) and doubled[name].shape[:1] != (2,)
            if is_whole:
                self._whole.add(name)
        # A ragged output's values may come to one for some rows.
        lengths = {name: {each[name].shape[:1] for each in found} for name in found[0]}
        self._whole |= {name for name, seen in lengths.items() if len(seen) > 1}
        outputs = self._signature.outputs
        padded = sorted(name for name in self._whole - self._unchecked if outputs[name].reads_input)
        if padded and (self._size or 0) > 1:
            self._warn(padded)
        return [
            {name: _plain_rows(self._entries(name, array, 1))[0] for name, array in each.items()}
            for each in found
        ]

    def _try(self, rows: Sequence[Values]) -> _Arrays:
        """Empty if the model takes no batch of this size."""
        try:
            return self._signature(rows)
        except tf.errors.InvalidArgumentError:
            return {}


def _are_close(first: Any, second: Any) -> bool:
    """Equal, but for the rounding that depends on a batch's size."""
    if np.shape(first[0]) != np.shape(second[0]):
        return False
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind in "biuOSU":
        return bool(np.array_equal(first, second))
    tolerance = 1e-5 if first.dtype.itemsize > 2 else 1e-2
    first, second = first.astype(float), second.astype(float)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, 10 * tolerance, tolerance * min(scale, 1), True))


def _plain_rows(entries: Any) -> list[Any]:
    """A list holds one array, which all rows share."""
    return [_plain(entries[0])] * len(entries) if isinstance(entries, list) else _plain(entries)


def _plain(array: _Array) -> Any:
    if array.dtype.kind in "OS":
        decode = np.vectorize(lambda text: text.decode(errors="backslashreplace"), [object])
        return decode(array).tolist()
    if array.dtype == np.float32:  # The shortest digits that give the same float32.
        return array.astype(str).astype(float).tolist()
    return (array if array.dtype.kind in "biuf" else array.astype(float)).tolist()
