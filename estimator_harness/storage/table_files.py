"""A table's files in a checkpoint: one folder of .npy files for each worker, read in pieces."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator_harness.errors import RunError

Array = np.ndarray[Any, Any]
# Keys, and for each of some columns (the vectors, or a slot's name) the keys' rows.
Piece = tuple[Array, dict[str, Array]]

VECTORS = "vectors"
_PIECE_VALUES = 2**22


def table_folder(checkpoint: Path, name: str) -> Path:
    return checkpoint / "tables" / name


def table_names(checkpoint: Path) -> list[str]:
    root = checkpoint / "tables"
    return sorted(os.listdir(root)) if root.is_dir() else []


def piece_rows(dimension: int) -> int:
    return max(1, _PIECE_VALUES // dimension)


@dataclasses.dataclass(frozen=True)
class ShardHeader:
    workers: int
    rows: int
    dimension: int
    # None where the keys follow from the rows' numbers.
    key_type: str | None
    columns: list[str]


def write_shard(
    folder: Path, header: ShardHeader, keys: Array | None, read: Callable[[str, Array], Array]
) -> None:
    """`read(column, rows)` returns some rows of a column."""
    folder.mkdir(parents=True)
    (folder / "shard.json").write_text(json.dumps(dataclasses.asdict(header), indent=2) + "\n")
    if keys is not None and header.key_type == "string":
        _save(folder / "key_lengths.npy", np.array([len(key) for key in keys], np.int64))
        _save(folder / "key_bytes.npy", np.frombuffer(b"".join(keys), np.uint8))
    elif keys is not None:
        _save(folder / "keys.npy", keys)
    layout = {"descr": "<f4", "fortran_order": False, "shape": (header.rows, header.dimension)}
    step = piece_rows(header.dimension)
    for index, column in enumerate(header.columns):
        with (folder / f"column-{index}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, layout)
            for start in range(0, header.rows, step):
                file.write(read(column, np.arange(start, min(start + step, header.rows))).tobytes())


def _save(path: Path, values: Array) -> None:
    """Like `np.save`, whose error on a full disk has no errno."""
    values = np.ascontiguousarray(values)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
        file.write(values.data)


class SavedTable:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.header = self._header(0)
        self._headers = [self._header(rank) for rank in range(self.header.workers)]

    def _header(self, rank: int) -> ShardHeader:
        try:
            return ShardHeader(**json.loads((self._folder / str(rank) / "shard.json").read_text()))
        except FileNotFoundError:
            raise RunError(
                f"Shard {rank} of the table in {self._folder} is missing. Restore it from a backup."
            ) from None

    @property
    def rows(self) -> int:
        return sum(header.rows for header in self._headers)

    def pieces(self, columns: Sequence[str], only_rank: int | None = None) -> Iterator[Piece]:
        for rank, header in enumerate(self._headers):
            if only_rank not in (None, rank):
                continue
            folder, step = self._folder / str(rank), piece_rows(header.dimension)
            keys = _read_keys(folder, header.key_type)
            files = {name: folder / f"column-{header.columns.index(name)}.npy" for name in columns}
            for start in range(0, header.rows, step):
                rows = np.arange(start, min(start + step, header.rows))
                # Mapped anew for each piece, so that the pages of earlier ones are let go.
                values = {
                    name: np.array(np.load(file, "r")[start : start + step])
                    for name, file in files.items()
                }
                yield rows * header.workers + rank if keys is None else keys[rows], values


class SortedTable(SavedTable):
    """Its rows in the order of their keys, which is the same on any number of workers."""

    @functools.cached_property
    def _own_keys(self) -> list[Array]:
        workers, found = self.header.workers, []
        for rank, header in enumerate(self._headers):
            keys = _read_keys(self._folder / str(rank), header.key_type)
            found.append(np.arange(header.rows) * workers + rank if keys is None else keys)
        return found

    @functools.cached_property
    def _order(self) -> Array:
        return np.argsort(np.concatenate(self._own_keys), kind="stable")

    @property
    def keys(self) -> Array:
        return np.concatenate(self._own_keys)[self._order]

    def read(self, column: str, start: int, stop: int) -> Array:
        rows, first = self._order[start:stop], 0
        values = np.empty((len(rows), self.header.dimension), np.float32)
        for rank, header in enumerate(self._headers):
            file = self._folder / str(rank) / f"column-{header.columns.index(column)}.npy"
            if (is_own := (rows >= first) & (rows < first + header.rows)).any():
                values[is_own] = np.load(file, "r")[rows[is_own] - first]
            first += header.rows
        return values


def _read_keys(folder: Path, key_type: str | None) -> Array | None:
    if key_type != "string":
        return np.load(folder / "keys.npy") if key_type else None
    lengths, text = np.load(folder / "key_lengths.npy"), np.load(folder / "key_bytes.npy").tobytes()
    ends = np.cumsum(lengths)
    return np.array(
        [text[start:end] for start, end in zip(ends - lengths, ends, strict=True)], object
    )
