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
    for path, values in _by_module().items():
        names = vars(importlib.import_module(f"tensorflow.python.{path}"))
        for name, value in values.items():
            names.setdefault(name, value)
    wrapt.register_post_import_hook(_find_batch_norm, "tensorflow.python.layers.normalization")
    for package in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(_add_apply, f"{package}.src.engine.base_layer")
        wrapt.register_post_import_hook(_allow_any_shape, f"{package}.src.engine.functional")


def restores(module: str, name: str) -> bool:
    return name in _by_module().get(module.removeprefix("tensorflow.python."), ())


def _by_module() -> dict[str, dict[str, Any]]:
    """The keys are paths below `tensorflow.python`."""
    v1 = tf.compat.v1
    return {
        "framework.graph_util": _take(v1.graph_util, "convert_variables_to_constants"),
        "framework.ops": _take(
            v1,
            """IndexedSlices Tensor convert_to_tensor_or_indexed_slices
            register_tensor_conversion_function""",
        ),
        "framework.tensor_shape": {
            "scalar": lambda: tf.TensorShape([]),
            "vector": lambda length: tf.TensorShape([length]),
            "matrix": lambda rows, cols: tf.TensorShape([rows, cols]),
        },
        "ops.array_ops": _take(v1, "stack unstack"),
        "ops.control_flow_ops": _take(v1, "Assert case cond switch_case while_loop"),
        "ops.variable_scope": {"variable": variable_v1.VariableV1},
        "ops.variables": {"RefVariable": ref_variable.RefVariable, "VariableV1": v1.Variable},
        "saved_model.utils_impl": _take(
            path_helpers,
            """get_assets_dir get_or_create_assets_dir get_or_create_variables_dir
            get_variables_dir get_variables_path""",
        ),
        "util.nest": {"is_sequence": nest.is_nested},
        "util.tf_export": {
            "estimator_export": functools.partial(tf_export.api_export, api_name="estimator")
        },
    }


def _take(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _find_batch_norm(module: Any) -> None:
    """The module forwards to a path that Keras no longer has."""
    module.normalization = tf.compat.v1.layers


def _add_apply(module: Any) -> None:
    module.Layer.apply = lambda layer, inputs, *args, **kwargs: layer(inputs, *args, **kwargs)


def _allow_any_shape(module: Any) -> None:
    """Only a model's layers checked their inputs. The model did not hold them to its `Input`s."""
    module.Functional._manual_input_spec = None
