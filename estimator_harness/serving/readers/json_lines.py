"""JSON Lines.

Python's `json` parses the lines. pyarrow's reader wants one type for a key in all rows, even for a
key that the model does not read.
"""

import collections
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from estimator_harness.serving import formats
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Chunk, Wanted
from estimator_harness.serving.readers.lines import Lines


def chunks(lines: Lines, wanted: Wanted) -> Iterator[Chunk]:
    objects = _objects(lines)
    locate = functools.lru_cache(64)(functools.partial(names.locate, wanted))
    while True:
        numbers: list[int] = []
        columns: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        keys: dict[str, Any] = {}
        end = lines.characters + CHUNK_BYTES
        for index, (number, row) in enumerate(itertools.islice(objects, wanted.max_rows)):
            try:
                places = locate(tuple(row))
            except names.AmbiguousName as problem:
                raise lines.error(number, str(problem)) from None
            values = list(row.values())
            for name, place in places.items():
                columns[name][index] = (
                    values[place]
                    if isinstance(place, int)
                    else [values[position] for position in place]
                )
            numbers.append(number)
            keys |= row
            if lines.characters > end:
                break
        if not numbers:
            return
        indices = range(len(numbers))
        yield Chunk(
            source=lines.source,
            format=formats.JSON_LINES,
            unit="line",
            numbers=numbers,
            cells={name: list(map(cells.get, indices)) for name, cells in columns.items()}.get,
            names=list(keys),
        )


def _objects(lines: Lines) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = json.JSONDecoder(object_pairs_hook=_without_duplicates).decode
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            row = decode(text)
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', error)})"
        else:
            if isinstance(row, dict):
                yield number, row
                continue
            problem = "it is not a JSON object"
        raise lines.error(number, f"{problem}. JSON Lines has one object on each line")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"'{name}' is set twice")
    return row
