"""Fetches the checkpoint of a stock model_dir or prefix from a bucket."""

import os

from estimator_harness.storage import stores


def fetch_prefix(prefix: str) -> str:
    """Returns a prefix that TensorFlow can read. It has no files if the bucket has none."""
    store, path = stores.resolve(prefix)
    for name in store.names_in(path.parent):
        if name.startswith(f"{path.name}."):
            store.fetch(path.parent / name)
    return str(path)


def fetch_latest(source: str) -> str:
    """Fetches a prefix, or a model_dir's latest checkpoint, and returns its local prefix."""
    import tensorflow as tf

    store, folder = stores.resolve(source)
    store.fetch(folder / "checkpoint")
    state = tf.train.get_checkpoint_state(str(folder)) if folder.is_dir() else None
    if state is None:
        return fetch_prefix(source)
    # The folder may have been copied from a disk, whose paths it still has.
    return fetch_prefix(str(folder / os.path.basename(state.model_checkpoint_path)))
