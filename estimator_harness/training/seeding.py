"""Seeds Python, NumPy and Keras, which `RunConfig.tf_random_seed` does not reach."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np

from estimator_harness.compat import internals


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    internals.set_keras_seed_source(None)  # Its initialisers then draw their seeds from `random`.


def globals_state() -> bytes:
    """Changes whenever a number is drawn from Python's or NumPy's global generator."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def own_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while. No other thread may be drawing from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def apart_from_training(seed: int) -> contextlib.AbstractContextManager[None]:
    """Builds another graph without drawing from `random`, which the training input may use."""
    return internals.keras_seeds_from(random.Random(seed))
