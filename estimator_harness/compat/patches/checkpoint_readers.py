"""The places where TensorFlow's Python looks for a checkpoint, or opens one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.training import checkpoint_utils
from tensorflow.python.training import py_checkpoint_reader as readers

from estimator_harness.compat.patches import patching, table

# For each checkpoint's prefix or folder, the type's name and the shape of each variable.
Listings = dict[str, dict[str, tuple[str, list[int]]]]


@contextlib.contextmanager
def remembering(listings: Listings) -> Iterator[None]:
    """Adds the checkpoints that are opened to `listings`, and lists from there those now gone."""
    find_stock, open_stock = checkpoint_utils._get_checkpoint_filename, readers.NewCheckpointReader
    # Maps a folder's latest checkpoint to the folder.
    given_as: dict[str, str] = {}

    def find_prefix(path: Any) -> Any:
        prefix = find_stock(path)
        if prefix is None:
            return path if os.fsdecode(path) in listings else None
        given_as[os.fsdecode(prefix)] = os.fsdecode(path)
        return prefix

    def open_checkpoint(path: Any) -> Any:
        prefix = os.fsdecode(path)
        try:
            reader = open_stock(path)
        except (tf.errors.OpError, ValueError) as error:
            if prefix not in listings:
                raise
            return _ListingReader(listings[prefix], error)
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
        listing = {name: (dtypes[name].name, shapes[name]) for name in sorted(shapes)}
        listings[given_as.get(prefix, prefix)] = listing
        return reader

    with (
        patching.overriding(checkpoint_utils, _get_checkpoint_filename=find_prefix),
        patching.overriding(readers, NewCheckpointReader=open_checkpoint),
    ):
        yield


def before_each_search(call: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Runs `call` before a `checkpoint` file is read or written, as by `latest_checkpoint`."""

    def find_file(stock: Callable[..., str], _: None, args: Any, kwargs: Any) -> str:
        call()
        return stock(*args, **kwargs)

    return patching.wrapping(table.CHECKPOINT_SEARCHES, patching.around(find_file))


class _ListingReader:
    def __init__(self, listing: dict[str, tuple[str, list[int]]], error: Exception) -> None:
        self._listing = listing
        self._error = error

    def has_tensor(self, name: str) -> bool:
        return name in self._listing

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {name: shape for name, (_, shape) in self._listing.items()}

    def get_variable_to_dtype_map(self) -> dict[str, tf.DType]:
        return {name: tf.as_dtype(dtype) for name, (dtype, _) in self._listing.items()}

    def get_tensor(self, name: str) -> Any:
        raise self._error
