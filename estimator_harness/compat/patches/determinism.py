"""Lets unseeded calls run that TensorFlow's Python refuses under op determinism."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config, random_seed
from tensorflow.python.ops import gen_image_ops, image_ops_impl, nn_ops, stateful_random_ops

from estimator_harness.compat.patches.patching import overriding

# The functions that ask whether determinism is on only in order to raise.
_REFUSING = frozenset(
    {
        *("sample_distorted_bounding_box", "sample_distorted_bounding_box_v2"),
        *("fractional_max_pool", "fractional_max_pool_v2"),
        *("from_non_deterministic_state", "get_global_generator", "get_seed"),
    }
)


class _LenientConfig:
    """TensorFlow's `config` module, for modules in which other functions need the true answer."""

    def is_op_determinism_enabled(self) -> bool:
        caller = sys._getframe(1).f_code.co_name
        return caller not in _REFUSING and config.is_op_determinism_enabled()

    def __getattr__(self, name: str) -> Any:
        return getattr(config, name)


@contextlib.contextmanager
def allowing_unseeded_ops() -> Iterator[None]:
    """Box crops and Generators then get their seeds where all other unseeded ops do.

    Fractional pooling stays unseeded, because with a seed it pools the same regions at each step.
    """
    stock_box = gen_image_ops.sample_distorted_bounding_box_v2

    def sample_box(*args: Any, seed: Any = 0, seed2: Any = 0, **kwargs: Any) -> Any:
        if not seed and not seed2:
            seed, seed2 = random_seed.get_seed(None)
        return stock_box(*args, seed=seed, seed2=seed2, **kwargs)

    with contextlib.ExitStack() as stack:
        for module in (random_seed, image_ops_impl, nn_ops, stateful_random_ops):
            stack.enter_context(overriding(module, config=_LenientConfig()))
        stack.enter_context(overriding(gen_image_ops, sample_distorted_bounding_box_v2=sample_box))
        stack.enter_context(overriding(stateful_random_ops, non_deterministic_ints=_random_ints))
        yield


def _random_ints(shape: Any, dtype: tf.DType = tf.int64) -> tf.Tensor:
    return tf.cast(tf.random.uniform(shape, 0, tf.int64.max, tf.int64), dtype)
