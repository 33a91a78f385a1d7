"""The two places through which every symbolic gradient is taken."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gradients_util

from estimator_harness.compat.patching import overriding, overriding_methods

# Takes targets and their weights, and returns the gradient for each source.
Differentiate = Callable[[list[Any], list[Any]], list[Any]]
# Takes the targets, their weights (each may be None), the sources, and the stock computation.
Around = Callable[[list[Any], list[Any], list[Any], Differentiate], list[Any]]

_around: contextvars.ContextVar[Around | None] = contextvars.ContextVar("around", default=None)


@contextlib.contextmanager
def intercepted(around: Around) -> Iterator[None]:
    """Leads `tf.gradients` and `GradientTape.gradient` through `around`, but not its own calls."""
    stock_gradients, stock_tape = gradients_util._GradientsHelper, tf.GradientTape.gradient

    def gradients(ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **kwargs: Any) -> Any:
        def differentiate(targets: list[Any], weights: list[Any]) -> list[Any]:
            return stock_gradients(targets, xs, weights, *args, **kwargs)

        targets = gradients_util._AsList(ys)
        weights = [None] * len(targets) if grad_ys is None else gradients_util._AsList(grad_ys)
        if kwargs.get("src_graph"):  # The body of a branch or a loop, for an outer gradient.
            return differentiate(targets, weights)
        return _call(targets, weights, gradients_util._AsList(xs), differentiate)

    def gradient(
        self: Any, target: Any, sources: Any, output_gradients: Any = None, *args: Any, **kw: Any
    ) -> Any:
        def differentiate(targets: list[Any], weights: list[Any]) -> list[Any]:
            return stock_tape(self, targets, tf.nest.flatten(sources), weights, *args, **kw)

        if target is None or _around.get() is None or tf.executing_eagerly():
            return stock_tape(self, target, sources, output_gradients, *args, **kw)
        targets = tf.nest.flatten(target)
        weights = [None] * len(targets) if output_gradients is None else output_gradients
        found = _call(targets, tf.nest.flatten(weights), tf.nest.flatten(sources), differentiate)
        return tf.nest.pack_sequence_as(sources, found)

    with (
        overriding(gradients_util, _GradientsHelper=gradients),
        overriding_methods(tf.GradientTape, gradient=gradient),
        _using(around),
    ):
        yield


def _call(targets: list[Any], weights: list[Any], sources: list[Any], stock: Differentiate) -> Any:
    around = _around.get()
    with _using(None):
        return around(targets, weights, sources, stock) if around else stock(targets, weights)


@contextlib.contextmanager
def _using(around: Around | None) -> Iterator[None]:
    token = _around.set(around)
    try:
        yield
    finally:
        _around.reset(token)


def copy_with_inputs(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """A copy in the current scope, with no control inputs and no colocation."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    dtypes = [each.dtype for each in op.outputs]
    return op.graph._create_op_internal(op.type, inputs, dtypes, attrs=attributes)
