"""Gives `numpy_input_fn` and `pandas_input_fn` an order that does not depend on timing.

Stock fills a shuffling queue from threads, so what comes out depends on how far they have got.
Here one thread fills a plain queue, with a new permutation of the rows for each epoch.
"""

import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from estimator_harness.compat.patches import patching


def in_order(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `_enqueue_data`, which makes the queue and its threads."""
    import tensorflow as tf

    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    data, seed = given["data"], given["seed"]
    epochs = given["num_epochs"] and given["num_epochs"] * given["num_threads"]
    shuffles_rows = given["shuffle"] and not callable(data)
    changes = {"num_threads": 1, "num_epochs": epochs}
    if shuffles_rows:
        changes["shuffle"] = False

    state = random.getstate()
    queue = stock(**{**given, **changes})
    if seed is None:  # Stock has just seeded Python from the system's entropy.
        random.setstate(state)
    if shuffles_rows:
        runner = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS)[-1]
        columns = dict(zip(runner.enqueue_ops[0].inputs[1:], _columns(data), strict=True))
        seed = random.getrandbits(64) if seed is None else seed
        feed = _shuffled_feed(columns, given["enqueue_size"], epochs, seed)
        patching.override(runner, _feed_fns=[feed])
    return queue


def _columns(data: Any) -> list[Any]:
    """The data's columns in the queue's order, which has the rows' index first."""
    import numpy as np

    if isinstance(data, Mapping):
        return [np.arange(len(next(iter(data.values())))), *data.values()]
    if isinstance(data, np.ndarray):
        return [np.arange(len(data)), data]
    return [data.index.values, *(data[name].values for name in data.columns)]


def _shuffled_feed(
    columns: dict[Any, Any], size: int, epochs: int | None, seed: int
) -> Callable[[], dict[Any, Any]]:
    import numpy as np
    import tensorflow as tf

    def chunks() -> Iterator[Any]:
        generator, rows = np.random.default_rng(seed), len(next(iter(columns.values())))
        for _ in itertools.islice(itertools.count(), epochs):
            yield from np.split(generator.permutation(rows), range(size, rows, size))

    remaining = chunks()

    def feed() -> dict[Any, Any]:
        if (rows := next(remaining, None)) is None:
            raise tf.errors.OutOfRangeError(None, None, f"All {epochs} epochs have been read.")
        return {placeholder: column[rows] for placeholder, column in columns.items()}

    return feed
