"""The heads, Estimators and extenders of `tf.contrib.estimator`."""
