"""The strategies of `tf.contrib.distribute`, whose successors take no number of GPUs."""

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import cross_device_ops as cross_device_lib

v1 = tf.compat.v1


def MirroredStrategy(
    devices: Any = None,
    num_gpus: int | None = None,
    num_gpus_per_worker: int | None = None,
    cross_device_ops: Any = None,
    auto_shard_dataset: bool = False,
    cross_tower_ops: Any = None,
) -> Any:
    """`auto_shard_dataset` had no effect on one machine."""
    counts = [count for count in (num_gpus, num_gpus_per_worker) if count is not None]
    if len(counts) + (devices is not None) > 1:
        raise ValueError("Give only one of devices, num_gpus and num_gpus_per_worker.")
    if counts:
        devices = [f"/device:GPU:{index}" for index in range(counts[0])] or ["/device:CPU:0"]
    return v1.distribute.MirroredStrategy(devices, cross_device_ops or cross_tower_ops)


def CollectiveAllReduceStrategy(
    num_gpus_per_worker: int = 0,
    communication: Any = tf.distribute.experimental.CollectiveCommunication.AUTO,
) -> Any:
    resolver = _resolver(num_gpus_per_worker)
    return v1.distribute.experimental.MultiWorkerMirroredStrategy(communication, resolver)


def ParameterServerStrategy(num_gpus_per_worker: int = 0) -> Any:
    resolver = _resolver(num_gpus_per_worker)
    if resolver.cluster_spec():
        return v1.distribute.experimental.ParameterServerStrategy(resolver)
    gpus = [f"/device:GPU:{index}" for index in range(num_gpus_per_worker)]
    return v1.distribute.experimental.CentralStorageStrategy(gpus or ["/device:CPU:0"])


def AllReduceCrossDeviceOps(
    all_reduce_alg: str = "nccl",
    num_packs: int = 1,
    agg_small_grads_max_bytes: int = 0,
    agg_small_grads_max_group: int = 10,
) -> Any:
    """The options for packing small gradients together have gone, and changed no result."""
    return cross_device_lib.AllReduceCrossDeviceOps(all_reduce_alg, num_packs)


def _resolver(gpus: int) -> Any:
    found = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        found.cluster_spec(),
        task_type=found.task_type,
        task_id=found.task_id,
        num_accelerators={"GPU": gpus},
        rpc_layer=found.rpc_layer,
    )
