"""The context calls and the conventions that a trial written for Determined expects."""

import copy
import dataclasses
import functools
import os
import zlib
from pathlib import Path
from typing import Any, NoReturn

import tensorflow as tf

from estimator_harness.api.setup import TrialSetup
from estimator_harness.compat.tf_types import EvalSpec
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError


def aggregation_frequency(config: Config) -> int:
    """How many of Determined's batches make one step. A Determined model counts in batches."""
    return int(config.determined.get("optimizations", {}).get("aggregation_frequency") or 1)


def validation_steps(setup: TrialSetup, eval_spec: EvalSpec) -> int | None:
    return setup.calls.fit_validation_steps or steps_of(setup.config, eval_spec)


def steps_of(config: Config, eval_spec: EvalSpec) -> int | None:
    """Determined uses an EvalSpec's `steps` as it is, even the default of 100."""
    return eval_spec.steps if config.determined else None


def keras_validation_steps(config: Config) -> int | None:
    """Determined validates a Keras model on all its data, and never on 100 batches of it."""
    return None if config.determined else 100


def metric_aliases(config: Config) -> dict[str, str]:
    """Determined puts `val_` in front of a Keras model's validation metrics."""
    return {config.metric: config.metric.removeprefix("val_")} if config.determined else {}


@dataclasses.dataclass(kw_only=True)
class EnvContext:
    """The fields of Determined's `context.env` that mean something without its cluster.

    Not frozen, since Determined's own test models assign to it. The harness never reads it.
    """

    hparams: dict[str, Any]
    experiment_config: dict[str, Any]
    trial_seed: int
    steps_completed: int
    det_trial_id: str
    det_experiment_id: str
    container_gpus: list[str]
    use_gpu: bool
    debug: bool = False
    on_cluster: bool = False

    def __getattr__(self, name: str) -> NoReturn:
        fields = ", ".join(field.name for field in dataclasses.fields(self))
        raise AttributeError(f"context.env has no '{name}' outside Determined. It has: {fields}.")


class DeterminedCalls:
    _setup: TrialSetup
    _hparams: dict[str, Any]
    _data: dict[str, Any]

    @functools.cached_property
    def env(self) -> EnvContext:
        gpus = [device.name for device in tf.config.get_visible_devices("GPU")]
        return EnvContext(
            hparams=self._hparams,
            experiment_config=self.get_experiment_config(),
            trial_seed=self._setup.trial_seed,
            steps_completed=self.get_initial_batch(),
            det_trial_id=str(self.get_trial_id()),
            det_experiment_id=str(self.get_experiment_id()),
            container_gpus=gpus,
            use_gpu=bool(gpus),
        )

    def get_experiment_config(self) -> dict[str, Any]:
        """The run's config in the shape of an experiment file, without its cluster keys."""
        config = self._setup.config
        experiment = copy.deepcopy(config.determined)
        defaults: dict[str, dict[str, Any]] = {
            "searcher": {"name": "single", "max_length": {"batches": config.max_steps}},
            "optimizations": {"aggregation_frequency": 1},
        }
        in_force: dict[str, dict[str, Any]] = {
            "searcher": {"metric": config.metric, "smaller_is_better": config.mode == "min"},
            "optimizations": {"gradient_compression": config.gradient_compression},
            "resources": {"slots_per_trial": config.workers},
            "reproducibility": {"experiment_seed": self._setup.trial_seed},
        }
        for name, values in in_force.items():
            experiment[name] = {**defaults.get(name, {}), **experiment.get(name, {}), **values}
        unset: dict[str, Any] = {"records_per_epoch": 0, "scheduling_unit": 100}
        unset |= {f"min_{kind}_period": {"batches": 0} for kind in ("validation", "checkpoint")}
        return {**unset, **experiment, "hyperparameters": self._hparams, "data": self._data}

    def get_trial_id(self) -> int:
        """Returns a number derived from the run's path, which suits a scratch folder's name."""
        return zlib.crc32(os.fsencode(self._setup.run_location or self._setup.run_path)) >> 1

    def get_experiment_id(self) -> int:
        return self.get_trial_id()

    def get_initial_batch(self) -> int:
        return self._setup.first_step * aggregation_frequency(self._setup.config)

    def get_tensorboard_path(self) -> Path:
        return self._setup.run_path

    def configure_fit(
        self,
        verbose: bool | None = None,
        class_weight: Any = None,
        workers: int | None = None,
        use_multiprocessing: bool | None = None,
        max_queue_size: int | None = None,
        shuffle: bool | None = None,
        validation_steps: int | None = None,
    ) -> None:
        """Configures a Keras trial. Only `shuffle` and `validation_steps` have an effect."""
        if class_weight is not None:
            raise UsageError(
                "configure_fit got a class_weight, but `fit` is never called. Have the training "
                "loader return sample weights, as (x, y, weights)."
            )
        if shuffle is not None:
            self._setup.calls.fit_shuffle = shuffle
        if validation_steps is not None:
            self._setup.calls.fit_validation_steps = validation_steps
