"""The calls that a model written for Determined makes on its context, beyond our own."""

import copy
import zlib
from pathlib import Path
from typing import Any

from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.trial.wiring import Wiring


def aggregation_frequency(config: Config) -> int:
    """How many of Determined's batches make one step. A model of its own counts those."""
    return int(config.determined.get("optimizations", {}).get("aggregation_frequency") or 1)


class DeterminedCalls:
    _wiring: Wiring
    _hparams: dict[str, Any]
    _data: dict[str, Any]

    def get_experiment_config(self) -> dict[str, Any]:
        """The run's config in the shape of an experiment file, without its cluster keys."""
        config = self._wiring.config
        experiment = copy.deepcopy(config.determined)
        defaults: dict[str, dict[str, Any]] = {
            "searcher": {"name": "single", "max_length": {"batches": config.max_steps}},
            "optimizations": {"aggregation_frequency": 1},
        }
        in_force: dict[str, dict[str, Any]] = {
            "searcher": {"metric": config.metric, "smaller_is_better": config.mode == "min"},
            "optimizations": {"gradient_compression": config.gradient_compression},
            "resources": {"slots_per_trial": config.workers},
            "reproducibility": {"experiment_seed": config.seed},
        }
        for name, values in in_force.items():
            experiment[name] = {**defaults.get(name, {}), **experiment.get(name, {}), **values}
        unset: dict[str, Any] = {"records_per_epoch": 0, "scheduling_unit": 100}
        unset |= {f"min_{kind}_period": {"batches": 0} for kind in ("validation", "checkpoint")}
        return {**unset, **experiment, "hyperparameters": self._hparams, "data": self._data}

    def get_trial_id(self) -> int:
        """A number that follows from the run's path: good for a scratch folder's name."""
        return zlib.crc32(bytes(self._wiring.run_path)) >> 1

    def get_experiment_id(self) -> int:
        return self.get_trial_id()

    def get_initial_batch(self) -> int:
        return self._wiring.first_step * aggregation_frequency(self._wiring.config)

    def get_tensorboard_path(self) -> Path:
        return self._wiring.run_path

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
        """For a Keras trial. Only `shuffle` and `validation_steps` change anything."""
        if class_weight is not None:
            raise UsageError(
                "configure_fit got a class_weight, but `fit` is never called. Have the training "
                "loader return sample weights, as (x, y, weights)."
            )
        if shuffle is not None:
            self._wiring.fit_shuffle = shuffle
        if validation_steps is not None:
            self._wiring.fit_validation_steps = validation_steps
