"""Mixed precision, for Estimators and Keras models alike."""

from estimator_harness.precision.optimizer import configure_optimizer
from estimator_harness.precision.policy import set_mixed_precision_policy

__all__ = ["configure_optimizer", "set_mixed_precision_policy"]
