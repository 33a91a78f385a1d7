"""Weight decay that is applied to the weights directly, and not through the loss."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Variable
from estimator_harness.errors import UsageError

v1 = tf.compat.v1
# Stands for the optimizer that follows the extension among a class's bases.
_Base: Any = object


class DecoupledWeightDecayExtension(_Base):
    """First takes `weight_decay` times their value off the weights that a step updates."""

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
        self._decayed = {variable.ref() for variable in decay_var_list or ()}
        return super().apply_gradients(grads_and_vars, global_step, name)

    def _after_decay(self, var: Variable, gradient: Any, rows: Any = None) -> Any:
        if self._decayed and var.ref() not in self._decayed:
            return tf.control_dependencies([])
        # TensorFlow 1.15 did not wait, so its decay raced with the forward pass.
        with tf.control_dependencies([gradient]):
            if rows is None:
                decay = var.assign_sub(self._weight_decay * var)
            else:
                decay = v1.scatter_sub(var, rows, self._weight_decay * tf.gather(var, rows))
        return tf.control_dependencies([decay])

    def _apply_dense(self, grad: Any, var: Variable) -> Any:
        with self._after_decay(var, grad):
            return super()._apply_dense(grad, var)

    def _resource_apply_dense(self, grad: Any, var: Variable) -> Any:
        with self._after_decay(var, grad):
            return super()._resource_apply_dense(grad, var)

    def _apply_sparse(self, grad: Any, var: Variable) -> Any:
        with self._after_decay(var, grad.values, grad.indices):
            return super()._apply_sparse(grad, var)

    def _resource_apply_sparse(self, grad: Any, var: Variable, indices: Any) -> Any:
        with self._after_decay(var, grad, indices):
            return super()._resource_apply_sparse(grad, var, indices)


def extend_with_decoupled_weight_decay(base_optimizer: Any) -> Any:
    class WithWeightDecay(DecoupledWeightDecayExtension, base_optimizer):
        pass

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
