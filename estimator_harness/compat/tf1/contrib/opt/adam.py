"""The variants of Adam."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import lazy_adam
from estimator_harness.compat.tf1.contrib.opt.kernels import apply_kernel
from estimator_harness.compat.tf_types import Variable

v1 = tf.compat.v1


class LazyAdamOptimizer(lazy_adam.LazyAdamOptimizer):
    """Also for reference variables, to which its base would apply plain Adam."""

    def _apply_sparse(self, grad: Any, var: Variable) -> tf.Operation:
        rate, (beta1, beta2), epsilon = lazy_adam.adam_settings(self, var.dtype.base_dtype)
        rows, m, v = grad.indices, self.get_slot(var, "m"), self.get_slot(var, "v")
        first = beta1 * tf.gather(m, rows) + (1 - beta1) * grad.values
        second = beta2 * tf.gather(v, rows) + (1 - beta2) * tf.square(grad.values)
        return tf.group(
            v1.scatter_update(m, rows, first, self._use_locking),
            v1.scatter_update(v, rows, second, self._use_locking),
            v1.scatter_sub(
                var, rows, rate * first / (tf.sqrt(second) + epsilon), self._use_locking
            ),
        )


class _AdamVariant(tf.compat.v1.train.AdamOptimizer):
    """Treats both kinds of variable alike, through `_apply_dense` and `_apply_sparse_shared`."""

    def _resource_apply_dense(self, grad: Any, var: Variable) -> tf.Operation:
        return self._apply_dense(grad, var)

    def _apply_kernel(self, name: str, grad: Any, var: Variable, **more: Any) -> tf.Operation:
        return apply_kernel(
            name,
            {"var": var, "m": self.get_slot(var, "m"), "v": self.get_slot(var, "v")},
            beta1_power=self._get_beta_accumulators()[0],
            lr=self._lr_t,
            beta1=self._beta1_t,
            beta2=self._beta2_t,
            epsilon=self._epsilon_t,
            grad=grad,
            use_locking=self._use_locking,
            **more,
        )


class NadamOptimizer(_AdamVariant):
    """Adam with Nesterov's momentum."""

    def _apply_dense(self, grad: Any, var: Variable) -> tf.Operation:
        power = self._get_beta_accumulators()[1]
        return self._apply_kernel("ApplyAdam", grad, var, beta2_power=power, use_nesterov=True)

    def _apply_sparse_shared(self, grad: Any, var: Variable, rows: Any, scatter_add: Any) -> Any:
        """All moments decay, but only the weights of the given rows move."""
        rate, (beta1, beta2), epsilon = lazy_adam.adam_settings(self, var.dtype.base_dtype)

        def advanced(name: str, beta: tf.Tensor, latest: tf.Tensor) -> tf.Tensor:
            moment = self.get_slot(var, name)
            with tf.control_dependencies([v1.assign(moment, moment * beta)]):
                return tf.gather(scatter_add(moment, rows, (1 - beta) * latest), rows)

        ahead = beta1 * advanced("m", beta1, grad) + (1 - beta1) * grad
        step = rate * ahead / (tf.sqrt(advanced("v", beta2, tf.square(grad))) + epsilon)
        return tf.group(scatter_add(var, rows, -step))


class AdaMaxOptimizer(_AdamVariant):
    """Adam that divides by a decaying maximum of the gradient's size."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdaMax",
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, use_locking, name)

    def _create_slots(self, var_list: list[Variable]) -> None:
        first = min(var_list, key=lambda variable: variable.name)
        self._create_non_slot_variable(self._beta1, "beta1_power", colocate_with=first)
        for var in var_list:
            for name in "mv":
                self._zeros_slot(var, name, self._name)

    def _apply_dense(self, grad: Any, var: Variable) -> tf.Operation:
        return self._apply_kernel("ApplyAdaMax", grad, var)

    def _apply_sparse_shared(self, grad: Any, var: Variable, rows: Any, scatter_add: Any) -> Any:
        settings = (self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t)
        rate, beta1, beta2, epsilon, power = (
            tf.cast(setting, grad.dtype)
            for setting in (*settings, self._get_beta_accumulators()[0])
        )
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        first = beta1 * tf.gather(m, rows) + (1 - beta1) * grad
        largest = tf.maximum(beta2 * tf.gather(v, rows), tf.abs(grad))
        return tf.group(
            v1.scatter_update(m, rows, first, self._use_locking),
            v1.scatter_update(v, rows, largest, self._use_locking),
            scatter_add(var, rows, -rate / (1 - power) * first / (largest + epsilon)),
        )

    def _finish(self, update_ops: list[Any], name_scope: str) -> tf.Operation:
        power = self._get_beta_accumulators()[0]
        with tf.control_dependencies(update_ops):
            return tf.group(power.assign(power * self._beta1_t), name=name_scope)
