"""Seeds Python, NumPy and Keras, which `RunConfig.tf_random_seed` does not reach."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals, seeds
from estimator_harness.graphs import ancestry, random_streams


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


@contextlib.contextmanager
def for_run(seed: int) -> Iterator[None]:
    """Seeds every global generator, and afterwards gives the caller's back."""
    with own_globals(seed), internals.keras_seeds_from(None), seeds.global_seed(seed):
        yield


class TrainingPython:
    """The Python that training calls, whose draws come from the global generators.

    Before the shard it must draw alike on all workers, and after it otherwise on each.
    """

    def __init__(self, ops: set[tf.Operation]) -> None:
        shared = random_streams.before_shard(ops)
        self.is_called = bool(ancestry.op_types(ops) & ancestry.PYTHON_OPS)
        own_types = ancestry.op_types(ops - shared)
        self._runs_on_own_data = bool(own_types & {*ancestry.PYTHON_OPS, "Placeholder"})
        if shared:
            self._runs_on_all_data = bool(ancestry.op_types(shared) & ancestry.PYTHON_OPS)
        else:  # The user divides the records, and may do so in a generator.
            hides_shard = "ShardDataset" in own_types or "GeneratorDataset" in own_types
            self._runs_on_all_data = self.is_called and hides_shard
        self._first_state = b""

    def seed(self, seed: int, rank: int) -> None:
        """The same in every process, whatever has been drawn while the graphs were built."""
        if rank and self._runs_on_own_data and not self._runs_on_all_data:
            seed = random_streams.derive_seed(seed, rank) % 2**32
        seed_globals(seed)
        self._first_state = globals_state()

    def warnings(self, workers: int) -> Iterator[str]:
        has_drawn = globals_state() != self._first_state
        if workers > 1 and has_drawn and self._runs_on_own_data and self._runs_on_all_data:
            yield (
                "The training input draws from Python's or NumPy's global generator, which is "
                "seeded alike on all workers so that they order the records alike. For noise that "
                "differs between them, use np.random.default_rng([context.get_trial_seed(), "
                "context.distributed.rank])."
            )
