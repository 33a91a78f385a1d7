"""A trial that is given as a compiled Keras model and its data."""

import abc
from typing import Any

import tensorflow as tf

from estimator_harness.api import determined, keras_compile
from estimator_harness.api.context import TrialContext, setup_of
from estimator_harness.api.setup import active_input_call
from estimator_harness.api.trial import EstimatorTrial
from estimator_harness.errors import UsageError
from estimator_harness.keras import data
from estimator_harness.keras.estimator import to_estimator
from estimator_harness.logs import logger


class KerasTrial(EstimatorTrial):
    """The loaders return a Dataset of batches, a Sequence, or arrays as `(x, y[, weights])`."""

    # Whether training arrays, or the batches of a Sequence, come in a new order each epoch.
    shuffle: bool = False

    def __new__(cls, context: TrialContext, *args: Any, **kwargs: Any) -> "KerasTrial":
        trial = super().__new__(cls)
        trial.__context = context  # A subclass's __init__ need not call ours.
        return trial

    __context: TrialContext
    __is_built = False

    @abc.abstractmethod
    def build_model(self) -> tf.keras.Model: ...

    @abc.abstractmethod
    def build_training_data_loader(self) -> Any: ...

    @abc.abstractmethod
    def build_validation_data_loader(self) -> Any: ...

    def build_estimator(self) -> tf.estimator.Estimator:
        _check_callbacks(self)
        model = self.build_model()
        keras_compile.check_model(model, f"The result of {type(self).__name__}.build_model")
        self.__is_built = model.built
        return to_estimator(model, self.__context)

    def build_train_spec(self) -> tf.estimator.TrainSpec:
        calls = setup_of(self.__context).calls

        def input_fn() -> tf.data.Dataset:
            call = active_input_call()
            return data.to_dataset(
                self.build_training_data_loader,
                self.__context,
                is_built=self.__is_built,
                repeat=call is not None and call.is_repeated,
                shuffle=self.shuffle if calls.fit_shuffle is None else calls.fit_shuffle,
            )

        return tf.estimator.TrainSpec(input_fn)

    def build_validation_spec(self) -> tf.estimator.EvalSpec:
        def input_fn() -> tf.data.Dataset:
            return data.to_dataset(
                self.build_validation_data_loader,
                self.__context,
                is_built=self.__is_built,
                repeat=False,
                shuffle=False,
            )

        return tf.estimator.EvalSpec(
            input_fn, steps=determined.keras_validation_steps(setup_of(self.__context).config)
        )


def _check_callbacks(trial: KerasTrial) -> None:
    for name in ("keras_callbacks", "callbacks"):
        given = getattr(trial, name, None)
        callbacks = tf.nest.flatten((given() if callable(given) else given) or [])
        if not all(isinstance(callback, tf.keras.callbacks.TensorBoard) for callback in callbacks):
            raise refusal_of_callbacks(f"{type(trial).__name__} has {name}")
        if callbacks:
            logger.warning("The TensorBoard callback is left out: the run writes its own events.")


def refusal_of_callbacks(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, but `fit` is never called. Use the config's early_stopping and checkpoint keys, "
        "a LearningRateSchedule, or an eh.RunHook in build_train_spec."
    )
