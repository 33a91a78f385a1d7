"""Gives each of a host's workers its own GPU, or a share of one."""

import os

import tensorflow as tf


def take_one_gpu(local_rank: int, local_size: int) -> None:
    if not (gpus := tf.config.list_physical_devices("GPU")):
        return
    tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")
    if local_size > len(gpus):
        # The first worker would take all of the memory. Every session's allocator reads this.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
