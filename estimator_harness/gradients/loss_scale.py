"""The factor that keeps small float16 gradients from rounding to zero."""

from collections.abc import Sequence

import tensorflow as tf

from estimator_harness.compat.private.optimizers import ScaleSetting


class LossScale:
    """Keeps its state in ordinary variables, so that every checkpoint holds it."""

    def __init__(self, setting: ScaleSetting) -> None:
        self._setting = setting
        self.variable = state_variable("value", float(setting.initial))
        self._good_steps = state_variable("good_steps", 0)
        with tf.init_scope():
            self.value = self.variable.read_value()

    def update(self, is_finite: tf.Tensor) -> tf.Operation:
        if not self._setting.is_dynamic:
            return tf.no_op()
        good_steps = tf.where(is_finite, self._good_steps + 1, 0)
        grows = good_steps >= self._setting.growth_steps
        grown = tf.where(grows, tf.minimum(2 * self.value, 2.0**64), self.value)
        value = tf.where(is_finite, grown, tf.maximum(self.value / 2, 1))
        return tf.group(
            self.variable.assign(value), self._good_steps.assign(tf.where(grows, 0, good_steps))
        )


def state_variable(name: str, value: float) -> tf.Variable:
    with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope("loss_scale/"):
        return tf.compat.v1.Variable(value, trainable=False, name=name, use_resource=True)


def all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors])
