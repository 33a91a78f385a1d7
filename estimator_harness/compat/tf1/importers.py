"""Decides which modules get TensorFlow 1 from `import tensorflow`, once that mode is on."""

import ast
import functools
import tokenize
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from estimator_harness.compat.restore.import_redirects import Importer
from estimator_harness.compat.tf1 import requirements

# Written for TensorFlow 2, or for whichever is installed. Most don't say so in their metadata.
_TF2_PACKAGES = {
    *("estimator_harness", "estimator_harness_models", "horovod", "keras", "mlflow", "opt_einsum"),
    *("optuna", "tensorboard", "tensorflow", "tensorflow_addons", "tensorflow_datasets"),
    *("tensorflow_estimator", "tensorflow_hub", "tensorflow_io", "tensorflow_metadata"),
    *("tensorflow_model_optimization", "tensorflow_probability", "tensorflow_text", "tf_keras"),
    *("tf_slim", "transformers", "wandb"),
}
_DISTRIBUTIONS = {"tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-macos"}

# The packages that have asked for TensorFlow 1. Empty while the mode is off.
tf1_packages: set[str] = set()


def gets_tf1(importer: Importer) -> bool:
    package = requirements.package_of(importer)
    if not tf1_packages or package in _TF2_PACKAGES:
        return False
    if package in tf1_packages:
        return True
    return not (
        requirements.rules_out(importer, _DISTRIBUTIONS, major=1)
        or requirements.requires(importer, "tf-keras")
        or _has_only_tf2_names(importer.get("__file__"))
    )


@functools.cache
def _has_only_tf2_names(file: str | None) -> bool:
    """Whether it uses a name that only TensorFlow 2 has, and none that only TensorFlow 1 has."""
    import tensorflow as tf

    try:
        with tokenize.open(file or "") as source:
            paths = set(_tensorflow_paths(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):
        return False
    if any(path[0] == "contrib" for path in paths):
        return False
    v1 = tf.compat.v1
    return any(not _has(v1, path) and _has(tf, path) for path in paths) and not any(
        _has(v1, path) and not _has(tf, path) for path in paths
    )


def _tensorflow_paths(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """("nn", "relu") for `tf.nn.relu`, and for `from tensorflow.nn import relu`."""
    aliases, names = {"tensorflow"}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {alias.asname or "" for alias in node.names if alias.name == "tensorflow"}
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
            names.append(ast.unparse(node))
    for root, *path in (name.split(".") for name in names):
        if root in aliases and path and path[0] != "compat" and not path[0].startswith("_"):
            yield tuple(path)


def _has(module: Any, path: tuple[str, ...]) -> bool:
    for name in path:
        if not isinstance(module, ModuleType):
            break
        if not hasattr(module, name):
            return False
        module = getattr(module, name)
    return True
