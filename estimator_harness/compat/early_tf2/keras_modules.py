"""Finds the modules of Keras 2, which is `keras` on TensorFlow 2.15 and `tf_keras` later."""

import importlib
from typing import Any

from estimator_harness.compat import versions


def package() -> str:
    version = versions.installed_tensorflow()
    return "keras" if version is not None and versions.has_estimator(version) else "tf_keras"


def load(path: str) -> Any:
    return importlib.import_module(f"{package()}.src.{path}")
