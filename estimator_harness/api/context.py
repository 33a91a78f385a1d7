"""What a trial receives: its config, its place among the workers, and the `wrap_*` calls."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy.typing as npt
import tensorflow as tf

from estimator_harness.api import keras_compile, reducers, slot_size
from estimator_harness.api.determined import DeterminedCalls, aggregation_frequency
from estimator_harness.api.distributed import Distributed
from estimator_harness.api.setup import TrialSetup, active_input_call
from estimator_harness.api.watched_data import WatchedData
from estimator_harness.errors import UsageError, suggest
from estimator_harness.gradients import gradient_path, optimizers
from estimator_harness.loop.state import STOP_REQUESTED

_Optimizer = TypeVar("_Optimizer")
_Model = TypeVar("_Model")


class TrialContext(DeterminedCalls):
    """Made by the harness, and passed to a trial's constructor."""

    def __init__(self, setup: TrialSetup) -> None:
        self._setup = setup
        self._config = setup.config
        # The user's copies: a change to them must not reach the config that the run records.
        self._hparams = copy.deepcopy(setup.config.hyperparameters)
        self._data = copy.deepcopy(setup.config.data)
        if setup.read_data_keys is not None:
            self._data = WatchedData(self._data, setup.read_data_keys)
        if aggregation_frequency(self._config) > 1 and "global_batch_size" in self._hparams:
            self._hparams["global_batch_size"] = self.get_global_batch_size()
        workers = setup.collective
        self.distributed = Distributed(workers.rank, workers.size, workers.local_rank, workers)

    def __deepcopy__(self, memo: object) -> "TrialContext":
        return self  # Estimator copies its `params`, which may hold the context.

    def get_hparam(self, name: str) -> Any:
        if name not in self._hparams:
            raise UsageError(
                f"The model asks for the hyperparameter '{name}', which the config lacks."
                f"{suggest(str(name), map(str, self._hparams))} Add it under 'hyperparameters', "
                f"or pass --set=hyperparameters.{name}=VALUE."
            )
        return self._hparams[name]

    def get_hparams(self) -> dict[str, Any]:
        return self._hparams

    def get_data_config(self) -> dict[str, Any]:
        return self._data

    def get_trial_seed(self) -> int:
        return self._setup.trial_seed

    def get_global_batch_size(self) -> int:
        return self._config.global_batch_size() // aggregation_frequency(self._config)

    def get_per_slot_batch_size(self) -> int:
        """Returns the global batch size divided by `accumulate_steps`.

        Without `auto_wrap`, it is divided by the number of workers too. In training, the model_fn
        sees the global batch, and so there this returns the global batch size.
        """
        size = self._config.per_slot_batch_size()
        is_shared = size < self._config.global_batch_size()
        return slot_size.current(size, is_shared=is_shared, may_be_kept=not active_input_call())

    def wrap_optimizer(self, optimizer: _Optimizer) -> _Optimizer:
        """Makes an optimizer, or a function that returns one, work with loss scaling and tables."""
        self._setup.calls.has_wrapped_optimizer = True
        return optimizers.wrap(optimizer)

    def wrap_model(self, model: _Model) -> _Model:
        """Checks and records a Keras model's `compile` call, which the harness then completes."""
        keras_compile.record_compile(model)
        return model

    def gradients(
        self, loss: tf.Tensor, variables: Sequence[tf.Variable]
    ) -> list[gradient_path.Gradient]:
        """Like `tf.gradients`, but with the loss scale, for a model that clips them."""
        variables = tf.nest.flatten(variables)
        pairs = gradient_path.take(
            lambda scale: zip(
                tf.gradients(optimizers.scaled(loss, scale), variables), variables, strict=True
            )
        )
        return [gradient for gradient, _ in pairs]

    def wrap_dataset(self, dataset: tf.data.Dataset, shard_dataset: bool = True) -> tf.data.Dataset:
        """Returns this worker's share: every n-th element, starting at its rank.

        Args:
            shard_dataset: False says that the dataset is already this worker's alone.
        """
        if not isinstance(dataset, tf.data.Dataset):
            raise UsageError(
                f"wrap_dataset takes a tf.data.Dataset, but got a {type(dataset).__name__}."
            )
        call = active_input_call()
        if call is None:
            self._setup.calls.has_wrapped_dataset = True
        else:
            call.wrap_calls.append(shard_dataset)
        is_sharded = call.is_sharded if call else not self._config.auto_wrap
        if shard_dataset and self.distributed.size > 1 and is_sharded:
            return dataset.shard(self.distributed.size, self.distributed.rank)
        return dataset

    def make_metric(
        self,
        metric: Any,
        reducer: Callable[[list[Any]], Any] | reducers.MetricReducer,
        numpy_dtype: npt.DTypeLike,
    ) -> tuple[tf.Tensor, tf.Operation]:
        """Returns an entry for `eval_metric_ops` that is reduced over all batches and workers.

        Args:
            metric: A tensor, or a list or dict of tensors.
            reducer: A function of the list of all batches' values, or a MetricReducer.
            numpy_dtype: The type of the result.
        """
        return reducers.make_metric(metric, reducer, numpy_dtype)

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Ends the run on all workers, after a last validation and checkpoint."""
        if not isinstance(stop_requested, bool):
            raise UsageError(f"set_stop_requested takes True or False, not {stop_requested!r}.")
        self._setup.stop_request.reason = STOP_REQUESTED if stop_requested else None

    def get_stop_requested(self) -> bool:
        return self._setup.stop_request.reason == STOP_REQUESTED


def setup_of(context: TrialContext) -> TrialSetup:
    if not isinstance(context, TrialContext):
        raise UsageError(f"Expected the trial's context, but got a {type(context).__name__}.")
    return context._setup
