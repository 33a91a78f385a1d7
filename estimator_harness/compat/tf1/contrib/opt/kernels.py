"""Calls TensorFlow's update kernels, each of which has one form for each kind of variable."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Variable

_NOT_FLOATS = ("indices", "use_locking", "use_nesterov")


def apply_kernel(name: str, variables: Mapping[str, Variable], **inputs: Any) -> tf.Operation:
    """`name` is the form for reference variables. The inputs are cast to the weight's type."""
    weight = variables["var"]
    inputs = {
        key: value if key in _NOT_FLOATS else tf.cast(value, weight.dtype.base_dtype)
        for key, value in inputs.items()
    }
    if weight.op.type != "VarHandleOp":
        return getattr(tf.raw_ops, name)(**variables, **inputs).op
    handles = {key: variable.handle for key, variable in variables.items()}
    return getattr(tf.raw_ops, f"Resource{name}")(**handles, **inputs)
