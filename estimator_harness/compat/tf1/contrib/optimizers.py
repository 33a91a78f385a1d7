"""The optimizers of `tf.contrib.opt`, and `tf.contrib.estimator.clip_gradients_by_norm`."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import lazy_adam
from estimator_harness.errors import UsageError

v1 = tf.compat.v1


class LazyAdamOptimizer(lazy_adam.LazyAdamOptimizer):
    """Also for reference variables, to which its base would apply plain Adam."""

    def _apply_sparse(self, grad: Any, var: Any) -> tf.Operation:
        beta1, beta2, epsilon, rate, power1, power2 = (
            tf.cast(each, var.dtype.base_dtype)
            for each in (
                *(self._beta1_t, self._beta2_t, self._epsilon_t, self._lr_t),
                *self._get_beta_accumulators(),
            )
        )
        rows, m, v = grad.indices, self.get_slot(var, "m"), self.get_slot(var, "v")
        first = beta1 * tf.gather(m, rows) + (1 - beta1) * grad.values
        second = beta2 * tf.gather(v, rows) + (1 - beta2) * tf.square(grad.values)
        step = rate * tf.sqrt(1 - power2) / (1 - power1) * first / (tf.sqrt(second) + epsilon)
        return tf.group(
            v1.scatter_update(m, rows, first, self._use_locking),
            v1.scatter_update(v, rows, second, self._use_locking),
            v1.scatter_sub(var, rows, step, self._use_locking),
        )


def extend_with_decoupled_weight_decay(base_optimizer: Any) -> Any:
    """A subclass that first takes `weight_decay` times their value off the weights it updates."""

    class WithWeightDecay(base_optimizer):
        def __init__(self, weight_decay: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._weight_decay, self._decayed = weight_decay, set[Any]()

        def minimize(self, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Any:
            if decay_var_list:
                raise UsageError(
                    "TensorFlow 1.15 ignored the decay_var_list of `minimize`, and decayed every "
                    "variable. Remove it to train as before, or pass it to `apply_gradients`."
                )
            return super().minimize(*args, **kwargs)

        def apply_gradients(
            self,
            grads_and_vars: Any,
            global_step: Any = None,
            name: str | None = None,
            decay_var_list: Any = None,
        ) -> Any:
            self._decayed = {each.ref() for each in decay_var_list or ()}
            return super().apply_gradients(grads_and_vars, global_step, name)

        def _after_decay(self, var: Any, gradient: Any, rows: Any = None) -> Any:
            if self._decayed and var.ref() not in self._decayed:
                return tf.control_dependencies([])
            # TensorFlow 1.15 did not wait, so its decay raced with the forward pass.
            with tf.control_dependencies([gradient]):
                if rows is None:
                    decay = var.assign_sub(self._weight_decay * var)
                else:
                    decay = v1.scatter_sub(var, rows, self._weight_decay * tf.gather(var, rows))
            return tf.control_dependencies([decay])

        def _apply_dense(self, grad: Any, var: Any) -> Any:
            with self._after_decay(var, grad):
                return super()._apply_dense(grad, var)

        def _resource_apply_dense(self, grad: Any, var: Any) -> Any:
            with self._after_decay(var, grad):
                return super()._resource_apply_dense(grad, var)

        def _apply_sparse(self, grad: Any, var: Any) -> Any:
            with self._after_decay(var, grad.values, grad.indices):
                return super()._apply_sparse(grad, var)

        def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any) -> Any:
            with self._after_decay(var, grad, indices):
                return super()._resource_apply_sparse(grad, var, indices)

    return WithWeightDecay


_AdamW: Any = extend_with_decoupled_weight_decay(v1.train.AdamOptimizer)
_MomentumW: Any = extend_with_decoupled_weight_decay(v1.train.MomentumOptimizer)


# An optimizer's `name` is in the names of its slots, which old checkpoints have.
class AdamWOptimizer(_AdamW):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        super().__init__(weight_decay, learning_rate, beta1, beta2, epsilon, use_locking, name)


class MomentumWOptimizer(_MomentumW):
    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(weight_decay, learning_rate, momentum, use_locking, name, use_nesterov)


def clip_gradients_by_norm(optimizer: Any, clip_norm: Any) -> Any:
    """An optimizer that clips the gradients' global norm, and then has `optimizer` apply them."""
    return _Clipping(optimizer, clip_norm)


class _Clipping(tf.compat.v1.train.Optimizer):
    def __init__(self, optimizer: Any, clip_norm: Any) -> None:
        super().__init__(use_locking=False, name=f"ClipByNorm{optimizer.get_name()}")
        self._optimizer, self._clip_norm = optimizer, clip_norm

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        pairs = list(zip(clipped, variables, strict=True))
        return self._optimizer.apply_gradients(pairs, *args, **kwargs)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Any]:
        return self._optimizer.variables()
