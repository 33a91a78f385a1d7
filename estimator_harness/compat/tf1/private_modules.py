"""The modules below `tensorflow.python`, as TensorFlow 1 code knew them."""

import contextlib
import functools
import importlib
from types import ModuleType

from estimator_harness.compat.restore import keras2
from estimator_harness.compat.restore.module_view import ModuleView

_CELLS = "keras.src.layers.rnn.legacy_cells"
_WRAPPERS = "keras.src.layers.rnn.legacy_cell_wrappers"

# The modules that now hold a module's names. They come before what is left under its own name:
# the layers and cells there belong to a stale copy of Keras, and are not those of `tf.layers`.
_MOVED = {
    **{
        f"python.{package}.distribution_strategy_context": [
            "tensorflow.python.distribute.distribute_lib"
        ]
        for package in ("distribute", "training")
    },
    "python.framework.device": [f"{__package__}.device"],
    **{
        f"python.layers.{name}": [f"keras.src.legacy_tf_layers.{name}"]
        for name in ("base", "convolutional", "core", "normalization", "pooling")
    },
    "python.ops.rnn_cell": [_CELLS, _WRAPPERS],
    "python.ops.rnn_cell_impl": [_CELLS, _WRAPPERS],
    "python.pywrap_tensorflow": ["tensorflow.python.training.py_checkpoint_reader"],
    **{
        f"python.tpu.{name}": [f"tensorflow_estimator.python.estimator.tpu.{name}"]
        for name in ("error_handling", "tpu_config", "tpu_context", "tpu_estimator", "util")
    },
    "python.training.tracking": ["tensorflow.python.trackable"],
    "python.training.tracking.graph_view": ["tensorflow.python.checkpoint.graph_view"],
    "python.training.tracking.tracking": [
        f"tensorflow.python.trackable.{name}" for name in ("autotrackable", "resource", "asset")
    ],
    "python.training.tracking.util": ["tensorflow.python.checkpoint.checkpoint"],
    "python.training.training_ops": ["tensorflow.python.ops.gen_training_ops"],
}


@functools.cache
def module(path: str) -> ModuleType:
    """`path` is below `tensorflow`. Most give the real module."""
    name = f"tensorflow.{path}"
    if path == "python.keras":
        return keras2.interface("v1")
    below = (moved.removeprefix(f"{path}.") for moved in _MOVED if moved.startswith(f"{path}."))
    children = {descendant.partition(".")[0] for descendant in below}
    if path == "python":
        children.add("keras")
    if not children and path not in _MOVED:
        return importlib.import_module(name)
    sources = [_load(successor) for successor in _MOVED.get(path, ())]
    with contextlib.suppress(ModuleNotFoundError):
        sources.append(importlib.import_module(name))
    computed = {child: functools.partial(module, f"{path}.{child}") for child in children}
    return ModuleView(name, *sources, computed=computed)


def has_moved(name: str) -> bool:
    return name.removeprefix("tensorflow.") in _MOVED


def _load(name: str) -> ModuleType:
    """Keras 2 is the package `keras` on one stack, and `tf_keras` on the other."""
    if name.startswith("keras.src"):
        name = name.replace("keras.src", keras2.interface("v1").src.__name__)
    return importlib.import_module(name)
