"""Writes predictions as CSV, JSON Lines or Parquet."""

import contextlib
import csv
import dataclasses
import decimal
import gzip
import io
import itertools
import json
import math
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.serving import binary, formats
from estimator_harness.serving.readers.chunk import Cells
from estimator_harness.serving.rows import Array
from estimator_harness.storage.metrics import strict_json
from estimator_harness.storage.outputs import binary_file

_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 2**16, 2**25
# Any ending but these and the formats' own is taken to say nothing.
_UNWRITTEN = {
    *(".arrow", ".avro", ".feather", ".h5", ".npy", ".npz", ".orc", ".pkl", ".xml"),
    *(".tfrecord", ".tfrecords", ".ods", ".xls", ".xlsx", ".bz2", ".xz", ".zip", ".zst"),
}
# An id or a label may well begin with - or @. It can do no harm unless it also calls or refers to
# something.
_ACTIVE_FORMULA = re.compile(r"\s*(=|[@+-].*[(|!])", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Part:
    """Consecutive rows of the output."""

    count: int
    kept: dict[str, Cells]
    # The arrays of an output have one entry for each row, when they are put end to end.
    outputs: dict[str, list[Array]]


class Output:
    """Opens a file that appears only once it is whole, or else takes stdout."""

    def __init__(self, path: Path | None, input_format: str, stack: contextlib.ExitStack) -> None:
        like_input = input_format if input_format in formats.TEXT else formats.JSON_LINES
        self._format = (path and formats.named_by(path)) or like_input
        self._file: Any = sys.stdout
        if path is None:
            return
        is_gzipped = formats.is_gzipped(path)
        if formats.ending(path) in _UNWRITTEN:
            raise UsageError(
                f"predict can't write a {formats.ending(path)} file. End the output's name in "
                ".csv, .tsv, .jsonl or .parquet."
            )
        self._file = stack.enter_context(binary_file(path))
        if is_gzipped:  # With no name and time in it, the same rows give the same file.
            self._file = stack.enter_context(gzip.GzipFile("", "wb", 6, self._file, mtime=0))
        if self._format != formats.PARQUET:
            text = io.TextIOWrapper(self._file, "utf-8", "backslashreplace", newline="")
            self._file = stack.enter_context(text)

    def write(self, names: Sequence[str], parts: Iterable[Part]) -> int:
        """Returns the number of rows."""
        count = 0

        def counted() -> Iterator[Part]:
            nonlocal count
            for part in parts:
                count += part.count
                yield part

        if self._format == formats.PARQUET:
            _write_parquet(self._file, names, counted())
        elif self._format == formats.JSON_LINES:
            _write_json_lines(self._file, names, counted())
        else:
            _write_csv(self._file, names, counted(), "\t" if self._format == formats.TSV else ",")
        return count


def _write_json_lines(file: IO[str], names: Sequence[str], parts: Iterable[Part]) -> None:
    for part in parts:
        outputs = itertools.starmap(_plain, part.outputs.items())
        columns = [*map(_plain_cells, part.kept.values()), *outputs]
        for row in zip(*columns, strict=True):
            file.write(_json(dict(zip(names, row, strict=True))) + "\n")


def _write_csv(file: IO[str], names: Sequence[str], parts: Iterable[Part], separator: str) -> None:
    # csv quotes a cell for a carriage return only if its lines end with one.
    lines = types.SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
    writer = csv.writer(lines, delimiter=separator, lineterminator="\r\n")
    guarded: set[str] = set()

    def cell(name: str, value: Any) -> Any:
        if not (isinstance(value, str) and _ACTIVE_FORMULA.match(value)):
            return _json(value) if isinstance(value, list | dict) else value
        if name not in guarded:
            guarded.add(name)
            logger.warning(
                "The column '%s' has text that a spreadsheet would run, which gets a ' in "
                "front. To keep it unchanged, write JSON Lines or Parquet.",
                name,
            )
        return f"'{value}"

    def output_cells(name: str, arrays: list[Array]) -> Iterable[Any]:
        values = _plain(name, arrays)
        if all(map(_prints_as_json, arrays)):
            return map(repr, values)
        return (cell(name, _unwrapped(value)) for value in values)

    header, is_first = [cell(name, name) for name in names], True
    for part in parts:
        if is_first:  # Not earlier, so that a refused input prints nothing.
            writer.writerow(header)
            is_first = False
        kept = ([cell(name, x) for x in _plain_cells(cells)] for name, cells in part.kept.items())
        outputs = itertools.starmap(output_cells, part.outputs.items())
        writer.writerows(zip(*kept, *outputs, strict=True))
    if is_first:
        writer.writerow(header)


def _prints_as_json(array: Array) -> bool:
    is_list = array.ndim > 1 and array.shape[1] != 1
    return is_list and array.dtype.kind in "iuf" and bool(np.isfinite(array).all())


def _unwrapped(value: Any) -> Any:
    """A column of one value is common, and reads better bare."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _text(value: Any) -> str | dict[str, str]:
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    return binary.text_or_encoded(value) if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_text).encode


def _json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:  # A NaN or an infinity.
        return _encode(strict_json(value))


def _plain_cells(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    if pa.types.is_float32(cells.type):
        cells = cells.cast(pa.string()).cast(pa.float64())
    is_time = pa.types.is_temporal(cells.type) and not pa.types.is_duration(cells.type)
    values = (cells.cast(pa.string()) if is_time else cells).to_pylist()
    return [
        _text(value) if isinstance(value, bytes | decimal.Decimal) else value for value in values
    ]


def _plain(name: str, arrays: list[Array]) -> list[Any]:
    rows = []
    for array in arrays:
        flat = _flat(name, array)
        if array.dtype == np.float32:  # The shortest digits that give the same float32.
            flat = flat.cast(pa.string()).cast(pa.float64())
        values = flat.to_numpy(zero_copy_only=False)
        if flat.type == pa.binary():
            convert = binary.encode if binary.is_binary_output(name) else binary.text_or_encoded
            values = np.array(list(map(convert, values)), object)
        rows += values.reshape(array.shape).tolist()
    return rows


def _flat(name: str, array: Array) -> pa.Array:
    if array.dtype.kind in "OS":
        strings = pa.array(array.ravel(), pa.binary())
        with contextlib.suppress(pa.ArrowInvalid):  # Bytes that are not UTF-8.
            return strings if binary.is_binary_output(name) else strings.cast(pa.string())
        return strings
    if array.dtype.kind == "c":
        raise UsageError(
            f"The output '{name}' has complex numbers, which no output format has. Export their "
            "real and imaginary parts."
        )
    is_plain = array.dtype.kind in "biu" or array.dtype in (np.float32, np.float64)
    return pa.array((array if is_plain else array.astype(float)).ravel())


def _output_column(name: str, arrays: list[Array]) -> pa.Array:
    pieces = [_nested(name, array) for array in arrays]
    if len({piece.type for piece in pieces}) == 1:
        return pa.concat_arrays(pieces)
    return _joined([pa.table({name: piece}) for piece in pieces])[name]  # Text and other bytes.


def _nested(name: str, array: Array) -> pa.Array:
    result = _flat(name, array)
    for depth in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:depth]) + 1) * array.shape[depth]
        result = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), result)
    return result


def _write_parquet(file: IO[bytes], names: Sequence[str], parts: Iterable[Part]) -> None:
    groups = _row_groups(names, parts)
    first = next(groups, pa.table({name: [] for name in names}))
    # A kept column with no value so far is most likely to be text.
    schema = pa.schema(
        field.with_type(pa.string()) if field.type == pa.null() else field for field in first.schema
    )
    with pq.ParquetWriter(file, schema) as writer:
        for group in itertools.chain([first], groups):
            with _explaining_mixed_types():
                table = _converted(group, schema)
            writer.write_table(table)


def _converted(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Arrow's cast alone would round floats, drop a struct's fields, and print numbers as text."""
    converted = _joined([schema.empty_table(), table]).cast(schema)
    for name, before, after in zip(schema.names, table.columns, converted.columns, strict=True):
        if before.type == after.type or _is_text_as_bytes(before.type, after.type):
            continue
        if before.to_pylist() != after.to_pylist():
            raise pa.ArrowInvalid(f"'{name}' was {after.type}, and is now {before.type}")
    return converted


def _is_text_as_bytes(before: pa.DataType, after: pa.DataType) -> bool:
    if pa.types.is_list(before) and pa.types.is_list(after):
        return _is_text_as_bytes(before.value_type, after.value_type)
    return before == pa.string() and after == pa.binary()


def _kept_array(cells: Cells) -> pa.Array:
    if isinstance(cells, pa.DictionaryArray):  # All files together may have many more categories.
        return cells.cast(pa.dictionary(pa.int32(), cells.type.value_type, cells.type.ordered))
    if not isinstance(cells, list):
        return cells
    if {bool, float} <= set(map(type, cells)):
        raise pa.ArrowInvalid("a column has both numbers and true or false")
    return pa.array(cells)


def _row_groups(names: Sequence[str], parts: Iterable[Part]) -> Iterator[pa.Table]:
    tables, rows, size = [], 0, 0
    for part in parts:
        with _explaining_mixed_types():
            kept = map(_kept_array, part.kept.values())
            outputs = itertools.starmap(_output_column, part.outputs.items())
            tables.append(pa.table([*kept, *outputs], names))
        rows, size = rows + part.count, size + tables[-1].get_total_buffer_size()
        if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
            yield _joined(tables)
            tables, rows, size = [], 0, 0
    if tables:
        yield _joined(tables)


def _joined(tables: list[pa.Table]) -> pa.Table:
    with _explaining_mixed_types():
        return pa.concat_tables(tables, promote_options="permissive")


@contextlib.contextmanager
def _explaining_mixed_types() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(
            f"A Parquet column has one type, and these rows don't fit one ({error}). "
            "Write JSON Lines, or leave the column out if it is a kept one."
        ) from None
