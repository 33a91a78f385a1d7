"""A trial that is given as a compiled Keras model and its data."""

import abc
from typing import Any

import tensorflow as tf

from estimator_harness.errors import UsageError
from estimator_harness.keras import data
from estimator_harness.keras.estimator import to_estimator
from estimator_harness.logs import logger
from estimator_harness.trial import compiling
from estimator_harness.trial.base import EstimatorTrial
from estimator_harness.trial.context import TrialContext, wiring_of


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
        compiling.check_model(model, f"The result of {type(self).__name__}.build_model")
        self.__is_built = model.built
        return to_estimator(model, self.__context)

    def build_train_spec(self) -> tf.estimator.TrainSpec:
        wiring = wiring_of(self.__context)

        def input_fn() -> tf.data.Dataset:
            return data.to_dataset(
                self.build_training_data_loader,
                self.__context,
                is_built=self.__is_built,
                repeat=wiring.max_steps is not None,
                shuffle=self.shuffle if wiring.fit_shuffle is None else wiring.fit_shuffle,
            )

        return tf.estimator.TrainSpec(input_fn)

    def build_validation_spec(self) -> tf.estimator.EvalSpec:
        # The default means the whole set, or 100 batches of an endless one; but not to Determined.
        is_determined = bool(wiring_of(self.__context).config.determined)

        def input_fn() -> tf.data.Dataset:
            return data.to_dataset(
                self.build_validation_data_loader,
                self.__context,
                is_built=self.__is_built,
                repeat=False,
                shuffle=False,
            )

        return tf.estimator.EvalSpec(input_fn, steps=None if is_determined else 100)


def _check_callbacks(trial: KerasTrial) -> None:
    for name in ("keras_callbacks", "callbacks"):
        given = getattr(trial, name, None)
        callbacks = tf.nest.flatten((given() if callable(given) else given) or [])
        if not all(isinstance(each, tf.keras.callbacks.TensorBoard) for each in callbacks):
            raise refusal_of_callbacks(f"{type(trial).__name__} has {name}")
        if callbacks:
            logger.warning("The TensorBoard callback is left out: the run writes its own events.")


def refusal_of_callbacks(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, but `fit` is never called. Use the config's early_stopping and checkpoint keys, "
        "a LearningRateSchedule, or an eh.RunHook in build_train_spec."
    )
