"""The names of TensorFlow 2.0 to 2.14 that have gone or changed, for the scripts of those years."""
