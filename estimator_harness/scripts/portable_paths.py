"""A path in a bucket's working copy means nothing to another process, which gets its URL."""

import os
from typing import Any

from estimator_harness.storage import stock_checkpoints
from estimator_harness.storage.bucket import mirror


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


def movable_folder() -> str:
    """The folder below which a path in stored data stands for the same path in this process."""
    return f"{mirror.copies_root()}/"
