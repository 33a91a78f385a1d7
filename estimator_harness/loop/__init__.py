"""The training loop and its policy. It imports no TensorFlow."""
