"""tf.estimator on current TensorFlow. Private TensorFlow names and version branches live here."""
