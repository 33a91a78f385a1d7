"""Puts back the private names that TensorFlow has moved or renamed since 1.15.

TensorFlow 1 code imported them freely, and tf-slim still does.
"""

import functools
import importlib
from typing import Any

import tensorflow as tf
import wrapt
from tensorflow.python.ops import ref_variable, variable_v1
from tensorflow.python.saved_model import path_helpers
from tensorflow.python.util import nest, tf_export


def restore() -> None:
    v1 = tf.compat.v1
    public = {
        "framework.graph_util": (v1.graph_util, "convert_variables_to_constants"),
        "framework.ops": (
            v1,
            "IndexedSlices Tensor convert_to_tensor_or_indexed_slices "
            "register_tensor_conversion_function",
        ),
        "ops.array_ops": (v1, "stack unstack"),
        "ops.control_flow_ops": (v1, "Assert case cond switch_case while_loop"),
    }
    for path, (home, names) in public.items():
        _add(path, {name: getattr(home, name) for name in names.split()})
    _add("ops.variable_scope", {"variable": variable_v1.VariableV1})
    _add("ops.variables", {"RefVariable": ref_variable.RefVariable, "VariableV1": v1.Variable})
    _add(
        "framework.tensor_shape",
        {
            "scalar": lambda: tf.TensorShape([]),
            "vector": lambda length: tf.TensorShape([length]),
            "matrix": lambda rows, cols: tf.TensorShape([rows, cols]),
        },
    )
    export = functools.partial(tf_export.api_export, api_name="estimator")
    _add("util.tf_export", {"estimator_export": export})
    paths = {name: value for name, value in vars(path_helpers).items() if name.startswith("get_")}
    _add("saved_model.utils_impl", paths)
    _add("util.nest", {"is_sequence": nest.is_nested})
    wrapt.register_post_import_hook(_find_batch_norm, "tensorflow.python.layers.normalization")
    for package in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(_add_apply, f"{package}.src.engine.base_layer")


def _add(path: str, values: dict[str, Any]) -> None:
    names = vars(importlib.import_module(f"tensorflow.python.{path}"))
    for name, value in values.items():
        names.setdefault(name, value)


def _find_batch_norm(module: Any) -> None:
    """The module forwards to a path that Keras no longer has."""
    module.normalization = tf.compat.v1.layers


def _add_apply(module: Any) -> None:
    module.Layer.apply = lambda layer, inputs, *args, **kwargs: layer(inputs, *args, **kwargs)
