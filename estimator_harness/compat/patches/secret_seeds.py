"""Seeds for the ops that the user has left unseeded, which follow from a secret and stay one.

    with hidden(), given_to_unseeded_ops(derive):
        with stream("training"):
            ...   # build a graph

A graph's seed won't do, because TensorFlow cuts it to 31 bits. So the graph has none, as in stock
Estimator, and each unseeded op gets two numbers of 64 bits in its `seed` and `seed2`.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager import context

from estimator_harness.compat.patches import patching, table

# The attribute of a constant that holds a secret.
_SECRET = "_harness_secret"

_Result = TypeVar("_Result")
_stream: contextvars.ContextVar[Iterator[Any] | None] = contextvars.ContextVar(
    "seed_stream", default=None
)


def is_secret(op_seed: int) -> bool:
    """Whether an op's `seed` is too wide to have come from a seed that the user has set."""
    return abs(op_seed) >= 2**31


def given_to_unseeded_ops(derive: Callable[[Any], int]) -> contextlib.AbstractContextManager[None]:
    """`derive` turns the name of an op's place in its stream into 128 secret bits."""
    eager_ops, other_ops = _places("eager"), _places("other")

    def get_seed(stock: Callable[[Any], Any], op_seed: Any) -> Any:
        is_eager = tf.executing_eagerly()
        graph_seed = context.global_seed() if is_eager else tf.compat.v1.get_default_graph().seed
        if op_seed is not None or graph_seed is not None:
            return stock(op_seed)
        place = next(eager_ops if is_eager else _stream.get() or other_ops)
        high, low = divmod(derive(place), 2**64)
        return high - 2**63, low - 2**63

    return patching.wrapping(table.SECRET_SEEDS, lambda stock: functools.partial(get_seed, stock))


@contextlib.contextmanager
def stream(name: str) -> Iterator[None]:
    """Gives a graph the same seeds each time it is built, whatever was built before it."""
    token = _stream.set(_places(name))
    try:
        yield
    finally:
        _stream.reset(token)


def in_this_stream(function: Callable[[], _Result]) -> Callable[[], _Result]:
    """Wraps a function that another thread will call to build a part of this thread's graph."""
    places = _stream.get()

    def call() -> _Result:
        _stream.set(places)
        return function()

    return call


def _places(name: str) -> Iterator[tuple[str, int]]:
    return zip(itertools.repeat(name), itertools.count())


def constant(value: int) -> tf.Tensor:
    """An int64 constant whose value is left out of every graph that is written."""
    tensor = tf.constant(value, tf.int64)
    _mark(tensor.op)
    return tensor


def _mark(op: tf.Operation) -> None:
    op._set_attr(_SECRET, tf.compat.v1.AttrValue(b=True))


def hidden() -> contextlib.AbstractContextManager[None]:
    """Keeps the secrets out of `Graph.as_graph_def`, which every writer of a graph calls.

    That covers event files, `.meta` files, graph.pbtxt and SavedModels, whoever writes them.
    A session runs the graph itself, and so keeps its seeds.
    """
    wrappers = {"Graph.as_graph_def": _scrubbing, "get_seed": _marking_secrets}
    return patching.wrapping(table.HIDDEN_SEEDS, wrappers)


def _scrubbing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def as_graph_def(graph: tf.Graph, *args: Any, **kwargs: Any) -> Any:
        definition = stock(graph, *args, **kwargs)
        if not graph.building_function:  # A function's definition is imported into a graph.
            scrub(definition)
        return definition

    return as_graph_def


def _marking_secrets(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def seeds_of_dataset(seed: Any) -> Any:
        first, second = stock(seed)
        if not tf.executing_eagerly() and is_secret(int(tf.get_static_value(first) or 0)):
            _mark(first.op)
            _mark(second.op.inputs[2].op)  # `second` picks it, unless both seeds are zero.
        return first, second

    return seeds_of_dataset


def scrub(graph_def: Any) -> None:
    """Sets the secrets in a GraphDef to zero, which to TensorFlow means unseeded."""
    in_functions = (node for function in graph_def.library.function for node in function.node_def)
    for node in itertools.chain(graph_def.node, in_functions):
        if _SECRET in node.attr:
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, tf.int64))
        elif "seed2" in node.attr and is_secret(node.attr["seed"].i):
            node.attr["seed"].i = node.attr["seed2"].i = 0
