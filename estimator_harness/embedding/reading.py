"""Reads a trained table, without the model."""

import os
from pathlib import Path

import numpy as np

from estimator_harness.errors import UsageError, suggest
from estimator_harness.storage.status import Status, pinned_checkpoint, run_in
from estimator_harness.storage.table_files import (
    VECTORS,
    Array,
    SavedTable,
    table_folder,
    table_names,
)


def read_table(
    run: Status | str | os.PathLike[str], name: str, checkpoint: str | int = "latest"
) -> tuple[Array, Array]:
    """Returns a table's keys, sorted, and their vectors. Text keys come as bytes.

    Args:
        run: An `eh.Run`, or a run directory.
    """
    with pinned_checkpoint(run_in(run), checkpoint) as pinned:
        return _read_sorted(pinned.folder, name)


def _read_sorted(checkpoint: Path, name: str) -> tuple[Array, Array]:
    folder = table_folder(checkpoint, name)
    names = table_names(checkpoint)
    if name not in names:
        raise UsageError(f"The run has no table '{name}'.{suggest(name, names)} It has: {names}.")
    table = SavedTable(folder)
    keys = np.empty(table.rows, object if table.header.key_type == "string" else np.int64)
    vectors = np.empty((table.rows, table.header.dimension), np.float32)
    end = 0
    for some_keys, values in table.pieces([VECTORS]):
        start, end = end, end + len(some_keys)
        keys[start:end], vectors[start:end] = some_keys, values[VECTORS]
    order = np.argsort(keys)
    return keys[order], vectors[order]
