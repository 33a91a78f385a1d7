"""Private parts of the three families of optimizers."""

import dataclasses
from typing import Any

import tensorflow as tf

# The method behind a legacy Keras optimizer's `minimize`.
LEGACY_COMPUTE = "_compute_gradients"


@dataclasses.dataclass(frozen=True)
class ScaleSetting:
    """A fixed loss scale, or a dynamic one that halves on an overflow and doubles after none."""

    is_dynamic: bool = True
    initial: float = 2.0**15
    growth_steps: int = 2000

    def __str__(self) -> str:
        return f"dynamic from {self.initial:g}" if self.is_dynamic else f"{self.initial:g}"


def _is_v1_scaler(value: object) -> bool:
    return issubclass(type(value), tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer)


def is_loss_scale_optimizer(value: object) -> bool:
    return _is_v1_scaler(value) or issubclass(
        type(value), tf.keras.mixed_precision.LossScaleOptimizer
    )


def scale_setting(scaler: Any) -> ScaleSetting:
    if not _is_v1_scaler(scaler):
        if scaler.dynamic:
            return ScaleSetting(True, scaler.initial_scale, scaler.dynamic_growth_steps)
        return ScaleSetting(False, scaler.initial_scale)
    config = scaler._loss_scale.get_config()
    if "loss_scale_value" in config:
        return ScaleSetting(False, config["loss_scale_value"])
    return ScaleSetting(True, config["initial_loss_scale"], config["increment_period"])


def current_scale(scaler: Any) -> tf.Tensor:
    return tf.convert_to_tensor(
        scaler._loss_scale() if _is_v1_scaler(scaler) else scaler.loss_scale
    )


def schedule_of(optimizer: Any) -> Any:
    """A Keras optimizer's learning-rate schedule, or None."""
    rate = vars(optimizer).get(
        "_learning_rate", vars(optimizer).get("_hyper", {}).get("learning_rate")
    )
    return rate if isinstance(rate, tf.keras.optimizers.schedules.LearningRateSchedule) else None


def untie_first_rate(optimizer: Any) -> None:
    """A scheduled rate's variable starts from the step's, which may not be initialised by then.

    Each update sets it anew before using it, so any first value will do.
    """
    rate = getattr(optimizer, "_current_learning_rate", None)
    if rate is not None:
        rate.initializer._update_input(1, tf.zeros([], rate.dtype))


def is_decayed(optimizer: Any, variable: Any) -> bool:
    """Whether a current Keras optimizer's weight decay applies to a variable."""
    return bool(optimizer._use_weight_decay(variable))


def runs_eagerly(model: Any) -> bool:
    return bool(model.dynamic or model._run_eagerly)
