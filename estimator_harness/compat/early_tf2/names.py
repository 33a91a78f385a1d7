"""The names that are put back into the modules of TensorFlow, Estimator and Keras."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.training.experimental import loss_scale
from tensorflow.python.training.experimental import mixed_precision as rewrite

from estimator_harness.compat.early_tf2 import keras_modules
from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.restore.module_view import ModuleView
from estimator_harness.compat.tf1.contrib.successors import BOOSTED_TREES
from estimator_harness.compat.tf1.contrib.unavailable import Unavailable

_NO_STATISTICS = "tf.data no longer gathers statistics. Remove it, and use TensorFlow's profiler."


def in_tensorflow() -> contextlib.AbstractContextManager[None]:
    scales = _members(loss_scale, "DynamicLossScale FixedLossScale LossScale")
    experimental = _module("mixed_precision.experimental", scales)
    names = {
        **scales,
        "mixed_precision": _module("mixed_precision", {"experimental": experimental}),
        "enable_mixed_precision_graph_rewrite": enable_mixed_precision_graph_rewrite,
        "disable_mixed_precision_graph_rewrite": rewrite.disable_mixed_precision_graph_rewrite_v1,
    }
    for name in ("BoostedTreesClassifier", "BoostedTreesEstimator", "BoostedTreesRegressor"):
        names[name] = Unavailable(f"tf.estimator.{name}", f"is gone. {BOOSTED_TREES}")
    for name in ("StatsAggregator", "bytes_produced_stats", "latency_stats"):
        names[name] = Unavailable(f"tf.data.experimental.{name}", f"is gone. {_NO_STATISTICS}")
    return patching.wrapping(table.EARLY_NAMES, _constants(names))


def enable_mixed_precision_graph_rewrite(opt: Any, loss_scale: Any = "dynamic") -> Any:
    from estimator_harness.compat.early_tf2 import optimizers  # It imports Keras.

    enable = tf.compat.v1.mixed_precision.enable_mixed_precision_graph_rewrite
    return enable(optimizers.as_former(opt), loss_scale)


@contextlib.contextmanager
def in_keras() -> Iterator[None]:
    from estimator_harness.compat.early_tf2 import mixed_precision, peephole  # They import Keras.

    policies = "LossScaleOptimizer Policy get_layer_policy global_policy set_policy"
    experimental = _module(
        "keras.mixed_precision.experimental", _members(mixed_precision, policies)
    )
    schedules = keras_modules.load("optimizers.schedules.learning_rate_schedule")
    names = {
        "experimental": experimental,
        "PeepholeLSTMCell": peephole.PeepholeLSTMCell,
        **_members(schedules, "LinearCosineDecay NoisyLinearCosineDecay"),
        "Layer.apply": _apply,
        "Sequential.predict_classes": _predict_classes,
        "Sequential.predict_proba": _predict_proba,
    }
    wrappers = {**_constants(names), "Model.compile": mixed_precision.scaling_by_policy}
    # For `from tensorflow.keras.mixed_precision.experimental import Policy`.
    sys.modules[experimental.__name__] = experimental
    try:
        with patching.wrapping(table.EARLY_KERAS_NAMES, wrappers):
            yield
    finally:
        sys.modules.pop(experimental.__name__, None)


def _apply(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return layer(inputs, *args, **kwargs)


def _predict_proba(model: Any, x: Any, batch_size: int = 32, verbose: int = 0) -> Any:
    return model.predict(x, batch_size=batch_size, verbose=verbose)


def _predict_classes(model: Any, x: Any, batch_size: int = 32, verbose: int = 0) -> Any:
    """A single output is the probability of class 1, and keeps its axis."""
    scores = _predict_proba(model, x, batch_size, verbose)
    return (scores > 0.5).astype("int32") if scores.shape[-1] == 1 else scores.argmax(-1)


def _members(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _module(path: str, names: Mapping[str, Any]) -> ModuleType:
    computed = {name: functools.partial(names.get, name) for name in names}
    return ModuleView(f"tensorflow.{path}", computed=computed)


def _constants(names: Mapping[str, Any]) -> dict[str, patching.Wrapper]:
    def constant(value: Any) -> patching.Wrapper:
        return lambda _: value

    return {name: constant(value) for name, value in names.items()}
