"""The private steps of `Estimator.evaluate`, which a managed script's evaluation takes over."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.feature_column import feature_column_v2
from tensorflow.python.training import evaluation
from tensorflow_estimator.python.estimator import estimator as estimator_lib
from tensorflow_estimator.python.estimator import util

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators
from estimator_harness.compat.tf_types import Estimator, Hook

# It keeps a table for each graph that has asked for one.
SharedTables = feature_column_v2.SharedEmbeddingColumnCreator

_STEPS = (
    *("_actual_eval", "_call_model_fn", "_call_model_fn_eval", "_evaluate_build_graph"),
    *("_evaluate_run", "_get_features_and_labels_from_input_fn"),
)


@dataclasses.dataclass(frozen=True)
class Input:
    # The features and the labels.
    batch: tuple[Any, Any]
    hooks: list[Hook]

    @property
    def is_stocks(self) -> bool:
        return all(isinstance(hook, util._DatasetInitializerHook) for hook in self.hooks)


@dataclasses.dataclass(frozen=True)
class Model:
    scaffold: Any
    update: tf.Operation
    # The metrics, and the global step.
    values: dict[str, Any]
    hooks: list[Hook]


def can_take_over(estimator: Estimator) -> bool:
    is_stock = estimators.has_stock_methods(estimator, _STEPS)
    return is_stock and not (estimator._eval_distribution or estimator.config.evaluation_master)


@contextlib.contextmanager
def taking_over(
    estimator: Estimator,
    *,
    needs_model: Callable[[Input], bool],
    run: Callable[[Model | None, str, Callable[..., None]], dict[str, Any] | None],
) -> Iterator[None]:
    """Takes the evaluations that have a checkpoint, and no hook but the one that counts batches.

    Args:
        needs_model: Called after the input_fn. False skips the model_fn.
        run: Takes the model, the checkpoint's prefix, and a function that runs the batches, given
            a function for one. It returns the metrics, or None to leave the pass to Estimator.
    """
    stock_input = estimator._get_features_and_labels_from_input_fn
    stock_build, stock_run = estimator._evaluate_build_graph, estimator._evaluate_run
    counters: list[Hook] | None = None
    known_hooks: list[Hook] = []

    def get_input(*args: Any) -> Any:
        features, labels, hooks = stock_input(*args)
        known_hooks.extend(hooks)
        if counters is not None and not needs_model(Input((features, labels), hooks)):
            raise estimators.SkipModel
        return features, labels, hooks

    def build(input_fn: Any, hooks: list[Hook], prefix: str | None) -> Any:
        nonlocal counters
        is_plain = all(type(hook) is evaluation._StopAfterNEvalsHook for hook in hooks)
        counters = hooks if is_plain and prefix else None
        known_hooks[:] = hooks
        try:
            return stock_build(input_fn, hooks, prefix)
        except estimators.SkipModel:
            return None, None, None, []

    def run_batches(run_batch: Callable[[], bool]) -> None:
        context, count = tf.compat.v1.train.SessionRunContext(None, None), 0
        while not context.stop_requested and run_batch():
            count += 1
            values = tf.compat.v1.train.SessionRunValues({"evals_completed": count}, None, None)
            for counter in counters or ():
                counter.after_run(context, values)

    def evaluate(**given: Any) -> dict[str, Any]:
        prefix, folder, model = given["checkpoint_path"], given["output_dir"], None
        if given["update_op"] is not None:
            own = [hook for hook in given["all_hooks"] if hook not in known_hooks]
            model = Model(given["scaffold"], given["update_op"], given["eval_dict"], own)
        values = None if counters is None else run(model, prefix, run_batches)
        if values is None:
            return stock_run(**given)
        estimator_lib._write_dict_to_summary(folder, values, values["global_step"])
        estimator_lib._write_checkpoint_path_to_summary(folder, prefix, values["global_step"])
        return values

    with overriding(
        estimator,
        _get_features_and_labels_from_input_fn=get_input,
        _evaluate_build_graph=build,
        _evaluate_run=evaluate,
    ):
        yield
