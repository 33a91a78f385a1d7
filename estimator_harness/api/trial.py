"""The class that a model definition subclasses."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf

    from estimator_harness.api.context import TrialContext


class EstimatorTrial(abc.ABC):
    """Says what the model and the data are. The harness owns the loop."""

    def __init__(self, context: TrialContext) -> None:
        self.context = context

    @abc.abstractmethod
    def build_estimator(self) -> tf.estimator.Estimator: ...

    @abc.abstractmethod
    def build_train_spec(self) -> tf.estimator.TrainSpec: ...

    @abc.abstractmethod
    def build_validation_spec(self) -> tf.estimator.EvalSpec: ...

    def build_extra_validation_specs(self) -> dict[str, tf.estimator.EvalSpec]:
        """Returns further sets to validate on, by name. Their metrics are called NAME/METRIC."""
        return {}

    def build_serving_input_receiver_fns(self) -> dict[str, Callable[..., Any]]:
        """Returns the serving input function of each export, by the export's name."""
        return {}

    @staticmethod
    def _process_settings() -> contextlib.AbstractContextManager[None]:
        """Returns the process-wide settings that this kind of trial is built and run under."""
        return contextlib.nullcontext()
