"""Chooses how to read the INT96 timestamps that Spark, Hive and Impala write to Parquet.

Arrow has 64 bits for each. In nanoseconds, a date outside the years 1677 to 2262 silently wraps
around. In microseconds, the last three digits are silently dropped.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from estimator_harness.errors import UsageError

_FARTHEST_MICROSECONDS = (2**63 - 1) // 1000 - 1


def lossless_unit(source: str, path: Path, fields: Collection[str]) -> str:
    """The unit that changes no timestamp in those fields."""
    has_nanoseconds = has_far_dates = False
    with (
        pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as coarse,
        pq.ParquetFile(path, coerce_int96_timestamp_unit="ns") as fine,
    ):
        pairs = zip(coarse.schema_arrow, fine.schema_arrow, strict=True)
        names = [first.name for first, second in pairs if first != second and first.name in fields]
        if not names:
            return "us"
        batches = (file.iter_batches(columns=names) for file in (coarse, fine))
        for first, second in zip(*batches, strict=True):
            leaves = (_leaves(batch.to_struct_array()) for batch in (first, second))
            for micro, nano in zip(*leaves, strict=True):
                if micro.type != nano.type:
                    micros, nanos = (
                        array.drop_null().cast(pa.int64()).to_numpy() for array in (micro, nano)
                    )
                    has_far_dates |= bool((abs(micros) > _FARTHEST_MICROSECONDS).any())
                    has_nanoseconds |= bool((micros * 1000 != nanos).any())  # Both wrap alike.
    if has_nanoseconds and has_far_dates:
        raise UsageError(
            f"{source} has INT96 timestamps with nanoseconds, and others outside the years 1677 to "
            f"2262, in {', '.join(names)}. No type holds both. Leave a column out of --keep."
        )
    return "ns" if has_nanoseconds else "us"


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_map(array.type):
        children = [array.keys, array.items]
    elif pa.types.is_struct(array.type):
        children = array.flatten()
    elif pa.types.is_nested(array.type):
        children = [array.flatten()]
    else:
        yield array
        return
    for child in children:
        yield from _leaves(child)
