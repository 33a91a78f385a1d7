"""Gives each of a host's workers its own GPU."""

import tensorflow as tf


def take_one_gpu(local_rank: int) -> None:
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")
