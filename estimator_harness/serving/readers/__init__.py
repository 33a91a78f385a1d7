"""Reads files as chunks of columns. Only `tfrecords` needs TensorFlow."""
