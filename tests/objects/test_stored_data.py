"""What is read from a run directory is data, and can't run code."""

import collections
import errno
import json
import os
import pickle
import random
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from estimator_harness.objects.encoding import Decoder, Encoder
from estimator_harness.storage.migrations import format_1_pickles

VALUES = [
    {"loss": np.float32(0.5), "step": np.int64(3), "names": np.array([b"a", None])},
    [np.arange(6.0).reshape(2, 3).T, {1, 2}, range(3), 1j, b"\xff"],
    collections.defaultdict(list, a=collections.deque([1], maxlen=2)),
    FileNotFoundError(errno.ENOENT, "No such file", "rows.csv"),
]


def through_json(value):
    return Decoder().decode(json.loads(json.dumps(Encoder().encode(value))))


def through_a_pickle(value):
    return format_1_pickles.loads(pickle.dumps(value))


@pytest.mark.parametrize("copy", [through_json, through_a_pickle])
def test_plain_data_comes_back(copy):
    assert [repr(copy(each)) for each in VALUES] == list(map(repr, VALUES))
    assert copy(VALUES[-1]).filename == "rows.csv"
    for generator in (random.Random(1), np.random.RandomState(1), np.random.default_rng(1)):
        assert copy(generator).random() == generator.random()


def test_an_error_of_tensorflows_keeps_its_class_and_text():
    error = through_json(tf.errors.NotFoundError(None, None, "no such file"))
    assert (type(error), error.message) == (tf.errors.NotFoundError, "no such file")


class Call:
    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


def test_a_pickle_that_names_a_function_is_refused(tmp_path):
    made = tmp_path / "made"
    for call in (Call(os.mkdir, str(made)), Call(subprocess.Popen, ["mkdir", str(made)])):
        with pytest.raises(ValueError, match="not plain data"):
            through_a_pickle({"outcome": call})
    assert not made.exists()


@pytest.mark.parametrize("name", [["os", "mkdir"], ["subprocess", "Popen"], ["this", "s"]])
def test_json_that_names_a_function_or_a_librarys_class_is_refused(name):
    with pytest.raises(ValueError):
        Decoder().decode(["new", "instance", ["new", "class", name], []])
