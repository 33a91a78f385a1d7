"""Validates the staged weights, with the result that `Estimator.evaluate` would give."""
