"""A seeded Keras draws the same seeds on every Python."""

import random

import pytest
import tensorflow as tf

from estimator_harness.compat import versions
from estimator_harness.compat.private import keras_state


@pytest.mark.skipif(versions.has_estimator(tf.__version__), reason="2.15 has no Python 3.12")
@pytest.mark.filterwarnings("error::DeprecationWarning")  # Python 3.11's form of the TypeError.
@pytest.mark.parametrize("is_users", [True, False])
def test_the_generator_takes_the_float_that_some_versions_pass(is_users):
    from tf_keras.src import backend

    expected = random.Random(3)
    with keras_state.keras_seeds_from(random.Random(0 if is_users else 3)):
        if is_users:
            tf.keras.utils.set_random_seed(3)
        # The call of tf-keras 2.16 to 2.18.
        assert backend._SEED_GENERATOR.generator.randint(1, 1e9) == expected.randint(1, 10**9)
        drawn = tf.keras.initializers.RandomNormal()([4])
    tf.random.set_seed(None)
    seed = [expected.randint(1, 10**9), 0]
    assert drawn.numpy().tolist() == tf.random.stateless_normal([4], seed, 0, 0.05).numpy().tolist()
