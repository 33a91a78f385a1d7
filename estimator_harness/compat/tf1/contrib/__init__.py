"""`tf.contrib`: the names that have a faithful successor, and an error for the others."""
