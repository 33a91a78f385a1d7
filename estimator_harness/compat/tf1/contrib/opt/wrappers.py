"""Optimizers that add a step before or after another optimizer's update."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.variables import PartitionedVariable
from tensorflow.python.training.saving import saveable_object_util

from estimator_harness.compat.tf_types import Variable

v1 = tf.compat.v1


class _Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(self, optimizer: Any, name: str) -> None:
        super().__init__(use_locking=False, name=name)
        self._optimizer = optimizer

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def get_slot(self, var: Variable, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Variable]:
        return self._optimizer.variables()


def clip_gradients_by_norm(optimizer: Any, clip_norm: Any) -> Any:
    """An optimizer that clips the gradients' global norm, and then has `optimizer` apply them."""
    return _Clipping(optimizer, clip_norm)


class _Clipping(_Wrapper):
    def __init__(self, optimizer: Any, clip_norm: Any) -> None:
        super().__init__(optimizer, f"ClipByNorm{optimizer.get_name()}")
        self._clip_norm = clip_norm

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        pairs = list(zip(clipped, variables, strict=True))
        return self._optimizer.apply_gradients(pairs, *args, **kwargs)


class MovingAverageOptimizer(_Wrapper):
    """Keeps a moving average of each weight that `opt` updates."""

    def __init__(
        self,
        opt: Any,
        average_decay: Any = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        """The averages always follow the update. `sequential_update=False` only let them race."""
        super().__init__(opt, "MovingAverage")
        self._ema = tf.train.ExponentialMovingAverage(average_decay, num_updates)
        self._averaged: list[Any] = []

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        update = self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        self._averaged = [weight for gradient, weight in pairs if gradient is not None]
        with tf.control_dependencies([update]):
            return tf.group(update, self._ema.apply(self._averaged), name="train_with_avg")

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **kwargs: Any
    ) -> Any:
        """A Saver that writes each average under its weight's name, and the other way round."""
        if not self._averaged:
            raise RuntimeError("Call minimize or apply_gradients before swapping_saver.")
        named = v1.global_variables() if var_list is None else var_list
        if not isinstance(named, dict):
            named = saveable_object_util.op_list_to_dict(named, convert_variable_to_tensor=False)
        partners = {}
        for weight in self._averaged:
            average = self._ema.average(weight)
            partners[weight.name], partners[average.name] = average, weight
        # A partitioned variable is a list of its parts.
        parts = {
            key: list(saved) if isinstance(saved, list | PartitionedVariable) else saved
            for key, saved in named.items()
        }
        listed = {part.name for part in tf.nest.flatten(parts)}
        if alone := sorted(n for n in listed & partners.keys() if partners[n].name not in listed):
            raise ValueError(f"var_list must have a weight and its average, but has only {alone}.")
        swapped = tf.nest.map_structure(lambda part: partners.get(part.name, part), parts)
        return v1.train.Saver(swapped, name=name, **kwargs)
