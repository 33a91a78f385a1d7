"""What a function may use, if a call of it is to be skipped."""

import logging
import os
import time

import numpy as np
import pytest
import tensorflow as tf

from estimator_harness.objects import purity

RATE = [0.5]
WEIGHTS = np.zeros(3)


class Block:
    _activations = size = 4

    def __call__(self, x):
        return tf.keras.layers.Dense(self.size)(x) * RATE[0] + np.sum(WEIGHTS)


class Rate(float):
    pass


def _through_a_module(library=np):
    return library.random.rand()


IMPURE = [
    lambda: print("built"),
    lambda: tf.compat.v1.logging.info("built"),
    lambda: logging.getLogger(),
    lambda: time.time(),
    lambda: os.environ["RATE"],
    lambda: np.load("weights.npy"),
    lambda: tf.io.gfile.exists("weights.npy"),
    lambda: tf.train.latest_checkpoint("."),
    lambda: getattr(tf, "io" + ""),
    lambda: _through_a_module(),
    lambda layer=tf.keras.layers.Dense: [layer, iter([])] and open,
    lambda rows=iter([1]): next(rows),  # noqa: B008
    lambda rate=Rate(1): rate,  # noqa: B008
    lambda: tf.keras.Sequential().summary(),
    lambda: np.zeros(1).tofile("rows"),
]


@pytest.mark.parametrize("function", IMPURE)
def test_a_function_that_reaches_outside_has_no_snapshot(function):
    assert purity.snapshot([function]) is None


def test_a_layer_from_outside_is_not_pure():
    assert purity.snapshot([tf.keras.layers.Dense(1)]) is None


@pytest.mark.parametrize("change", ["list", "array", "class", "private", "instance"])
def test_a_snapshot_follows_all_that_the_function_reads(change, monkeypatch):
    block = Block()
    roots = [lambda x: block(x), tf.feature_column.numeric_column("x")]
    monkeypatch.setitem(globals(), "RATE", [0.5])
    monkeypatch.setitem(globals(), "WEIGHTS", np.zeros(3))
    before = purity.snapshot(roots)
    assert before is not None and purity.snapshot(roots) == before
    if change in ("list", "array"):
        (RATE if change == "list" else WEIGHTS)[0] = 1
    elif change == "private":
        monkeypatch.setattr(Block, "_activations", 5)
    else:
        monkeypatch.setattr(Block if change == "class" else block, "size", 5)
    assert purity.snapshot(roots) not in (None, before)
