"""Records and checks the arguments of a Keras model's `compile`."""

import inspect
from typing import Any

import tensorflow as tf

from estimator_harness.compat import versions
from estimator_harness.compat.patches import patching
from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.errors import UsageError
from estimator_harness.gradients import optimizers

_RECORD = "_harness_compile_arguments"


def check_model(model: object, role: str) -> None:
    if isinstance(model, tf.keras.Model):
        return
    is_keras3 = versions.is_keras3(model)
    hint = " Write `from tensorflow import keras` in place of `import keras`." if is_keras3 else ""
    kind = "a Keras 3 " if is_keras3 else "a "
    raise UsageError(f"{role} must be a tf.keras.Model, but is {kind}{type(model).__name__}.{hint}")


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, list | tuple | dict):
        raise UsageError(
            "compile got several optimizers, and Keras's own training step takes one. Pass one, or "
            "write a model_fn, where each can be wrapped."
        )
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise UsageError("compile needs a Keras optimizer. Use one of tf.keras.optimizers.")
    if not isinstance(optimizer, str) and not optimizers.is_optimizer(optimizer):
        raise optimizers.refusal(optimizer, "compile")


def record_compile(model: Any) -> None:
    check_model(model, "The argument of wrap_model")
    stock_compile = type(model).compile

    def compile(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(stock_compile).bind(model, *args, **kwargs).arguments
        # A subclass's compile may take the optimizer among its **kwargs.
        optimizer = arguments.get("optimizer", kwargs.get("optimizer", "rmsprop"))
        check_optimizer(optimizer)
        # A function hides the optimizer from Keras's searches of the model's attributes.
        patching.override(model, **{_RECORD: lambda: optimizer})
        return stock_compile(model, *args, **kwargs)

    patching.override(model, compile=compile)


def given_optimizer(model: Any) -> Optimizer:
    """What the user passed to `compile`, before Keras added to it; None if it was not recorded."""
    return getattr(model, _RECORD, lambda: None)()
