"""Brings `tf.estimator` and Keras 2 back on the versions of TensorFlow that dropped them."""
