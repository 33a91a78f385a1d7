"""`tf.contrib.seq2seq`, with the variable names that its checkpoints have."""
