"""Adam that moves only the rows that a step has looked up. Dense variables get plain Adam.

It stands here because an optimizer is extended through its private methods.
"""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Variable


def _update_rows(
    variable: Variable,
    moments: list[Variable],
    gradient: Any,
    rows: Any,
    rate: Any,
    betas: Any,
    epsilon: Any,
) -> tf.Operation:
    first, second = (
        beta * moment.sparse_read(rows) + (1 - beta) * value
        for moment, beta, value in zip(moments, betas, (gradient, tf.square(gradient)), strict=True)
    )
    step = rate * first / (tf.sqrt(second) + epsilon)
    return tf.group(
        tf.raw_ops.ResourceScatterUpdate(resource=moments[0].handle, indices=rows, updates=first),
        tf.raw_ops.ResourceScatterUpdate(resource=moments[1].handle, indices=rows, updates=second),
        tf.raw_ops.ResourceScatterSub(resource=variable.handle, indices=rows, updates=step),
    )


class LazyAdam(tf.keras.optimizers.legacy.Adam):
    """For canned Estimators and Keras models."""

    def _resource_apply_sparse(
        self, grad: Any, var: Variable, indices: Any, apply_state: Any = None
    ) -> Any:
        if self.amsgrad:
            raise ValueError("LazyAdam has no amsgrad. Turn it off.")
        known = apply_state[var.device, var.dtype.base_dtype]
        moments, betas = (
            [self.get_slot(var, name) for name in "mv"],
            (known["beta_1_t"], known["beta_2_t"]),
        )
        return _update_rows(var, moments, grad, indices, known["lr"], betas, known["epsilon"])


class LazyAdamOptimizer(tf.compat.v1.train.AdamOptimizer):
    """For a model_fn in the style of `tf.compat.v1.train`."""

    def _resource_apply_sparse(self, grad: Any, var: Variable, indices: Any) -> Any:
        rate, betas, epsilon = adam_settings(self, var.dtype.base_dtype)
        moments = [self.get_slot(var, name) for name in "mv"]
        return _update_rows(var, moments, grad, indices, rate, betas, epsilon)


def adam_settings(adam: Any, dtype: tf.DType) -> tuple[tf.Tensor, list[tf.Tensor], tf.Tensor]:
    """The corrected rate, the two betas and epsilon of a `tf.compat.v1.train.AdamOptimizer`."""
    first_power, second_power = (tf.cast(power, dtype) for power in adam._get_beta_accumulators())
    rate = tf.cast(adam._lr_t, dtype) * tf.sqrt(1 - second_power) / (1 - first_power)
    betas = [tf.cast(beta, dtype) for beta in (adam._beta1_t, adam._beta2_t)]
    return rate, betas, tf.cast(adam._epsilon_t, dtype)
