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
from collections.abc import Iterator
from typing import Any

from estimator_harness.logs import logger
from estimator_harness.serving import formats
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Chunk, Wanted
from estimator_harness.serving.readers.lines import MAX_LINE_CHARACTERS, Lines

# How many lines that are not blank may come before the header.
MAX_TITLE_LINES = 20

_SEPARATORS = ",;\t|"
_EXCELS_HINT = re.compile(r"sep=(.)\s*")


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
    rows = _rows(lines, header)
    while True:
        numbers, records, end = [], [], lines.characters + CHUNK_BYTES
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


def _column(records: list[list[str]], places: names.Places, name: str) -> list[Any]:
    place = places[name]
    if isinstance(place, int):
        return [cells[place] for cells in records]
    return [[cells[index] for index in place] for cells in records]


def _find_header(lines: Lines, file_format: str, wanted: Wanted) -> _Header:
    """The first line that names the most features, with the separator that makes it do so."""
    head = lines.head(MAX_TITLE_LINES + 1)
    usual = "\t" if file_format == formats.TSV else ","
    hint = _EXCELS_HINT.fullmatch(next(filter(str.strip, head)))
    separators = hint[1] if hint else usual + _SEPARATORS.replace(usual, "")
    found = [header for each in separators for header in _headers(head, each, wanted)]
    if not found:
        raise lines.error(1, "there is no header. Name the columns on the first line")
    return max(found, key=lambda each: (each.found_features, -each.first_line, len(each.names)))


def _headers(head: list[str], separator: str, wanted: Wanted) -> Iterator[_Header]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    end = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            start, end = end, reader.line_num
            if not "".join(cells).strip() or _EXCELS_HINT.fullmatch(head[start]):
                continue
            cells = [each.strip() for each in cells]
            try:
                count = len(names.locate(wanted, cells).keys() & wanted.features)
            except names.AmbiguousName:  # Which is reported once this is the header.
                count = len(wanted.features)
            _, *rest = next(csv.reader(head[start:end], delimiter=separator))
            is_spaced = any(rest) and all(each[:1] in (" ", "") for each in rest)
            yield _Header(cells, separator, is_spaced, start + 1, end, count)
            if count == len(wanted.features):
                return


def _rows(lines: Lines, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells."""
    below, width = itertools.islice(lines, header.last_line, None), len(header.names)
    reader = csv.reader(
        below, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True
    )
    number, blank = header.last_line + 1, None
    try:
        for cells in reader:
            # Spreadsheets save a blank row as its separators. A lone "" is an empty value.
            if not "".join(cells).strip() and (cells != [""] or width > 1):
                blank = blank or number
            elif blank and width == 1:
                raise lines.error(
                    blank,
                    'in a file of one column, a blank line may be a row. Remove it, or write ""',
                )
            elif len(cells) != width and (len(cells) < width or any(cells[width:])):
                raise lines.error(number, _wrong_width(cells, header))
            elif cells == header.names and width > 1:
                raise lines.error(number, "it repeats the header. Remove it")
            else:
                yield number, cells
            number = header.last_line + reader.line_num + 1
    except csv.Error as error:
        raise lines.error(number, f"it is not valid CSV ({error}). Check its quotes") from None


def _wrong_width(cells: list[str], header: _Header) -> str:
    problem = f"it has {len(cells)} cells, and the header {len(header.names)}"
    if len(cells) < len(header.names):
        return problem
    problem += f". Put quotes around a cell that contains {header.separator!r}"
    has_digits = any(a[-1:].isdigit() and b[:1].isdigit() for a, b in itertools.pairwise(cells))
    is_number = header.separator == "," and has_digits
    return problem + ", and write numbers with no decimal comma or thousands separator" * is_number
