"""Finishes a model's `compile`: its optimizer is made anew in each training graph, and wrapped."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat import optimizers as stock
from estimator_harness.distributed import optimizers
from estimator_harness.errors import UsageError
from estimator_harness.keras.tracing import Twins
from estimator_harness.logs import logger
from estimator_harness.precision import policy
from estimator_harness.trial import compiling


class OptimizerRecipe:
    def __init__(self, model: Any, *, user_has_wrapped_one: bool) -> None:
        given, optimizer = compiling.given_optimizer(model), model.optimizer
        compiling.check_optimizer(getattr(optimizer, "optimizer", optimizer))
        layers = [optimizer]
        if stock.is_loss_scale_optimizer(optimizer):
            # Under float16, `compile` adds a default one, which gives way to the policy's scale.
            setting = stock.scale_setting(optimizer)
            is_users = given is optimizer or setting != stock.ScaleSetting()
            if is_users or policy.scale_setting() is None:
                policy.keep_optimizer_scale(setting)
            layers.append(optimizer := optimizer.inner_optimizer)
        if user_has_wrapped_one and not any(map(optimizers.is_wrapped, layers)):
            logger.warning(
                "wrap_optimizer was called, but compile got another, unwrapped optimizer (%s). "
                "That one is wrapped and used; pass the one that you wrapped if you meant it.",
                type(optimizer).__name__,
            )
        _check(optimizer)
        self._optimizer = optimizer
        schedule = stock.schedule_of(optimizer)
        self._custom_objects = {} if schedule is None else {type(schedule).__name__: type(schedule)}
        try:
            self._config = optimizer.get_config()
        except NotImplementedError:
            raise UsageError(
                f"{type(schedule or optimizer).__name__} has no get_config, from which each graph "
                "makes it anew. Give it one that returns its constructor's arguments."
            ) from None

    def make(self, twins: Twins, *, has_tables: bool) -> Any:
        optimizer = self._sparse_sgd() if has_tables else None
        with tf.keras.utils.custom_object_scope(self._custom_objects):
            optimizer = optimizer or type(self._optimizer).from_config(dict(self._config))
        optimizer.iterations = tf.compat.v1.train.get_global_step()
        # What a config leaves out.
        if isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
            optimizer.gradient_transformers = getattr(self._optimizer, "gradient_transformers", [])
        elif optimizer.weight_decay is not None:
            spared = [
                each for each in twins.trainable if not stock.is_decayed(self._optimizer, each)
            ]
            optimizer.exclude_from_weight_decay([twins.of(each) for each in spared])
        return optimizers.wrap(optimizer)

    def _sparse_sgd(self) -> Any:
        """The current SGD sweeps a table even with no momentum, when the legacy one equals it."""
        given, config, current = self._optimizer, self._config, tf.keras.optimizers.SGD
        is_sgd = isinstance(given, current) and type(given).__module__ == current.__module__
        if not is_sgd or config["momentum"] or config["weight_decay"]:
            return None
        clipping = {name: config[name] for name in ("clipnorm", "global_clipnorm", "clipvalue")}
        rate = stock.schedule_of(given) or config["learning_rate"]
        return tf.keras.optimizers.legacy.SGD(rate, **clipping)


def _check(optimizer: Any) -> None:
    if getattr(optimizer, "use_ema", False):
        raise UsageError(
            "use_ema has `fit` swap the weights at its end, which a run that can go on has not. "
            "Turn it off, or keep a tf.train.ExponentialMovingAverage in a model_fn."
        )
    if optimizer.iterations.numpy():
        logger.warning("The optimizer has been used before. Its state is not carried into the run.")
