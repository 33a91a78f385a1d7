"""In the place of `determined.estimator`."""

from collections.abc import Callable
from typing import Any

from estimator_harness.trial import base
from estimator_harness.trial.context import TrialContext as EstimatorTrialContext
from estimator_harness.trial.hooks import RunHook
from estimator_harness.trial.reducers import MetricReducer

__all__ = [
    "EstimatorTrial",
    "EstimatorTrialContext",
    "MetricReducer",
    "RunHook",
    "ServingInputReceiverFn",
]

ServingInputReceiverFn = Callable[..., Any]


class EstimatorTrial(base.EstimatorTrial):
    """Runs with TensorFlow 2's behaviour turned off, as it did in Determined."""

    _has_v1_behavior = True
