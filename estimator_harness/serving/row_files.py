"""Reads and writes rows of CSV or JSON Lines, one at a time. Loads without TensorFlow."""

import codecs
import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from estimator_harness.errors import UsageError
from estimator_harness.storage.metrics import strict_json

CSV, JSON_LINES = "csv", "jsonl"
MAX_LINE_CHARACTERS = 2**24

_SUFFIXES = {
    ".csv": CSV,
    ".tsv": CSV,
    ".jsonl": JSON_LINES,
    ".ndjson": JSON_LINES,
    ".json": JSON_LINES,
}
_SEPARATORS = ",;\t|"
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]+(e[+-]?\d+)?$)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Row:
    line: int
    # Text for CSV; any JSON value for JSON Lines.
    cells: dict[str, Any]


def format_of(path: Path | None) -> str | None:
    return _SUFFIXES.get(path.suffix.lower()) if path else None


class TableReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            raw = path.open("rb")
        except OSError as error:
            raise UsageError(f"Can't read the input {path}: {error.strerror}.") from None
        is_utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8-sig"
        self._file = io.TextIOWrapper(raw, encoding, "surrogateescape", newline="")
        self._line = 0
        lines = self._lines()
        first = next((line for line in lines if line.strip()), None)
        if first is None:
            raise UsageError(f"{path} is empty. It needs rows, in CSV or JSON Lines.")
        self._rest = itertools.chain([first], lines)
        self._first = first
        self.format = format_of(path) or (JSON_LINES if first.lstrip()[0] == "{" else CSV)

    def close(self) -> None:
        self._file.close()

    def error(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {line}{problem}")

    def _lines(self) -> Iterator[str]:
        while True:
            try:
                line = self._file.readline(MAX_LINE_CHARACTERS + 1)
            except UnicodeError:
                line = "\0"
            if not line:
                return
            self._line += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise self.error(self._line, f": it is over {MAX_LINE_CHARACTERS:,} characters.")
            if _UNDECODED.search(line):
                raise self.error(self._line, ": it is not UTF-8 text. Save the file as UTF-8.")
            yield line

    def rows(self) -> Iterator[Row]:
        return self._csv_rows() if self.format == CSV else self._json_rows()

    def _csv_rows(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        if named := re.fullmatch(r"sep=(.)\s*", self._first):  # Excel's hint.
            separator = named[1]
            next(self._rest)
        else:
            separator = max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", self._first).count)
        records = self._records(separator)
        line, header = next(records, (self._line, []))
        header = [name.strip() for name in header]
        for name in header:
            if name and header.count(name) > 1:
                raise self.error(line, f": the column '{name}' appears twice. Keep one.")
        for line, cells in records:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise self.error(
                    line, f": it has {len(cells)} cells, and the header {len(header)}."
                )
            yield Row(line, dict(zip(header, cells, strict=False)))

    def _records(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(self._rest, delimiter=separator, strict=True)
        offset = self._line - 1 + self._first.startswith("sep=")
        blank = width = None
        while True:
            start = offset + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise self.error(
                    start, f": it is not valid CSV ({error}). Check its quotes."
                ) from None
            # Spreadsheets save a blank row as its separators. A lone "" is an empty value.
            if cells != [""] and not "".join(cells).strip():
                blank = blank or start
                continue
            if blank and width == 1:
                raise self.error(
                    blank,
                    ': in a file of one column, a blank line may be a row. Remove it, or write "".',
                )
            blank, width = None, width or len(cells)
            yield start, cells

    def _json_rows(self) -> Iterator[Row]:
        for text in filter(str.strip, self._rest):
            try:
                cells = json.loads(text, object_pairs_hook=_without_duplicates)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                cells = f"it is not valid JSON ({cause})"
            else:
                cells = cells if isinstance(cells, dict) else "it is not a JSON object"
            if isinstance(cells, str):
                raise self.error(self._line, f": {cells}. JSON Lines has one object on each line.")
            yield Row(self._line, cells)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"'{max(names, key=names.count)}' is set twice")
    return cells


class TableWriter:
    def __init__(self, file: IO[str], file_format: str, columns: Sequence[str], separator: str):
        self._file = file
        self._csv = None
        if file_format == CSV:
            self._csv = csv.writer(file, delimiter=separator, lineterminator="\n")
            self._csv.writerow(map(_csv_cell, columns))

    def write(self, row: dict[str, Any]) -> None:
        if self._csv:
            self._csv.writerow(map(_csv_cell, row.values()))
        else:
            self._file.write(json.dumps(strict_json(row), ensure_ascii=False) + "\n")


def _csv_cell(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, list):
            (value,) = value  # A column of one value is common, and reads better bare.
    if isinstance(value, list):
        return json.dumps(strict_json(value), ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
