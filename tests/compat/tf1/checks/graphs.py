"""Building and running small graphs."""

import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def new_graph():
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        yield


def run(fetches, feeds=None):
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        return session.run(fetches, feeds)


def after(step, variables):
    """The values of `variables` once `step` has run."""
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(step)
        return session.run(variables)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_close(found, expected):
    tf.nest.assert_same_structure(found, expected, check_types=False)
    for pair in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert np.shape(pair[0]) == np.shape(pair[1])
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)


def variable_names():
    return [each.op.name for each in tf.global_variables()]
