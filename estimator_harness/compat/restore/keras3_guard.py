"""Turns the use of a Keras 3 object in an Estimator into one clear error.

Keras 3 is left as it is outside a model_fn.
"""

import contextvars
import traceback
from typing import Any

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.versions import is_keras3
from estimator_harness.errors import UsageError

_in_model_fn = contextvars.ContextVar("in_model_fn", default=False)


def install() -> None:
    wrappers = {
        "Estimator._call_model_fn": patching.around(_watch_model_fn),
        "_clone_and_build_model": patching.around(_refuse_keras3_arguments),
        "_any_weight_initialized": patching.around(_refuse_keras3_arguments),
    }
    patching.install(table.KERAS3_IN_ESTIMATOR, wrappers)
    patching.install(table.KERAS3_ENTRY_POINTS, patching.around(_refuse_in_model_fn))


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
    culprit = next(filter(is_keras3, (*args, *kwargs.values())), None)
    if culprit is not None:
        raise _refusal(culprit)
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
