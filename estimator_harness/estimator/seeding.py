"""Seeds Python, NumPy and Keras, which `RunConfig.tf_random_seed` does not reach."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from estimator_harness.compat.patches import determinism, secret_seeds
from estimator_harness.compat.private import keras_state, seeds
from estimator_harness.compat.tf_types import RunConfig
from estimator_harness.config import seeds as run_seeds
from estimator_harness.graphs import ancestry, random_streams


def for_numpy(seed: int, purpose: str) -> int | list[int]:
    """NumPy's legacy seeding takes 32 bits, or a list of such words."""
    if not run_seeds.is_drawn(seed):
        return seed
    return [run_seeds.narrow(seed, f"{purpose} {word}") for word in range(4)]


def _for_purpose(seed: int, purpose: str) -> int:
    """A generator's output gives its seed away, so no generator gets a drawn seed itself."""
    return run_seeds.derive(seed, purpose) if run_seeds.is_drawn(seed) else seed


def _seed_python_and_numpy(seed: int) -> None:
    random.seed(_for_purpose(seed, "python"))
    np.random.seed(for_numpy(seed, "numpy"))


def seed_globals(seed: int) -> None:
    _seed_python_and_numpy(seed)
    keras_state.set_keras_seed_source(None)  # Its initialisers then draw their seeds from `random`.


def globals_state() -> bytes:
    """Changes whenever a number is drawn from Python's or NumPy's global generator."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def own_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while. No other thread may be drawing from them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    _seed_python_and_numpy(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def isolated_rng(seed: int) -> contextlib.AbstractContextManager[None]:
    """Builds another graph without drawing from `random`, which the training input may use."""
    return keras_state.keras_seeds_from(random.Random(_for_purpose(seed, "keras")))


@contextlib.contextmanager
def for_run(seed: int) -> Iterator[None]:
    """Seeds every global generator, and afterwards gives the caller's back."""
    with (
        own_globals(seed),
        keras_state.keras_seeds_from(None),
        seeds.global_seed(None if run_seeds.is_drawn(seed) else seed),
        secret_seeds.given_to_unseeded_ops(lambda place: run_seeds.derive(seed, place)),
        for_unseeded_ops(),
    ):
        yield


@contextlib.contextmanager
def for_unseeded_ops() -> Iterator[None]:
    """Lets every unseeded op run and get a seed, and keeps secret seeds out of written graphs."""
    with determinism.allowing_unseeded_ops(), secret_seeds.hidden():
        yield


def graph_seed(seed: int, run_config: RunConfig) -> int | None:
    """The `tf_random_seed` of a run. A drawn seed is only for what the user has left unseeded."""
    return run_config.tf_random_seed if run_seeds.is_drawn(seed) else seed


def table_seed(seed: int, run_config: RunConfig) -> int:
    """An embedding table's first values follow the graph's seed, as a variable's do."""
    chosen = graph_seed(seed, run_config)
    return seed if chosen is None else chosen


class TrainingPython:
    """The Python that training calls, whose draws come from the global generators.

    Before the shard it must draw alike on all workers, and after it otherwise on each.
    """

    def __init__(self, ops: set[tf.Operation], *, model_ops: set[tf.Operation]) -> None:
        shared, python = random_streams.before_shard(ops), {*ancestry.PYTHON_OPS, "Placeholder"}
        self.is_called = bool(ancestry.op_types(ops) & ancestry.PYTHON_OPS)
        own_types = ancestry.op_types(ops - shared - model_ops)
        self._runs_on_own_data = bool(own_types & python)
        if shared:
            self._runs_on_all_data = bool(ancestry.op_types(shared) & ancestry.PYTHON_OPS)
        else:  # The user divides the records, and may do so in a generator.
            hides_shard = "ShardDataset" in own_types or "GeneratorDataset" in own_types
            self._runs_on_all_data = self.is_called and hides_shard
        # The model is that of the global batch, and so are its Python functions and feeds.
        self._runs_on_all_data |= bool(ancestry.op_types(model_ops) & python)
        self._first_state = b""

    def seed(self, seed: int, rank: int, *, has_own_input: bool) -> None:
        """The same in every process, whatever has been drawn while the graphs were built."""
        if not has_own_input and (not self._runs_on_own_data or self._runs_on_all_data):
            rank = 0
        if run_seeds.is_drawn(seed):  # Not the stream from which Keras put seeds in the graph.
            seed = run_seeds.derive(seed, "training", rank)
        elif rank:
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
