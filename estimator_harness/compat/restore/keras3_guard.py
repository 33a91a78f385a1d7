"""Turns the use of a Keras 3 object in an Estimator into one clear error.

Keras 3 is left as it is outside a model_fn.
"""

import contextlib
import contextvars
import traceback
from typing import Any

import wrapt

from estimator_harness.compat.versions import is_keras3
from estimator_harness.errors import UsageError

_in_model_fn = contextvars.ContextVar("in_model_fn", default=False)

_KERAS3_ENTRY_POINTS = (
    ("keras.src.layers.layer", "Layer.__call__"),
    ("keras.src.losses.loss", "Loss.__call__"),
    ("keras.src.metrics.metric", "Metric.__init__"),
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer.__init__"),
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer.apply_gradients"),
)


def install() -> None:
    wheel = "tensorflow_estimator.python.estimator"
    _wrap_on_import(f"{wheel}.estimator", "Estimator._call_model_fn", _watch_model_fn)
    _wrap_on_import(f"{wheel}.keras_lib", "_clone_and_build_model", _refuse_keras3_arguments)
    _wrap_on_import(f"{wheel}.keras_lib", "_any_weight_initialized", _refuse_keras3_arguments)
    for module, name in _KERAS3_ENTRY_POINTS:
        _wrap_on_import(module, name, _refuse_in_model_fn)


def _wrap_on_import(module: str, name: str, wrapper: Any) -> None:
    def wrap(loaded: Any) -> None:
        with contextlib.suppress(AttributeError):  # A newer Keras 3 only loses the clear error.
            wrapt.wrap_function_wrapper(loaded, name, wrapper)

    wrapt.register_post_import_hook(wrap, module)


def _refusal(value: object) -> UsageError:
    return UsageError(
        f"The model uses a Keras 3 {type(value).__name__}, and Estimator only works with Keras 2. "
        "Write `from tensorflow import keras` in place of `import keras`, and import "
        "estimator_harness before anything is taken from `tf.keras`."
    )


def _refuse_in_model_fn(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if _in_model_fn.get():
        raise _refusal(instance)
    return wrapped(*args, **kwargs)


def _refuse_keras3_arguments(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    for value in filter(is_keras3, (*args, *kwargs.values())):
        raise _refusal(value)
    return wrapped(*args, **kwargs)


def _watch_model_fn(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    token = _in_model_fn.set(True)
    try:
        return wrapped(*args, **kwargs)
    except (AttributeError, TypeError, ValueError) as error:
        # An object made earlier, such as a canned Estimator's optimizer, fails a type check.
        *_, (failing_frame, _) = traceback.walk_tb(error.__traceback__)
        suspects = [getattr(error, "obj", None), *failing_frame.f_locals.values()]
        culprit = next(filter(is_keras3, suspects), None)
        if culprit is None or isinstance(error, UsageError):
            raise
        raise _refusal(culprit) from error
    finally:
        _in_model_fn.reset(token)
