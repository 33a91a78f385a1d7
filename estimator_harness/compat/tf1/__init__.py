"""TensorFlow 1.15's interface and behaviour, for the code that was written for it."""
