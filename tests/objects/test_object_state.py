"""What a call has changed in a script's objects comes back in the new objects of its next start."""

import collections
import copy
import dataclasses
import json
import threading
import types

import hypothesis
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from hypothesis import strategies

from estimator_harness.objects import checksums
from estimator_harness.objects.state import ObjectState


@dataclasses.dataclass
class Best:
    value: float = float("inf")


class Hook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, losses=(), patience=3):
        self.losses, self.patience, self.best = losses, patience, Best()
        self.recent, self.lock = collections.deque(maxlen=2), threading.Lock()
        self.generator = np.random.default_rng(0)

    def see(self, loss):
        self.losses.append(loss)
        self.recent.append(loss)
        self.best.value = min(loss, self.best.value)
        return self.generator.random()


def carry_over(old, change, new):
    """Returns the names of what could not be saved."""
    state = ObjectState([old])
    change(old)
    ObjectState([new]).apply(json.loads(json.dumps(state.changes())))
    return state.unsaved


def test_a_new_hook_goes_on_as_the_old_one_would():
    old, losses = Hook([]), []
    new = Hook(losses, patience=5)
    assert carry_over(old, lambda hook: [hook.see(loss) for loss in (3.0, 1.0, 2.0)], new) == []

    assert losses == [3.0, 1.0, 2.0]  # The script's own list, which it may read later.
    assert new.see(4.0) == old.see(4.0)
    assert (list(new.recent), new.best.value) == ([2.0, 4.0], 1.0)
    assert new.patience == 5  # It had not changed, so the script's new setting counts.


def test_objects_that_were_one_stay_one():
    def change(hook):
        hook.losses["train"].append(1.0)
        hook.first = hook.second = [hook.losses["train"], Best(2.0)]

    inner = []
    new = Hook({"train": inner})
    carry_over(Hook({"train": []}), change, new)
    assert inner == [1.0] and new.losses["train"] is inner
    assert new.first is new.second and new.first[0] is inner and new.first[1] == Best(2.0)


def test_nested_functions_local_modules_and_defaults_are_followed():
    def script():
        module = types.ModuleType("__main__.notes")
        module.count = 0
        names = {"__name__": "__main__", "rng": np.random.RandomState(0), "notes": module}
        source = (
            "def input_fn(cache=[]):\n"
            "    def rows():\n"
            "        global last\n"
            "        last = [rng.rand() for _ in range(2)]\n"
            "        notes.count += 1\n"
            "    rows(), cache.append(1)\n"
            "    return last, notes.count, len(cache)\n"
        )
        exec(source, names)
        return names["input_fn"]

    old, new = script(), script()
    assert carry_over(old, lambda function: function(), new) == []
    assert new.__globals__["last"] == old.__globals__["last"]
    assert new() == old()


class Unpicklable(Exception):
    def __reduce__(self):
        raise SystemError("no")


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: pd.DataFrame({"a": [1, 2]}), lambda table: table.insert(1, "b", 3)),
        (lambda: (0.1**n for n in range(9)), next),
        (lambda: iter([1, 2, 3]), next),
        (lambda: np.zeros(2**22), lambda array: array.fill(1)),
        (FileDescriptorProto, lambda message: message.dependency.append("a")),
    ],
    ids=["table", "generator", "iterator", "large", "message"],
)
def test_a_change_that_cannot_be_saved_is_named(make, change):
    def hook():
        return Hook({"held": make(), "odd": [Unpicklable()] * 3000})

    assert carry_over(hook(), lambda hook: None, hook()) == []
    assert carry_over(hook(), lambda hook: change(hook.losses["held"]), hook()) == ["'held'"]


def test_the_tensors_that_a_hook_makes_are_no_state():
    def begin(hook):
        with tf.Graph().as_default():
            hook.step, hook.notes = tf.constant(1), {"loss": tf.constant(2), "count": 3}

    new = Hook()
    assert carry_over(Hook(), begin, new) == []
    assert not hasattr(new, "step") and new.notes["count"] == 3


@pytest.mark.parametrize("length", [50, 50_000])
def test_a_list_that_grows_is_saved_by_its_new_items(length):
    hook = Hook([float(n) for n in range(length)])
    state = ObjectState([hook])
    hook.losses.append(0.5)
    assert len(json.dumps(state.changes())) < 200


def test_data_that_a_call_has_left_alone_is_then_only_sampled(monkeypatch):
    records, memory, reads = [{"id": n} for n in range(100_000)], checksums.Checksums(), []
    stock = checksums.checksum_of
    monkeypatch.setattr(checksums, "checksum_of", lambda v: reads.append(v is records) or stock(v))
    monkeypatch.setattr(checksums, "_CHEAP_SECS", 0)
    monkeypatch.setattr(checksums, "_TIME_SHARE", 1e-9)
    for _ in range(5):
        assert ObjectState([Hook(records)], checksums=memory).changes(is_final=True) == []
    assert sum(reads) == 2

    state = ObjectState([Hook(records)], checksums=memory)
    records.reverse()
    assert state.changes() != []


VALUES = strategies.recursive(
    strategies.none()
    | strategies.integers()
    | strategies.text(max_size=3)
    | strategies.binary(max_size=3)
    | strategies.dates()
    | strategies.floats(allow_nan=False, width=32).map(np.float32),
    lambda inner: (
        strategies.lists(inner, max_size=3)
        | strategies.tuples(inner, inner)
        | strategies.dictionaries(strategies.sampled_from(["a", "b", 1, (2, 3)]), inner)
    ),
    max_leaves=8,
)


def containers_in(value):
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers_in(item)


@hypothesis.given(VALUES, strategies.data())
def test_any_changes_come_back(start, data):
    def change(hook):
        for _ in range(data.draw(strategies.integers(1, 4))):
            found = list(containers_in(hook.losses))
            target, value = (
                found[data.draw(strategies.integers(0, len(found) - 1))],
                data.draw(VALUES),
            )
            if target and data.draw(strategies.booleans()):
                target.pop(next(iter(target)) if isinstance(target, dict) else 0)
            elif isinstance(target, dict):
                target[data.draw(strategies.sampled_from("abc"))] = value
            else:
                target.append(value)

    old, new = Hook([copy.deepcopy(start)]), Hook([copy.deepcopy(start)])
    assert carry_over(old, change, new) == []
    assert repr(new.losses) == repr(old.losses)
