"""CSV and TSV.

Python's `csv` splits the lines. pyarrow's reader can't take a space before a quoted cell, or rows
with more empty cells than the header has, and it does not know on which line a row is.
"""

import contextlib
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from estimator_harness.logs import logger
from estimator_harness.serving import formats
from estimator_harness.serving.readers import names, quoting
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Chunk, Wanted
from estimator_harness.serving.readers.lines import MAX_LINE_CHARACTERS, Lines

# How many lines that are not blank may come before the header.
MAX_TITLE_LINES = 20

_SEPARATORS = ",;\t|"
_EXCELS_HINT = re.compile(r"sep=(.)\s*")

_EMPTY_ROW = "all its cells are empty, and the model needs values. Fill it in, or remove it"
_BLANK_LINE = 'in a file of one column, a blank line may be a row. Remove it, or write ""'

# A row's first line, and its cells.
_Row = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    # Whether a space follows each separator, as in `a, b, c`.
    is_spaced: bool
    first_line: int
    last_line: int
    found_features: int


def chunks(lines: Lines, file_format: str, wanted: Wanted) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _find_header(lines, file_format, wanted)
    places = names.check_header(lines.source, wanted, header.names)
    above = lines.head(1)[: header.first_line - 1]
    if any(re.search(r"\w", line) and not _EXCELS_HINT.fullmatch(line) for line in above):
        logger.warning(
            "The header of %s is on line %d, so what is above it is skipped.",
            lines.source,
            header.first_line,
        )
    rows = _rows(lines, header, _split_lines(lines, header, _indices(places)), wanted)
    while True:
        numbers = []
        records = []
        end = lines.characters + CHUNK_BYTES
        for number, cells in itertools.islice(rows, wanted.max_rows):
            numbers.append(number)
            records.append(cells)
            if lines.characters > end:
                break
        if not records:
            return
        yield Chunk(
            source=lines.source,
            format=file_format,
            unit="line",
            numbers=numbers,
            cells=functools.partial(_column, records, places),
            names=header.names,
        )


def _indices(places: names.Places) -> set[int]:
    groups = ([place] if isinstance(place, int) else place for place in places.values())
    return {index for group in groups for index in group}


def _column(records: list[list[str]], places: names.Places, name: str) -> list[Any] | None:
    place = places.get(name)
    if place is None:
        return None
    if isinstance(place, int):
        return [cells[place] for cells in records]
    return [[cells[index] for index in place] for cells in records]


def _find_header(lines: Lines, file_format: str, wanted: Wanted) -> _Header:
    """The first line that names the most features, with the separator that makes it do so."""
    head = lines.head(MAX_TITLE_LINES + 1)
    usual = "\t" if file_format == formats.TSV else ","
    hint = _EXCELS_HINT.fullmatch(next(filter(str.strip, head)))
    separators = hint[1] if hint else usual + _SEPARATORS.replace(usual, "")
    found = [header for separator in separators for header in _headers(head, separator, wanted)]
    if not found:
        raise lines.error(1, "there is no header. Name the columns on the first line")
    return max(
        found, key=lambda header: (header.found_features, -header.first_line, len(header.names))
    )


def _headers(head: list[str], separator: str, wanted: Wanted) -> Iterator[_Header]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    end = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            start, end = end, reader.line_num
            if not "".join(cells).strip() or _EXCELS_HINT.fullmatch(head[start]):
                continue
            cells = [cell.strip() for cell in cells]
            try:
                count = len(names.locate(wanted, cells).keys() & {*wanted.features, wanted.records})
            except names.AmbiguousName:  # That is reported if this line turns out to be the header.
                count = len(wanted.features)
            _, *rest = next(csv.reader(head[start:end], delimiter=separator))
            is_spaced = any(rest) and all(cell[:1] in (" ", "") for cell in rest)
            yield _Header(cells, separator, is_spaced, start + 1, end, count)
            if count >= len(wanted.features):
                return


def _split_lines(lines: Lines, header: _Header, wanted: Collection[int]) -> Iterator[_Row]:
    """Splits the lines below the header. `wanted` are the places of the cells that are used."""
    separator = header.separator
    width = len(header.names)
    header_text = "".join(lines.head(1)[header.first_line - 1 : header.last_line])
    may_be_unquoted = separator in quoting.SEPARATORS and '"' not in header_text
    is_unquoted = may_be_unquoted and quoting.is_unquoted(
        lines.head(quoting.SAMPLE_LINES, CHUNK_BYTES)[header.last_line :], separator, width
    )
    row_lines: list[str] = []

    def noted(texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            row_lines.append(text)
            yield text

    below = itertools.islice(lines, header.last_line, None)
    reader = csv.reader(
        noted(below) if may_be_unquoted and not is_unquoted else below,
        delimiter=separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    number = header.last_line + 1
    try:
        for cells in reader:
            if row_lines and (doubt := quoting.doubt(row_lines, separator, width, wanted)):
                raise lines.error(
                    number,
                    f"{doubt}. If they enclose a cell, put quotes around the header's names too. "
                    "If they are text, convert the file to JSON Lines or Parquet",
                )
            row_lines.clear()
            yield number, cells
            number = header.last_line + reader.line_num + 1
    except csv.Error as error:
        raise lines.error(number, f"it is not valid CSV ({error}). Check its quotes") from None


def _rows(lines: Lines, header: _Header, split: Iterable[_Row], wanted: Wanted) -> Iterator[_Row]:
    """Checks each row's width, and leaves out what is no row."""
    width = len(header.names)
    # The first of the empty lines that can't be predicted. They may only end the file.
    first_empty = None
    for number, cells in split:
        is_empty = not "".join(cells).strip()
        if is_empty and len(cells) <= 1 and width > 1:
            continue
        if not cells or (is_empty and width > 1 and not wanted.takes_empty_rows):
            first_empty = first_empty or number
        elif first_empty:
            raise lines.error(first_empty, _EMPTY_ROW if width > 1 else _BLANK_LINE)
        elif len(cells) != width and (len(cells) < width or any(cells[width:])):
            raise lines.error(number, _wrong_width(cells, header))
        elif cells == header.names and width > 1:
            raise lines.error(number, "it repeats the header. Remove it")
        else:
            yield number, cells
    if first_empty and width > 1:
        logger.warning(
            "%s has only separators from line %d on, as a spreadsheet may leave them, so those "
            "lines are skipped.",
            lines.source,
            first_empty,
        )


def _wrong_width(cells: list[str], header: _Header) -> str:
    problem = f"it has {len(cells)} cells, and the header {len(header.names)}"
    if len(cells) < len(header.names):
        return problem
    problem += f". Put quotes around a cell that contains {header.separator!r}"
    neighbours = itertools.pairwise(cells)
    has_digits = any(left[-1:].isdigit() and right[:1].isdigit() for left, right in neighbours)
    if header.separator == "," and has_digits:
        problem += ", and write numbers with no decimal comma or thousands separator"
    return problem
