"""Converts between paths in a bucket's working copy and URLs, which other processes can use."""

import os
from typing import Any

from estimator_harness.storage import stores


def as_location(value: Any) -> Any:
    if isinstance(value, bytes):
        return os.fsencode(as_location(os.fsdecode(value)))
    return stores.location(value) if isinstance(value, str) else value


def in_working_copy(value: Any) -> Any:
    """The reverse of `as_location`."""
    if isinstance(value, bytes):
        return os.fsencode(in_working_copy(os.fsdecode(value)))
    is_in_bucket = isinstance(value, str) and stores.needs_working_copy(value)
    return str(stores.local_path(value)) if is_in_bucket else value


def movable_folder() -> str:
    """Returns the root of the working copies, which is replaced in paths that are stored."""
    return f"{stores.working_copies()}/"


def key_of(folder: str) -> str:
    """Returns a key that is the same for all spellings of a folder."""
    return os.path.realpath(in_working_copy(folder))
