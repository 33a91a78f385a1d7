"""The run directory, whose format docs/run-directory.md states. Loads without TensorFlow."""
