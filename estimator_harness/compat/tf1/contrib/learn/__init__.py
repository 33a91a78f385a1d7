"""The parts of `tf.contrib.learn` that scripts kept when they moved to `tf.estimator`."""
