"""The module that `import tensorflow` gives to TensorFlow 1 code."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from estimator_harness.compat import keras2
from estimator_harness.compat.module_view import ModuleView
from estimator_harness.compat.tf1.contrib import modules as contrib

# Code that branches on the version must take the branch that fits the interface it has.
VERSION = "1.15.5"
_TPU = "tensorflow_estimator.python.estimator.tpu"


@functools.cache
def tensorflow() -> ModuleType:
    v1 = tf.compat.v1
    # Half-migrated scripts import `tensorflow.compat.v1 as tf`, and still write `tf.contrib`.
    v1.contrib = contrib.module("")
    version = ModuleView("tensorflow.version", v1.version)
    vars(version)["VERSION"] = VERSION
    private = {name: _importing(f"tensorflow.{name}") for name in ("compiler", "core", "tools")}
    view = ModuleView("tensorflow", v1, computed={**private, "python": _python})
    vars(view).update(
        __version__=VERSION,
        VERSION=VERSION,
        version=version,
        compat=tf.compat,
        __file__=tf.__file__,
        __path__=tf.__path__,
        __spec__=tf.__spec__,
    )
    return view


def _python() -> ModuleType:
    # `tensorflow.python.keras` was `tf.keras`. What has that name now is a stale part of it.
    computed = {"keras": lambda: keras2.interface("v1"), "tpu": _python_tpu}
    name = "tensorflow.python"
    return ModuleView(name, importlib.import_module(name), computed=computed)


def _python_tpu() -> ModuleType:
    moved = ("error_handling", "tpu_config", "tpu_context", "tpu_estimator", "util")
    computed = {each: _importing(f"{_TPU}.{each}") for each in moved}
    name = "tensorflow.python.tpu"
    return ModuleView(name, importlib.import_module(name), computed=computed)


def _importing(name: str) -> Callable[[], Any]:
    return lambda: importlib.import_module(name)
