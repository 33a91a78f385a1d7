"""Runs unedited Estimator scripts: as they are, or managed, with `train` on the loop."""
