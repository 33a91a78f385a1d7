"""The optimizers of `tf.contrib.opt`, with the slots that their checkpoints have."""
