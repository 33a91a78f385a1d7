"""What the drivers share. Each trains into `out`, in the current folder."""

from unittest import mock

import numpy as np
import requests
import tensorflow as tf

STEPS = 40


def stay_offline():
    """deepctr asks for its latest version, and the official models for Google Cloud's metadata."""
    mock.patch("requests.get", side_effect=requests.ConnectionError).start()


def draws(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def batches(rows, size=8):
    return lambda: tf.data.Dataset.from_tensor_slices(rows).shuffle(64).repeat().batch(size, True)


def train_evaluate_predict(estimator, input_fn):
    estimator.train(input_fn, max_steps=STEPS)
    assert np.isfinite(estimator.evaluate(input_fn, steps=2)["loss"])
    next(estimator.predict(input_fn))
