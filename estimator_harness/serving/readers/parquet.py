"""Parquet. Only the wanted columns are read."""

import functools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from estimator_harness.errors import UsageError
from estimator_harness.serving import formats
from estimator_harness.serving.readers import int96, names
from estimator_harness.serving.readers.chunk import CHUNK_BYTES, Cells, Chunk, Wanted

# For each wanted column, its field or the fields of its elements.
_Fields = dict[str, str | list[str]]


def chunks(source: str, path: Path, wanted: Wanted) -> Iterator[Chunk]:
    try:
        header = pq.read_schema(path).names
        fields = {
            name: header[place] if isinstance(place, int) else [header[index] for index in place]
            for name, place in names.check_header(source, wanted, header).items()
        }
        unit = int96.lossless_unit(source, path, _needed(fields))
        with pq.ParquetFile(
            path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit=unit
        ) as file:
            yield from _chunks(source, file, fields, wanted)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{source} can't be read as Parquet: {error}") from None


def _needed(fields: _Fields) -> list[str]:
    groups = ([field] if isinstance(field, str) else field for field in fields.values())
    return sorted({field for group in groups for field in group})


def _chunks(source: str, file: pq.ParquetFile, fields: _Fields, wanted: Wanted) -> Iterator[Chunk]:
    header = file.schema_arrow.names
    start = 1
    for batch in file.iter_batches(_rows_per_chunk(file, wanted), columns=_needed(fields)):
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
    sizes = [group.total_byte_size // group.num_rows for group in groups if group.num_rows]
    row_bytes = max(sizes, default=0)
    return max(1, min(wanted.max_rows, CHUNK_BYTES // (row_bytes + 1)))


def _column(batch: pa.RecordBatch, fields: _Fields, name: str) -> Cells | None:
    field = fields.get(name)
    if field is None:
        return None
    if isinstance(field, str):
        return batch.column(field)
    columns = [batch.column(element).to_pylist() for element in field]
    return [list(row) for row in zip(*columns, strict=True)]
