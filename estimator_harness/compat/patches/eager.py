"""Eager objects, and code that was written for eager mode, in one of Estimator's graphs."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import wrapt
from tensorflow.python.framework import ops
from tensorflow.python.trackable import data_structures
from tensorflow.python.util import object_identity

from estimator_harness.compat.patches import patching
from estimator_harness.errors import UsageError

# What `ref()` and `tf.function` return.
Reference = object_identity.Reference
TfFunction = type(tf.function(lambda: None))

_TRACKING = ("_self_unconditional", "_self_update_uid", "_self_name_based", "_self_saveable")


def is_eager_tensor(value: object) -> bool:
    return isinstance(value, ops.EagerTensor)


def untracked_attributes(value: object) -> dict[str, Any]:
    """An object's attributes, without the lists of what to checkpoint, which it can make anew."""
    attributes = getattr(value, "__dict__", {})
    return {name: member for name, member in attributes.items() if not name.startswith(_TRACKING)}


def untracked(container: Any) -> Any:
    """The plain container behind the wrapper that a tf.Module or an optimizer puts around it."""
    if not isinstance(container, data_structures.TrackableDataStructure | wrapt.ObjectProxy):
        return container
    return list(container) if isinstance(container, list) else container.__wrapped__


@contextlib.contextmanager
def explaining_captures(message: str) -> Iterator[None]:
    """Raises a UsageError with `message` if TensorFlow finds an eager tensor in the graph."""
    was_filtering = tf.debugging.is_traceback_filtering_enabled()
    tf.debugging.disable_traceback_filtering()  # It would drop the frame that identifies the error.
    try:
        yield
    except RuntimeError as error:
        if _is_capture(error):
            raise UsageError(message) from error
        raise
    finally:
        if was_filtering:
            tf.debugging.enable_traceback_filtering()


def _is_capture(error: BaseException) -> bool:
    # AutoGraph raises a copy of the error.
    while hasattr(error.__context__, "ag_error_metadata") and error.__context__:
        error = error.__context__
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is ops.EagerTensor.__tf_tensor__.__code__


def identified_as(
    variable: tf.Variable, original: tf.Variable
) -> contextlib.AbstractContextManager[None]:
    """Gives a graph's variable the name and the key of an eager one. Its slots keep their names."""
    kind: Any = type(variable)
    members = {"name": original.name, "_shared_name": variable._shared_name}
    renamed = type(kind)(kind.__name__, (kind,), members)
    return patching.overriding(variable, __class__=renamed, _unique_id=original._unique_id)


@contextlib.contextmanager
def elementwise_equality() -> Iterator[None]:
    """Gives `==` and `!=` their eager meaning in Keras's and the user's code.

    In a v1 graph they compare identities, so `step % 2 == 0` would always be False.
    """
    thread = threading.get_ident()

    def operator(stock: Any, compare: Any) -> Any:
        def method(self: Any, other: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            is_v1_code = caller in ("tensorflow", "estimator_harness", *sys.stdlib_module_names)
            if other is None or is_v1_code or threading.get_ident() != thread:
                return stock(self, other)
            return compare(self, other)

        return method

    with contextlib.ExitStack() as stack:
        for kind in (tf.Tensor, tf.Variable):
            equal, unequal = operator(kind.__eq__, tf.equal), operator(kind.__ne__, tf.not_equal)
            stack.enter_context(patching.overriding(kind, __eq__=equal, __ne__=unequal))
        yield
