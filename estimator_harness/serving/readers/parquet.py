"""Parquet. Only the wanted columns are read."""

import functools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from estimator_harness.errors import UsageError
from estimator_harness.serving import formats
from estimator_harness.serving.readers import names
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Cells, Chunk, Wanted


def chunks(source: str, path: Path, wanted: Wanted) -> Iterator[Chunk]:
    try:
        with pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            yield from _chunks(source, file, wanted)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{source} can't be read as Parquet: {error}") from None


def _chunks(source: str, file: pq.ParquetFile, wanted: Wanted) -> Iterator[Chunk]:
    header = file.schema_arrow.names
    fields = {
        name: header[place] if isinstance(place, int) else [header[index] for index in place]
        for name, place in names.check_header(source, wanted, header).items()
    }
    needed = {f for each in fields.values() for f in ([each] if isinstance(each, str) else each)}
    start = 1
    for batch in file.iter_batches(_rows_per_chunk(file, wanted), columns=sorted(needed)):
        yield Chunk(
            source=source,
            format=formats.PARQUET,
            unit="row",
            numbers=range(start, start + batch.num_rows),
            cells=functools.partial(_column, batch, fields),
            names=header,
        )
        start += batch.num_rows


def _rows_per_chunk(file: pq.ParquetFile, wanted: Wanted) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((g.total_byte_size // g.num_rows for g in groups if g.num_rows), default=0)
    return max(1, min(wanted.max_rows, CHUNK_BYTES // (row_bytes + 1)))


def _column(batch: pa.RecordBatch, fields: dict[str, str | list[str]], name: str) -> Cells:
    field = fields[name]
    if isinstance(field, str):
        return batch.column(field)
    return list(map(list, zip(*(batch.column(each).to_pylist() for each in field), strict=True)))
