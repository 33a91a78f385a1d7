"""Thin adapters that lead each family of optimizers into the gradient path.

A wrapped optimizer is the same object, of a subclass with the same name. So it passes the type
checks of canned Estimators, and its slots keep their names in checkpoints. Outside a training
graph, or with nothing to reduce, it behaves as it did.
"""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_harness.distributed.gradients import active_path
from estimator_harness.errors import UsageError

_Pairs = Iterable[tuple[Any, Any]]


def _reduced(pairs: _Pairs, *, late: bool = False) -> _Pairs:
    path = active_path()
    if path is None:
        return pairs
    pairs = list(pairs)
    gradients = path.reduce([gradient for gradient, _ in pairs], late=late)
    return [(gradient, variable) for gradient, (_, variable) in zip(gradients, pairs, strict=True)]


def _returning_pairs(method: Any) -> Any:
    return functools.wraps(method)(lambda *args, **kwargs: _reduced(method(*args, **kwargs)))


def _applying(method: Any) -> Any:
    def apply_gradients(self: Any, grads_and_vars: _Pairs, *args: Any, **kwargs: Any) -> Any:
        return method(self, _reduced(grads_and_vars, late=True), *args, **kwargs)

    return apply_gradients


def _adapt_v1(base: Any) -> dict[str, Any]:
    return {
        "compute_gradients": _returning_pairs(base.compute_gradients),
        "apply_gradients": _applying(base.apply_gradients),
    }


def _adapt_legacy_keras(base: Any) -> dict[str, Any]:
    def get_gradients(self: Any, loss: Any, params: Any) -> Any:
        gradients, path = base.get_gradients(self, loss, params), active_path()
        return path.reduce(gradients) if path else gradients

    return {
        "_compute_gradients": _returning_pairs(base._compute_gradients),
        "get_gradients": get_gradients,
        "apply_gradients": _applying(base.apply_gradients),
    }


def _adapt_current_keras(base: Any) -> dict[str, Any]:
    def apply_in_order(self: Any, pairs: _Pairs, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return base.apply_gradients(self, pairs, *args, **kwargs)
        # These optimizers count on a tf.function to run their updates, and in order. In a plain
        # graph, the op that they return would do no more than count the step.
        pairs = list(pairs)
        with tf.init_scope(), tf.name_scope(self.name):
            self.build([variable for _, variable in pairs])

        def apply() -> tf.Tensor:
            base.apply_gradients(self, pairs, *args, **kwargs)
            return tf.identity(self.iterations)

        return tf.function(apply, autograph=False)()

    def minimize(self: Any, loss: Any, var_list: Any, tape: Any = None) -> Any:
        return self.apply_gradients(self.compute_gradients(loss, var_list, tape))

    return {
        "compute_gradients": _returning_pairs(base.compute_gradients),
        "apply_gradients": _applying(apply_in_order),
        "minimize": minimize,
    }


def _adapt(base: Any) -> dict[str, Any]:
    if issubclass(base, tf.compat.v1.train.Optimizer):
        return _adapt_v1(base)
    is_legacy = issubclass(base, tf.keras.optimizers.legacy.Optimizer)
    return _adapt_legacy_keras(base) if is_legacy else _adapt_current_keras(base)


@functools.cache
def _wrapped_class(base: type) -> type:
    members = {**_adapt(base), "__module__": base.__module__, "_is_wrapped_by_harness": True}
    return type(base)(base.__name__, (base,), members)


def is_optimizer(value: object) -> bool:
    keras = tf.keras.optimizers
    return isinstance(
        value, tf.compat.v1.train.Optimizer | keras.legacy.Optimizer | keras.Optimizer
    )


def is_wrapped(optimizer: object) -> bool:
    return hasattr(type(optimizer), "_is_wrapped_by_harness")


def wrap(optimizer: Any) -> Any:
    if is_optimizer(optimizer):
        if not is_wrapped(optimizer):
            base: type = type(optimizer)
            object.__setattr__(optimizer, "__class__", _wrapped_class(base))
        return optimizer
    if callable(optimizer):  # Canned Estimators take a function that makes one.
        return lambda *args, **kwargs: wrap(optimizer(*args, **kwargs))
    kind = type(optimizer)
    hint = " Keras 3 is not supported." if kind.__module__.startswith("keras.src") else ""
    raise UsageError(
        "wrap_optimizer takes an optimizer of tf.compat.v1.train or tf.keras, or a function that "
        f"returns one, but got a {kind.__module__}.{kind.__name__}.{hint}"
    )
