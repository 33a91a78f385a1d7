"""Loss scaling for a model that never calls `compile`."""

from typing import TypeVar

import tensorflow as tf

from estimator_harness.compat.private import optimizers as stock
from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.gradients import optimizers
from estimator_harness.precision import policy

_Optimizer = TypeVar("_Optimizer")


def configure_optimizer(
    optimizer: _Optimizer,
    use_float16: bool = False,
    use_graph_rewrite: bool = False,
    loss_scale: str | float | None = "dynamic",
) -> _Optimizer:
    """Returns the optimizer with a loss scale, if float16 or the graph rewrite is asked for.

    Args:
        use_float16: Says that the model computes in float16.
        use_graph_rewrite: Makes TensorFlow turn a float32 model's GPU ops to float16.
        loss_scale: "dynamic", or a fixed number.
    """
    setting = policy.parse_scale("dynamic" if loss_scale is None else loss_scale)
    if use_graph_rewrite and (use_float16 or policy.compute_dtype() != tf.float32):
        raise policy.rewrite_conflict()
    if not optimizers.is_optimizer(optimizer) and not callable(optimizer):
        raise optimizers.refusal(optimizer, "configure_optimizer")
    if not (use_float16 or use_graph_rewrite):
        return optimizer
    if not policy.current().is_in_run:
        return _with_stock_scale(optimizer, setting, use_graph_rewrite)
    policy.current().graph_rewrite |= use_graph_rewrite
    if not stock.is_loss_scale_optimizer(optimizer):
        policy.keep_optimizer_scale(setting)
    return optimizers.wrap(optimizer)


def _with_stock_scale(
    optimizer: Optimizer, setting: stock.ScaleSetting, rewrite: bool
) -> Optimizer:
    """Wraps with TensorFlow's own loss scaling, since outside a run there is no gradient path."""
    v1 = tf.compat.v1.mixed_precision
    v1_scale = "dynamic" if setting.is_dynamic else setting.initial
    if not optimizers.is_optimizer(optimizer):
        return lambda: _with_stock_scale(optimizer(), setting, rewrite)
    if stock.is_loss_scale_optimizer(optimizer):
        return optimizer
    if rewrite:
        policy.warn_if_no_gpu()
        return v1.enable_mixed_precision_graph_rewrite(optimizer, v1_scale)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return v1.MixedPrecisionLossScaleOptimizer(optimizer, v1_scale)
    return tf.keras.mixed_precision.LossScaleOptimizer(
        optimizer, setting.is_dynamic, setting.initial
    )
