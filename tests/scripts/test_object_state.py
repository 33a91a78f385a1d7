"""The plain data in a script's hooks comes back in the new objects of its next start."""

import collections
import threading

import numpy as np
import tensorflow as tf

from estimator_harness.scripts.object_state import ObjectState


class Best:
    value = float("inf")


class Hook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, losses, patience=3):
        self.losses, self.patience, self.best = losses, patience, Best()
        self.recent, self.lock = collections.deque(maxlen=2), threading.Lock()
        self.generator = np.random.default_rng(0)

    def see(self, loss):
        self.losses.append(loss)
        self.recent.append(loss)
        self.best.value = min(loss, self.best.value)
        return self.generator.random()


def test_a_new_hook_goes_on_as_the_old_one_would():
    old, losses = Hook([]), []
    state = ObjectState([old])
    for loss in (3.0, 1.0, 2.0):
        old.see(loss)
    new = Hook(losses, patience=5)
    ObjectState([new]).apply(state.changes())

    assert losses == [3.0, 1.0, 2.0]  # The script's own list, which it may read later.
    assert new.see(4.0) == old.see(4.0)
    assert (list(new.recent), new.best.value) == ([2.0, 4.0], 1.0)
    assert new.patience == 5  # It had not changed, so the script's new setting counts.


def test_an_iterator_is_noticed():
    hook = Hook([])
    hook.rates = (0.1**n for n in range(9))
    assert [path.rpartition(".")[2] for path in ObjectState([hook]).iterators()] == ["rates"]
