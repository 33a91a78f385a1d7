"""The seeds and the counters of names that Keras keeps for the whole process."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def keras_seeds_from(source: random.Random | None) -> Iterator[None]:
    """Makes Keras draw the seeds of its initialisers from `source`, or from `random` if None."""
    previous = keras_seed_source()
    set_keras_seed_source(source)
    try:
        yield
    finally:
        set_keras_seed_source(previous)


def keras_seed_source() -> random.Random | None:
    return getattr(_keras_backend()._SEED_GENERATOR, "generator", None)


def draw_seed(source: Any) -> int:
    """Draws as Keras does for an initialiser that has no seed."""
    return int(source.randint(1, 10**9))


def set_keras_seed_source(source: random.Random | None) -> None:
    _keras_backend()._SEED_GENERATOR.generator = source


@contextlib.contextmanager
def fresh_keras_names() -> Iterator[None]:
    """Layers get the names that a new process would give them, and afterwards count on."""
    backend = _keras_backend()
    counts, observed = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS), set(backend.OBSERVED_NAMES)
    backend.reset_uids()
    try:
        yield
    finally:
        backend.reset_uids()
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(counts)
        backend.OBSERVED_NAMES.update(observed)


def _keras_backend() -> Any:
    return sys.modules[tf.keras.backend.get_uid.__module__]
