"""Fetches the checkpoint of a stock model_dir or prefix from a bucket."""

import importlib.util
import os

from estimator_harness.storage.bucket import mirror
from estimator_harness.storage.bucket.client import PACKAGES


def is_ours_to_read(source: str) -> bool:
    """TensorFlow reads a disk itself, and gs:// too, which is enough where gcsfs is missing."""
    is_left_to_tensorflow = source.startswith("gs:") and not importlib.util.find_spec(
        PACKAGES["gs"][0]
    )
    return mirror.is_bucket_url(source) and not is_left_to_tensorflow


def fetch_prefix(prefix: str) -> str:
    """Returns a prefix that TensorFlow can read. It has no files if the bucket has none."""
    path = mirror.local_path(prefix)
    for name in mirror.names_in(path.parent):
        if name.startswith(f"{path.name}."):
            mirror.refresh(path.parent / name)
    return str(path)


def fetch_latest(source: str) -> str:
    """Takes a model_dir or a prefix in a bucket."""
    import tensorflow as tf

    folder = mirror.local_path(source)
    mirror.refresh(folder / "checkpoint")
    state = tf.train.get_checkpoint_state(str(folder)) if folder.is_dir() else None
    if state is None:
        return fetch_prefix(source)
    # The folder may have been copied from a disk, whose paths it still has.
    return fetch_prefix(str(folder / os.path.basename(state.model_checkpoint_path)))
