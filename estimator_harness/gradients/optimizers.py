"""Thin adapters that lead each family of optimizers into the gradient path.

A wrapped optimizer is the same object, of a subclass with the same name. So it passes the type
checks of canned Estimators, and its slots keep their names in checkpoints.
"""

import contextlib
import functools
import gc
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat import versions
from estimator_harness.compat.patches.patching import override, overriding
from estimator_harness.compat.private import optimizers as stock
from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.errors import UsageError
from estimator_harness.gradients import gradient_path, shards
from estimator_harness.logs import logger


def families() -> tuple[type, type, type]:
    keras = tf.keras.optimizers
    return tf.compat.v1.train.Optimizer, keras.legacy.Optimizer, keras.Optimizer


def _has_own_scale(optimizer: Optimizer) -> bool:
    """Whether a stock loss-scale optimizer is at work: this one, or one around it."""
    path = gradient_path.active_path()
    if path is None:
        return False
    # An inner optimizer has no link to the outer one, except that it is called by it.
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    scaler = next(filter(stock.is_loss_scale_optimizer, (optimizer, *callers)), None)
    if scaler is not None and path.reported_scale is None:
        own, policy = stock.scale_setting(scaler), path.scale_setting()
        if policy not in (None, own):
            logger.warning("The optimizer keeps its own loss scale (%s), not %s.", own, policy)
        with tf.init_scope():
            path.reported_scale = stock.current_scale(scaler)
    return scaler is not None


def scaled(loss: Any, scale: tf.Tensor | None, tape: Any = None) -> Any:
    if scale is None:
        return loss
    if callable(loss):
        return lambda: scaled(loss(), scale)
    with tape or contextlib.nullcontext():
        return tf.cast(loss, scale.dtype) * scale


def _taking(method: Any) -> Any:
    """Adapts a method that returns the pairs of a loss."""

    def take(self: Optimizer, loss: Any, *args: Any, **kwargs: Any) -> Any:
        tape = next((x for x in (*args, *kwargs.values()) if isinstance(x, tf.GradientTape)), None)
        return gradient_path.take(
            lambda scale: method(self, scaled(loss, scale, tape), *args, **kwargs),
            has_own_scale=_has_own_scale(self),
        )

    return take


def _applying(method: Any, around: Callable[..., Any] = lambda _, run, pairs: run(pairs)) -> Any:
    def apply_gradients(
        self: Optimizer, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any
    ) -> Any:
        def run(pairs: gradient_path.Pairs) -> Any:
            with shards.warning_of_sweeps(self, pairs):
                return method(self, pairs, *args, **kwargs)

        path, pairs = gradient_path.active_path(), list(grads_and_vars)
        if path is None:
            return around(self, lambda final: method(self, final, *args, **kwargs), pairs)
        has_own_scale = _has_own_scale(self)
        if path.workers > 1:
            shards.check_update(self, pairs, has_own_scale=has_own_scale)
        return path.apply(lambda final: around(self, run, final), pairs, has_own_scale)

    return apply_gradients


def adapters(base: Any) -> dict[str, Any]:
    """The methods that take the place of those of `base`."""
    v1, legacy_keras, _ = families()

    def get_gradients(self: Optimizer, loss: Any, params: Any) -> Any:
        def pairs(self: Optimizer, loss: Any) -> Any:
            return zip(stock_gradients(self, loss, params), tf.nest.flatten(params), strict=True)

        return [gradient for gradient, _ in _taking(pairs)(self, loss)]

    def minimize(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        updates, apply = [], self.apply_gradients

        def apply_gradients(*args: Any, **kwargs: Any) -> Any:
            updates.append(apply(*args, **kwargs))
            return updates[-1]

        with overriding(self, apply_gradients=apply_gradients):
            result = stock_minimize(self, *args, **kwargs)
        if result is None and updates:
            return updates[0] if len(updates) == 1 else tf.group(updates)
        return result

    def apply_gradients(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return base.apply_gradients(self, *args, **kwargs)

    if issubclass(base, v1):
        # This one's method is patched anew for each graph, so it is looked up at each call.
        is_patched = issubclass(base, tf.compat.v1.train.SyncReplicasOptimizer)
        return {
            "compute_gradients": _taking(base.compute_gradients),
            "apply_gradients": _applying(apply_gradients if is_patched else base.apply_gradients),
        }
    if issubclass(base, legacy_keras):
        stock_gradients = base.get_gradients
        return {
            stock.LEGACY_COMPUTE: _taking(getattr(base, stock.LEGACY_COMPUTE)),
            "get_gradients": get_gradients,
            "apply_gradients": _applying(base.apply_gradients),
        }
    stock_minimize = base.minimize
    return {
        "compute_gradients": _taking(base.compute_gradients),
        "apply_gradients": _applying(base.apply_gradients, stock.apply_in_order),
        "minimize": minimize,  # Keras's own returns nothing.
    }


@functools.cache
def _wrapped_class(base: type) -> type:
    members = {**adapters(base), "__module__": base.__module__, "_is_wrapped_by_harness": True}
    return type(base)(base.__name__, (base,), members)


@contextlib.contextmanager
def wrapping_all() -> Iterator[None]:
    """Wraps each optimizer as it is made, those that canned Estimators choose too."""

    def wrapping(stock_init: Any) -> Any:
        @functools.wraps(stock_init)
        def init(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            stock_init(self, *args, **kwargs)
            wrap(self)

        return init

    with contextlib.ExitStack() as stack:
        for family in families():
            stack.enter_context(overriding(family, __init__=wrapping(vars(family)["__init__"])))
        yield


def wrap_existing() -> None:
    """Wraps the optimizers that exist already, since an Estimator may hold one in any closure."""
    kinds = families()
    for value in gc.get_objects():
        if issubclass(type(value), kinds):  # `isinstance` would wake lazy proxies.
            wrap(value)


def is_optimizer(value: object) -> bool:
    return isinstance(value, families())


def is_wrapped(optimizer: object) -> bool:
    return hasattr(type(optimizer), "_is_wrapped_by_harness")


def refusal(value: object, taker: str) -> UsageError:
    kind = type(value)
    hint = " Keras 3 is not supported." if versions.is_keras3(value) else ""
    return UsageError(
        f"{taker} takes an optimizer of tf.compat.v1.train or tf.keras, but got a "
        f"{kind.__module__}.{kind.__name__}.{hint}"
    )


def wrap(optimizer: Optimizer) -> Optimizer:
    if is_optimizer(optimizer):
        if not is_wrapped(optimizer):
            base: type = type(optimizer)
            override(optimizer, __class__=_wrapped_class(base))
        return optimizer
    if callable(optimizer):  # Canned Estimators take a function that makes one.
        return lambda *args, **kwargs: wrap(optimizer(*args, **kwargs))
    raise refusal(optimizer, "wrap_optimizer")
