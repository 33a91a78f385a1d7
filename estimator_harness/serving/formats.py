"""The file formats, and the endings that name them."""

from pathlib import PurePath

CSV = "CSV"
TSV = "TSV"
JSON_LINES = "JSON Lines"
PARQUET = "Parquet"
TFRECORDS = "TFRecords"
DELIMITED = (CSV, TSV)
# Those that people type, and that spreadsheets save.
TEXT = (CSV, TSV, JSON_LINES)

_ENDINGS = {
    ".csv": CSV,
    ".tsv": TSV,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".tfrecord", ".tfrecords"), TFRECORDS),
}


def is_gzipped(path: PurePath) -> bool:
    return path.suffix.lower() == ".gz"


def ending(path: PurePath) -> str:
    """Returns the name's suffix, or the one before `.gz`."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def named_by(path: PurePath) -> str | None:
    return _ENDINGS.get(ending(path))
