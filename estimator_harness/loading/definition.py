"""Calls a trial's `build_*` methods, and checks what they return before any of it is used."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from estimator_harness.api import determined
from estimator_harness.api.setup import TrialSetup
from estimator_harness.api.trial import EstimatorTrial
from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Estimator, EvalSpec, RunConfig, TrainSpec
from estimator_harness.errors import UsageError

# An EvalSpec with this default is validated on the whole set, unless that is endless.
EVAL_SPEC_DEFAULT_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Definition:
    estimator: "tf.estimator.Estimator"
    train_spec: TrainSpec
    eval_spec: EvalSpec
    serving_fns: Mapping[str, Callable[..., Any]]
    # A number of batches that takes the place of the EvalSpec's. An input_fn may still set it.
    validation_steps: Callable[[], int | None]
    # Further names for the validation's metrics, each with the model's own name.
    metric_aliases: Mapping[str, str]
    extra_eval_specs: Mapping[str, EvalSpec]
    # The RunConfig that the trial gave its Estimator, with any strategy and cluster.
    own_run_config: RunConfig = None


def build_estimator(trial: EstimatorTrial) -> Estimator:
    estimator = _build(trial, "build_estimator", estimators.Estimator, "tf.estimator.Estimator")
    if estimators.uses_real_tpus(estimator):
        raise UsageError("A trial can't run on real TPUs. Pass use_tpu=False to the TPUEstimator.")
    return estimator


def build_rest(trial: EstimatorTrial, estimator: Estimator, setup: TrialSetup) -> Definition:
    specs = tf.estimator
    train_spec = _build(trial, "build_train_spec", specs.TrainSpec, "tf.estimator.TrainSpec")
    eval_spec = _build(trial, "build_validation_spec", specs.EvalSpec, "tf.estimator.EvalSpec")
    definition = Definition(
        estimator,
        train_spec,
        eval_spec,
        _build(trial, "build_serving_input_receiver_fns", Mapping, "dict of names to functions"),
        validation_steps=lambda: determined.validation_steps(setup, eval_spec),
        metric_aliases=determined.metric_aliases(setup.config),
        extra_eval_specs=_extra_eval_specs(trial),
    )
    names_its_exports = (
        type(trial).build_serving_input_receiver_fns
        is not EstimatorTrial.build_serving_input_receiver_fns
    )
    if hasattr(estimator, "default_serving_fns") and not (
        names_its_exports or definition.eval_spec.exporters
    ):
        defaults = estimator.default_serving_fns(definition.eval_spec.input_fn)  # A Keras model's.
        definition = dataclasses.replace(definition, serving_fns=defaults)
    method = f"{type(trial).__name__}.build_serving_input_receiver_fns"
    for name, function in definition.serving_fns.items():
        if not callable(function):
            raise UsageError(
                f"{method} returned {_describe(function)} for {name!r}, but must return a "
                "function for each name. Return the function without calling it."
            )
    names = [*definition.serving_fns, *(exporter.name for exporter in eval_spec.exporters)]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[^./\0][^/\0]{0,199}", name):
            raise UsageError(f"The export name {name!r} can't be a folder's name. Choose another.")
        if names.count(name) > 1:
            raise UsageError(f"{method} and an exporter both use the name '{name}'. Rename one.")
    return definition


def _extra_eval_specs(trial: EstimatorTrial) -> dict[str, EvalSpec]:
    specs = _build(trial, "build_extra_validation_specs", Mapping, "dict of names to EvalSpecs")
    method = f"{type(trial).__name__}.build_extra_validation_specs"
    for name, spec in specs.items():
        if not isinstance(name, str) or not name.strip() or "/" in name:
            raise UsageError(
                f"{method} has the name {name!r}, but a set's metrics are called NAME/METRIC. "
                "Use some text without a slash."
            )
        if not isinstance(spec, tf.estimator.EvalSpec):
            raise UsageError(
                f"{method} returned {_describe(spec)} for '{name}', but must return a "
                "tf.estimator.EvalSpec for each name."
            )
        if spec.exporters:
            raise UsageError(
                f"{method} has exporters in '{name}'. Move them to build_validation_spec, where "
                "they see the metrics of all sets."
            )
    return dict(specs)


def _build(trial: EstimatorTrial, method: str, expected: type, expected_name: str) -> Any:
    value = getattr(trial, method)()
    if not isinstance(value, expected):
        hint = " Is its `return` missing?" if value is None else ""
        raise UsageError(
            f"{type(trial).__name__}.{method} returned {_describe(value)}, but must return a "
            f"{expected_name}.{hint}"
        )
    return value


def _describe(value: object) -> str:
    return "None (NoneType)" if value is None else f"a {type(value).__name__}"
