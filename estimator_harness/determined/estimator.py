"""Takes the place of `determined.estimator`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.api import trial
from estimator_harness.api.context import TrialContext as EstimatorTrialContext
from estimator_harness.api.hooks import RunHook
from estimator_harness.api.reducers import MetricReducer

__all__ = [
    "EstimatorTrial",
    "EstimatorTrialContext",
    "MetricReducer",
    "RunHook",
    "ServingInputReceiverFn",
]

ServingInputReceiverFn = Callable[..., Any]


@contextlib.contextmanager
def _v1_behavior() -> Iterator[None]:
    was_on = not tf.executing_eagerly()
    tf.config.get_soft_device_placement()  # A context that is made later would never be eager.
    tf.compat.v1.disable_v2_behavior()
    try:
        yield
    finally:
        if not was_on:
            tf.compat.v1.reset_default_graph()  # Otherwise eager execution can't be turned back on.
            tf.compat.v1.enable_v2_behavior()


class EstimatorTrial(trial.EstimatorTrial):
    """Runs with TensorFlow 2's behaviour turned off, as it did in Determined."""

    _process_settings = staticmethod(_v1_behavior)
