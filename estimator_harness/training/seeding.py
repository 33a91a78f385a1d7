"""Seeds Python, NumPy and Keras, which `RunConfig.tf_random_seed` does not reach."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from estimator_harness.compat import internals


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    internals.set_keras_seed_source(None)  # Its initialisers then draw their seeds from `random`.


@contextlib.contextmanager
def apart_from_training(seed: int) -> Iterator[None]:
    """Builds another graph without drawing from `random`, which the training input may use."""
    previous = internals.keras_seed_source()
    internals.set_keras_seed_source(random.Random(seed))
    try:
        yield
    finally:
        internals.set_keras_seed_source(previous)
