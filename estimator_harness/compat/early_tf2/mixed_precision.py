"""`tf.keras.mixed_precision.experimental`, in which a loss scale was an object of its own."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.training.experimental import loss_scale as loss_scales

from estimator_harness.compat.early_tf2 import keras_modules, optimizers
from estimator_harness.compat.tf_types import Optimizer, Variable
from estimator_harness.errors import UsageError

v1 = tf.compat.v1
_policies = keras_modules.load("mixed_precision.policy")
_Policy: Any = _policies.Policy
_Scaler: Any = keras_modules.load("mixed_precision.loss_scale_optimizer").LossScaleOptimizer


class Policy(_Policy):
    def __init__(self, name: str, loss_scale: Any = "auto") -> None:
        super().__init__(name)
        if isinstance(loss_scale, str) and loss_scale in ("auto", "USE_DEFAULT"):
            loss_scale = "dynamic" if name == "mixed_float16" else None
        self.loss_scale = loss_scales.get(loss_scale)

    @property
    def should_cast_variables(self) -> bool:
        return self.variable_dtype != self.compute_dtype


def set_policy(policy: Any) -> None:
    _policies.set_global_policy(Policy(policy) if isinstance(policy, str) else policy)


def global_policy() -> Policy:
    return _with_loss_scale(_policies.global_policy())


def get_layer_policy(layer: Any) -> Policy:
    return _with_loss_scale(layer.dtype_policy)


def _with_loss_scale(policy: Any) -> Policy:
    return policy if isinstance(policy, Policy) else Policy(policy.name)


class LossScaleOptimizer(_Scaler):
    def __init__(self, optimizer: Optimizer, loss_scale: Any) -> None:
        scale, inner = loss_scales.get(loss_scale), optimizers.as_former(optimizer)
        settings = _settings(scale)
        with tf.variable_creator_scope(functools.partial(_variable_of, scale)):
            super().__init__(inner, **settings)

    @property
    def loss_scale(self) -> "_CurrentScale":
        return _CurrentScale(super().loss_scale)

    @classmethod
    def from_config(cls, config: Any, custom_objects: Any = None) -> Optimizer:
        return _Scaler.from_config(config, custom_objects)


class _CurrentScale:
    """Scripts call it for the scale. Keras, and scripts for 2.4, take it as the tensor itself."""

    def __init__(self, scale: tf.Tensor) -> None:
        self._scale = scale

    def __call__(self) -> tf.Tensor:
        return self._scale

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._scale, dtype, name=name)

    def __rtruediv__(self, other: Any) -> tf.Tensor:
        return other / self._scale


def _variable_of(scale: Any, create: Any, **options: Any) -> Variable:
    """A dynamic scale has variables already, which the script and its checkpoints know."""
    own = {"current_loss_scale": scale._current_loss_scale, "good_steps": scale._num_good_steps}
    variable = own[options["name"]]
    is_in_this_graph = variable._in_graph_mode and variable.graph is v1.get_default_graph()
    return variable if is_in_this_graph else create(**options)


def _settings(scale: Any) -> dict[str, Any]:
    if type(scale) is loss_scales.FixedLossScale:
        return {"dynamic": False, "initial_scale": scale.get_config()["loss_scale_value"]}
    if type(scale) is not loss_scales.DynamicLossScale or scale.multiplier != 2:
        raise UsageError(
            f"LossScaleOptimizer can't follow the loss scale {scale!r}. Give a number, 'dynamic', "
            "or a DynamicLossScale whose multiplier is 2."
        )
    return {
        "initial_scale": scale.initial_loss_scale,
        "dynamic_growth_steps": scale.increment_period,
    }


def scaling_by_policy(compile_model: Any) -> Any:
    """Wraps `Model.compile`, which took the loss scale from the model's policy."""

    @functools.wraps(compile_model)
    def compile(model: Any, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> Any:
        scale = getattr(model.dtype_policy, "loss_scale", None)
        if scale is not None:
            optimizer = optimizers.as_former(tf.keras.optimizers.get(optimizer))
            if not isinstance(optimizer, _Scaler):
                optimizer = LossScaleOptimizer(optimizer, scale)
        return compile_model(model, optimizer, *args, **kwargs)

    return compile
