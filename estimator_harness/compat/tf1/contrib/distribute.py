"""`tf.contrib.distribute.MirroredStrategy`, whose successor can't be given a number of GPUs."""

from typing import Any

import tensorflow as tf


def MirroredStrategy(
    devices: Any = None,
    num_gpus: int | None = None,
    num_gpus_per_worker: int | None = None,
    cross_device_ops: Any = None,
    auto_shard_dataset: bool = False,
    cross_tower_ops: Any = None,
) -> Any:
    """`auto_shard_dataset` had no effect on one machine."""
    counts = [each for each in (num_gpus, num_gpus_per_worker) if each is not None]
    if len(counts) + (devices is not None) > 1:
        raise ValueError("Give only one of devices, num_gpus and num_gpus_per_worker.")
    if counts:
        devices = [f"/device:GPU:{index}" for index in range(counts[0])] or ["/device:CPU:0"]
    return tf.compat.v1.distribute.MirroredStrategy(devices, cross_device_ops or cross_tower_ops)
