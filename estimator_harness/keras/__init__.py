"""Compiled Keras models as Estimators. The bridge has no loop of its own."""

from estimator_harness.keras.estimator import to_estimator
from estimator_harness.keras.weights import load_weights

__all__ = ["load_weights", "to_estimator"]
