"""Thin wrappers around the private names of TensorFlow and other packages."""
