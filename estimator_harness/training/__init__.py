"""The one loop: the rebuilt Estimator, its input, the control hook and validation."""
