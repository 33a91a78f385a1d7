"""A path in a bucket's working copy means nothing to another process, which gets its URL."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

from estimator_harness.storage import stock_checkpoints
from estimator_harness.storage.bucket import mirror

_MAX_PATH_BYTES = 4096


def as_location(value: Any) -> Any:
    if isinstance(value, bytes):
        return os.fsencode(as_location(os.fsdecode(value)))
    return mirror.location(value) if isinstance(value, str) else value


def in_working_copy(value: Any) -> Any:
    """The reverse."""
    if isinstance(value, bytes):
        return os.fsencode(in_working_copy(os.fsdecode(value)))
    is_in_bucket = isinstance(value, str) and stock_checkpoints.is_ours_to_read(value)
    return str(mirror.local_path(value)) if is_in_bucket else value


class Pickler(pickle.Pickler):
    """Stores such paths, at any depth, so that `loads` gives those of its own process."""

    def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
        self._root = f"{mirror.copies_root()}/" if mirror.all_mirrors() else None
        super().__init__(file, *args, **kwargs)

    def persistent_id(self, value: Any) -> tuple[bool, bool, str] | None:
        if self._root is None:
            return None
        is_bytes, is_path = type(value) is bytes, issubclass(type(value), Path)
        is_text = type(value) is str or is_path or (is_bytes and len(value) < _MAX_PATH_BYTES)
        if is_text and (text := os.fsdecode(value)).startswith(self._root):
            return is_bytes, is_path, text.removeprefix(self._root)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: tuple[bool, bool, str]) -> Any:
        is_bytes, is_path, rest = place
        text = f"{mirror.copies_root()}/{rest}"
        return os.fsencode(text) if is_bytes else Path(text) if is_path else text


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
