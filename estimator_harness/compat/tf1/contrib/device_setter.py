"""How `tf.contrib.training` had `replica_device_setter` balance the parameter servers."""

from collections.abc import Callable

import tensorflow as tf


class GreedyLoadBalancingStrategy:
    """Gives each op to the task with the least load so far."""

    def __init__(self, num_tasks: int, load_fn: Callable[[tf.Operation], float]) -> None:
        self._loads = [0.0] * num_tasks
        self._load_fn = load_fn

    def __call__(self, op: tf.Operation) -> int:
        task = self._loads.index(min(self._loads))
        self._loads[task] += self._load_fn(op)
        return task


def byte_size_load_fn(op: tf.Operation) -> int:
    if len(op.outputs) != 1:
        raise ValueError(f"{op.name} must have a single output, but has {len(op.outputs)}.")
    (output,) = op.outputs
    # A scalar variable's output has no shape yet while the op is being placed.
    shape = (
        output.shape if output.shape.is_fully_defined() else tf.TensorShape(op.get_attr("shape"))
    )
    shape.assert_is_fully_defined()
    return int(shape.num_elements() * output.dtype.size)
