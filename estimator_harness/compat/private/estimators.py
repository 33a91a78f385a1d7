"""The private methods and fields of Estimator that the loop uses."""

import contextlib
import copy
import functools
import logging
import os
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.training import evaluation
from tensorflow_estimator.python.estimator import estimator as estimator_lib
from tensorflow_estimator.python.estimator import util

from estimator_harness.compat.patches.patching import override, overriding
from estimator_harness.compat.private import strategies
from estimator_harness.compat.tf_types import EstimatorSpec, Hook, RunConfig, Session, SessionConfig

# The base of both tf.estimator.Estimator and tf.compat.v1.estimator.Estimator.
Estimator: TypeAlias = estimator_lib.Estimator

_CLUSTER_FIELDS = [
    "_cluster_spec",
    "_task_type",
    "_task_id",
    "_is_chief",
    "_num_ps_replicas",
    "_num_worker_replicas",
    "_global_id_in_cluster",
    "_service",
]
_TRAINING_STEPS = (
    *("_train_model", "_train_model_default", "_train_with_estimator_spec", "_call_model_fn"),
    *("_get_features_and_labels_from_input_fn", "_create_global_step"),
)


def local_config(config: RunConfig, **changes: Any) -> RunConfig:
    """A copy of a RunConfig, of the same class, for one process with no cluster or strategy."""
    config = copy.copy(config)
    override(
        config,
        _train_distribute=None,
        _eval_distribute=None,
        _experimental_distribute=None,
        _distribute_coordinator_mode=None,
    )
    if config.cluster_spec:
        # The filters name the jobs of the cluster, which would hide this process's devices.
        unfiltered = copy.deepcopy(config.session_config)
        unfiltered.ClearField("device_filters")
        override(config, _session_config=unfiltered)
    config._init_distributed_setting_from_environment_var({})
    return config.replace(**changes)


def seeing_cluster(estimator: Estimator, own: RunConfig) -> contextlib.AbstractContextManager[None]:
    """Gives the Estimator's config the cluster and the task of another, for a block."""
    config = copy.copy(estimator._config)
    override(config, **{name: getattr(own, name) for name in _CLUSTER_FIELDS})
    return overriding(estimator, _config=config)


def configured_fields(
    config: RunConfig, eval_strategy: strategies.Strategy | None = None
) -> dict[str, Any]:
    """The fields that Estimator's constructor derives from its RunConfig."""
    return {
        "_config": config,
        "_model_dir": config.model_dir,
        "_session_config": config.session_config,
        "_device_fn": config.device_fn and strategies.on_this_task(config.device_fn),
        "_train_distribution": None,
        "_eval_distribution": eval_strategy,
    }


def session_config(estimator: Estimator) -> SessionConfig:
    """The ConfigProto that its sessions get. `estimator.config` has only a copy."""
    return estimator._session_config


def checked_callbacks(hooks: Any, listeners: Any) -> tuple[list[Hook], list[Any]]:
    """Returns both as lists, or raises the TypeError that `Estimator.train` would."""
    return estimator_lib._check_hooks_type(hooks), estimator_lib._check_listeners_type(listeners)


def uses_real_tpus(estimator: Estimator) -> bool:
    return bool(getattr(getattr(estimator, "_ctx", None), "_use_tpu", False))


def is_canned(estimator: Estimator) -> bool:
    module = getattr(estimator._model_fn, "__module__", None) or ""
    return module.startswith("tensorflow_estimator.python.estimator.canned.")


def given_model_fn(estimator: Estimator) -> Any:
    return estimator._model_fn


def warm_start_settings(estimator: Estimator) -> Any:
    return estimator._warm_start_settings


def call_input_fn(
    estimator: Estimator, input_fn: Callable[..., Any], mode: str, input_context: Any = None
) -> Any:
    if input_context is None:  # A TPUEstimator's method has no such parameter.
        return estimator._call_input_fn(input_fn, mode)
    return estimator._call_input_fn(input_fn, mode, input_context)


def around_input_fn(
    estimator: Estimator, around: Callable[[Callable[[], Any]], Any]
) -> contextlib.AbstractContextManager[None]:
    """Sends the Estimator's next call of an input_fn through `around`."""
    stock, pending = estimator._call_input_fn, [around]

    def call(*args: Any, **kwargs: Any) -> Any:
        build = functools.partial(stock, *args, **kwargs)
        return pending.pop()(build) if pending else build()

    return overriding(estimator, _call_input_fn=call)


def build_input_alone(
    estimator: Estimator,
    input_fn: Callable[..., Any],
    mode: str,
    strategy: strategies.Strategy | None = None,
    input_context: Any = None,
) -> None:
    """Calls an input_fn in a graph of its own, which starts as that of a real call does."""
    with context.graph_mode(), tf.Graph().as_default():
        tf.compat.v1.set_random_seed(estimator.config.tf_random_seed)
        create_global_step(estimator)
        with strategy.scope() if strategy else contextlib.nullcontext():
            call_input_fn(estimator, input_fn, mode, input_context)


def with_final_loss(
    estimator: Estimator, loss: Callable[[], Any]
) -> contextlib.AbstractContextManager[None]:
    """Makes `train` log this as its loss for the final step, since it sees none of the steps."""
    stock = estimator._train_model

    def train_model(*args: Any, **kwargs: Any) -> Any:
        stock(*args, **kwargs)
        return loss()

    return overriding(estimator, _train_model=train_model)


class SkipModel(Exception):
    """Raised after the input_fn, to leave Estimator's building of the graph."""


def unless_model_is_skipped(
    estimator: Estimator, instead: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Makes `train` go on with `instead` after a SkipModel."""
    stock = estimator._train_model_default

    def train_model(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(SkipModel):
            return stock(*args, **kwargs)
        return instead()

    return overriding(estimator, _train_model_default=train_model)


def has_stock_methods(estimator: Estimator, names: Iterable[str]) -> bool:
    subclasses = [cls for cls in type(estimator).__mro__ if cls is not Estimator]
    return not any(name in vars(cls) for name in names for cls in subclasses)


def has_stock_training(estimator: Estimator) -> bool:
    return has_stock_methods(estimator, _TRAINING_STEPS)


def given_params(estimator: Estimator) -> Any:
    """The params themselves, of which `estimator.params` returns a copy."""
    return estimator._params


def split_features_and_labels(result: Any) -> tuple[Any, Any]:
    return util.parse_iterator_result(result)


def call_model_fn(estimator: Estimator, features: Any, labels: Any, mode: str) -> EstimatorSpec:
    return estimator._call_model_fn(features, labels, mode, estimator.config)


def around_model_fn(
    estimator: Estimator, around: Callable[[Callable[[], Any]], Any]
) -> dict[str, Any]:
    """The field to override so that each call of the model_fn goes through `around`."""
    stock = type(estimator)._call_model_fn

    def call(*args: Any, **kwargs: Any) -> Any:
        return around(lambda: stock(estimator, *args, **kwargs))

    return {"_call_model_fn": call}


def model_fn_within(estimator: Estimator, scope: Callable[[], Any]) -> dict[str, Any]:
    """The field to override so that each call of the model_fn runs inside `scope()`."""
    former = estimator._call_model_fn

    def call(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return former(*args, **kwargs)

    return {"_call_model_fn": call}


def create_global_step(estimator: Estimator) -> Any:
    return estimator._create_and_assert_global_step(tf.compat.v1.get_default_graph())


def create_evaluation_step() -> Any:
    """The batch counter that stock evaluation keeps, which hooks may read."""
    return evaluation._get_or_create_eval_step()


CompleteSpec = Callable[[EstimatorSpec], EstimatorSpec]


@contextlib.contextmanager
def training_with(
    estimator: Estimator,
    build_input: Callable[[], tuple[Hook, CompleteSpec]],
    strategy: strategies.Strategy | None,
) -> Iterator[None]:
    """Supplies the input of the next `Estimator.train`, and edits the spec that it will run.

    Args:
        build_input: Returns a hook whose `batches` has each replica's features and labels, and
            a function that takes the model_fn's EstimatorSpec and returns the one to run. That
            spec's `training_hooks` are the last hooks of all.
        strategy: Builds the model for each replica. All that follows is outside its scope.
    """
    completions: list[CompleteSpec] = []
    stock_input = estimator._get_features_and_labels_from_input_fn
    stock_loop = estimator._train_with_estimator_spec

    def get_input(fn: Callable[..., Any], mode: str) -> Any:
        if mode != tf.estimator.ModeKeys.TRAIN:
            return stock_input(fn, mode)
        source, complete_spec = build_input()
        completions.append(complete_spec)
        return *source.batches[0], [source]

    def get_iterator(*_: Any) -> Any:
        source, complete_spec = build_input()
        completions.append(complete_spec)
        batches = strategies.per_replica(source.batches)
        return types.SimpleNamespace(get_next=lambda: batches), [source]

    def loop(spec: EstimatorSpec, *args: Any) -> Any:
        with strategies.outside_scope():
            spec = completions.pop()(spec)
        # The control hook does the work of the hooks that these would add. From the first
        # hook's `begin` on, all see the user's values again.
        quiet = estimator.config.replace(
            save_summary_steps=0,
            log_step_count_steps=None,
            save_checkpoints_steps=None,
            save_checkpoints_secs=None,
        )
        with (
            contextlib.ExitStack() as quietly,
            contextlib.ExitStack() as outside,
            _without_warning_of_no_steps(),
        ):

            def at_begin() -> None:
                quietly.close()
                outside.enter_context(strategies.outside_scope())

            quietly.enter_context(overriding(estimator, _config=quiet))
            hooks = [_AtBegin(at_begin), *spec.training_chief_hooks]
            return stock_loop(spec._replace(training_chief_hooks=hooks), *args)

    fields: dict[str, Any] = {"_get_features_and_labels_from_input_fn": get_input}
    if strategy is not None:
        config = copy.copy(estimator._config)
        override(config, _train_distribute=strategy)
        fields = {
            "_config": config,
            "_train_distribution": strategy,
            "_get_iterator_from_input_fn": get_iterator,
        }
    with overriding(estimator, _train_with_estimator_spec=loop, **fields):
        yield


class _AtBegin(tf.compat.v1.train.SessionRunHook):
    def __init__(self, call: Callable[[], None]) -> None:
        self.begin = call


@contextlib.contextmanager
def _without_warning_of_no_steps() -> Iterator[None]:
    """Drops Estimator's warning of no steps, since it sees none that the control hook runs."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Training with estimator made no steps")

    tf.get_logger().filters.insert(0, is_kept)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_kept)


def before_init_fn(scaffold: Any, prepare: Callable[[Session], None]) -> None:
    init_fn = scaffold.init_fn

    def prepare_and_init(session: Session) -> None:
        prepare(session)
        if init_fn:
            init_fn(session)

    override(scaffold, _init_fn=prepare_and_init)


def end_training(coordinator: Any) -> None:
    """Ends Estimator's own loop at once. Its queues stay open until the hooks have ended."""
    should_stop, thread = coordinator.should_stop, threading.get_ident()
    override(coordinator, should_stop=lambda: threading.get_ident() == thread or should_stop())


def overrides_evaluate(estimator: Estimator) -> bool:
    owner = next(cls for cls in type(estimator).__mro__ if "evaluate" in vars(cls))
    return not owner.__module__.startswith("tensorflow_estimator.")


def evaluate(
    estimator: Estimator, run_pass: Callable[..., dict[str, Any]], **arguments: Any
) -> Any:
    """Calls `Estimator.evaluate` with `run_pass(input_fn, steps, hooks, prefix)` at its core."""

    def actual_eval(
        input_fn: Any, *, steps: Any, hooks: Iterable[Hook] | None, checkpoint_path: str, **_: Any
    ) -> Any:
        return run_pass(
            input_fn, steps, hooks or (), checkpoint_path or arguments["checkpoint_path"]
        )

    with overriding(estimator, _actual_eval=actual_eval):
        return estimator.evaluate(**arguments)


def best_exporter_prefers(exporter: Any, best: dict[str, Any], current: dict[str, Any]) -> bool:
    return bool(exporter._compare_fn(best_eval_result=best, current_eval_result=current))


def export_unconditionally(best_exporter: Any, **arguments: Any) -> Any:
    """Makes a BestExporter export a checkpoint without consulting its own history."""
    folder = best_exporter._saved_model_exporter.export(**arguments)
    best_exporter._garbage_collect_exports(arguments["export_path"])
    return folder


def close_summary_writers(folder: str) -> None:
    """Closes the writers that hooks have opened below a folder, and none of the caller's."""
    cache, folder = tf.compat.v1.summary.FileWriterCache._cache, os.path.abspath(folder)
    for path in list(cache):
        if f"{os.path.abspath(path)}/".startswith(f"{folder}/"):
            cache.pop(path).close()
