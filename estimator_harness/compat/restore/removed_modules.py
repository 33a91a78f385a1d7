"""Fills the gaps that the tensorflow-estimator wheel meets on TensorFlow 2.16 and later."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from tensorflow.python.util import tf_export

from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.tf_types import RunConfig

_WHEEL = "tensorflow_estimator.python.estimator"
_FORWARDED = "tensorflow.python.estimator"
_FORWARDED_PACKAGES = {"", ".canned", ".export", ".inputs", ".inputs.queues"}
_TPU_MODULES = {
    f"tensorflow.python.tpu.{name}"
    for name in ("session_support", "tpu_embedding", "tpu_embedding_gradient")
}
_COORDINATOR = "tensorflow.python.distribute.estimator_training"

_NO_TPUS = (
    "Estimator can't use real TPUs on this TensorFlow: their support was removed after 2.15. "
    "Pass use_tpu=False to run on CPUs or GPUs, or use TensorFlow 2.15."
)
_NO_CLUSTERS = (
    "Estimator can't run a distribute-coordinator cluster (a distribution strategy with a "
    "TF_CONFIG or remote cluster) on this TensorFlow: its support was removed after 2.15. "
    "Train as a trial with the `workers` and `hosts` config keys, or use TensorFlow 2.15."
)


def install() -> None:
    _register_api_name()
    # Last, so that a TensorFlow that still has one of the modules keeps its own.
    sys.meta_path.append(_RemovedModuleFinder())
    patching.install(table.REAL_TPUS, _refusing_real_tpus)
    patching.install(table.INPUT_PIPELINE_HOOK, _input_pipeline_hook)
    names = {target.name for target in patching.targets_of(table.TPU_OPTIMIZERS)}
    placeholders = {name: functools.partial(_or_tpu_placeholder, name) for name in names}
    patching.install(table.TPU_OPTIMIZERS, placeholders)


def _register_api_name() -> None:
    if hasattr(tf_export, "ESTIMATOR_API_NAME"):
        return
    v2 = tf_export._Attributes("_estimator_api_names", "_estimator_api_constants")
    v1 = tf_export._Attributes("_estimator_api_names_v1", "_estimator_api_constants_v1")
    patching.override(
        tf_export,
        ESTIMATOR_API_NAME="estimator",
        API_ATTRS={**tf_export.API_ATTRS, "estimator": v2},
        API_ATTRS_V1={**tf_export.API_ATTRS_V1, "estimator": v1},
    )


class _RemovedModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name == _COORDINATOR or name in _TPU_MODULES:
            return importlib.machinery.ModuleSpec(name, self)
        if name == _FORWARDED or name.startswith(f"{_FORWARDED}."):
            is_package = name.removeprefix(_FORWARDED) in _FORWARDED_PACKAGES
            return importlib.machinery.ModuleSpec(name, self, is_package=is_package)
        return None

    def exec_module(self, module: Any) -> None:
        if module.__name__ == _COORDINATOR:
            module.init_run_config = _init_run_config
            module.should_run_distribute_coordinator = lambda config: False
        elif module.__name__ in _TPU_MODULES:
            module.__getattr__ = _tpu_placeholder
        else:
            _forward(module)


def _forward(module: ModuleType) -> None:
    suffix = module.__name__.removeprefix(_FORWARDED)
    if suffix in _FORWARDED_PACKAGES:
        return
    target = importlib.import_module(_WHEEL + (".keras_lib" if suffix == ".keras" else suffix))
    vars(module).update(
        {name: value for name, value in vars(target).items() if not name.startswith("__")}
    )


def _init_run_config(config: RunConfig, tf_config: dict[str, Any]) -> None:
    """Sets up a RunConfig that has a distribution strategy, as long as it needs no coordinator."""
    experimental = config._experimental_distribute
    if experimental:
        patching.override(
            config,
            _train_distribute=config._train_distribute or experimental.train_distribute,
            _eval_distribute=config._eval_distribute or experimental.eval_distribute,
        )
    cluster = tf_config.get("cluster")
    spans_cluster = (cluster and "master" not in cluster) or (
        experimental and experimental.remote_cluster
    )
    if config._train_distribute and spans_cluster:
        raise NotImplementedError(_NO_CLUSTERS)
    patching.override(config, _distribute_coordinator_mode=None)
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


@functools.cache
def _tpu_placeholder(name: str) -> type:
    """A class that can be imported and tested for, but says why it can't be used."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is unavailable. {_NO_TPUS}")

    return type(name, (), {"__init__": refuse})


def _or_tpu_placeholder(name: str, stock: type | None) -> type:
    return stock or _tpu_placeholder(name)


def _input_pipeline_hook(_: object) -> type:
    from estimator_harness.compat.restore.input_pipeline_hook import CheckpointInputPipelineHook

    return CheckpointInputPipelineHook


def _refusing_real_tpus(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_without_tpus(self: Any, *args: Any, **kwargs: Any) -> None:
        use_tpu = args[4] if len(args) > 4 else kwargs.get("use_tpu", True)
        if use_tpu:
            raise NotImplementedError(_NO_TPUS)
        initialize(self, *args, **kwargs)

    return initialize_without_tpus
