"""Private parts of the three families of optimizers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import patching
from estimator_harness.compat.tf_types import Optimizer, Variable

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


def scale_setting(scaler: Optimizer) -> ScaleSetting:
    if not _is_v1_scaler(scaler):
        if scaler.dynamic:
            return ScaleSetting(True, scaler.initial_scale, scaler.dynamic_growth_steps)
        return ScaleSetting(False, scaler.initial_scale)
    config = scaler._loss_scale.get_config()
    if "loss_scale_value" in config:
        return ScaleSetting(False, config["loss_scale_value"])
    return ScaleSetting(True, config["initial_loss_scale"], config["increment_period"])


def current_scale(scaler: Optimizer) -> tf.Tensor:
    return tf.convert_to_tensor(
        scaler._loss_scale() if _is_v1_scaler(scaler) else scaler.loss_scale
    )


def schedule_of(optimizer: Optimizer) -> Any:
    """A Keras optimizer's learning-rate schedule, or None."""
    rate = vars(optimizer).get(
        "_learning_rate", vars(optimizer).get("_hyper", {}).get("learning_rate")
    )
    return rate if isinstance(rate, tf.keras.optimizers.schedules.LearningRateSchedule) else None


def apply_in_order(optimizer: Optimizer, apply: Callable[[Any], Any], pairs: Any) -> Any:
    """Applies the gradients in a tf.function, which current Keras needs to run updates in order.

    In a plain graph, the op that such an optimizer returns would do no more than count the step.
    """
    if tf.compat.v1.executing_eagerly_outside_functions():
        return apply(pairs)
    inner: Optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    with tf.init_scope(), tf.name_scope(inner.name):
        inner.build([variable for _, variable in pairs])
        untie_first_rate(inner)

    def update() -> tf.Tensor:
        apply(pairs)
        return tf.identity(optimizer.iterations)

    return tf.function(update, autograph=False)()


def untie_first_rate(optimizer: Optimizer) -> None:
    """Initialises a scheduled rate's variable with zero, and not from the step's variable.

    The step may not be initialised by then. Each update sets the rate anew before using it.
    """
    rate = getattr(optimizer, "_current_learning_rate", None)
    if rate is not None:
        rate.initializer._update_input(1, tf.zeros([], rate.dtype))


def _is_legacy(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer)


def ensure_rate_variable(optimizer: Optimizer) -> None:
    """Makes what a current optimizer's first step would, if it got a schedule after it was made."""
    if not _is_legacy(optimizer) and schedule_of(optimizer) is not None:
        optimizer._compute_current_learning_rate()


def slots(optimizer: Optimizer) -> list[Any]:
    """The variables that a Keras optimizer has made for the weights that it was built with."""
    if _is_legacy(optimizer):
        return list(optimizer._weights) if optimizer._slots else []
    # A slot's name has the weight's after a slash; the constructor's variables have no scope.
    return [variable for variable in optimizer._variables if "/" in variable.name]


def hyper_variables(optimizer: Optimizer) -> list[Variable]:
    """The hyperparameters of a legacy optimizer that it keeps in variables."""
    values = optimizer._hyper.values() if _is_legacy(optimizer) else ()
    return [value for value in values if isinstance(value, tf.Variable)]


def reset(optimizer: Optimizer) -> None:
    """Drops the slots of a Keras optimizer's copy, so that it makes them anew."""
    if _is_legacy(optimizer):
        patching.override(
            optimizer,
            _slots={},
            _slot_names=[],
            _weights=[],
            _iterations=None,
            _hypers_created=False,
        )
    elif getattr(optimizer, "_built", False):
        patching.override(optimizer, _built=False)


def skip_first_trace(optimizer: Optimizer, original: Optimizer, variables: list[Variable]) -> None:
    """Advances the count that Nadam keeps in Python, as the first of `fit`'s two traces would."""
    if isinstance(optimizer, tf.keras.optimizers.Nadam) and not getattr(original, "_built", False):
        with tf.name_scope(optimizer.name):
            optimizer.build(variables)
        count = optimizer._u_product_counter + len(variables)
        patching.override(optimizer, _u_product_counter=count)


def runs_eagerly(model: Any) -> bool:
    return bool(model.dynamic or model._run_eagerly)
