"""How TensorFlow hands seeds to random ops, and how to change them in a finished graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import random_seed

from estimator_harness.compat.patches import patching, table

# Datasets that take their seeds as inputs. Other random ops have them as attributes.
SEEDED_DATASETS = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDataset", "SamplingDataset")

_UNSEEDED = "_harness_unseeded"
# How the functions of `interleave`, `flat_map` and the like are named.
_DATASET_FUNCTIONS = ("Dataset_", "tf_data_")


@contextlib.contextmanager
def marking_unseeded_ops() -> Iterator[None]:
    """Marks the new random ops that get no seed from the user, which `is_unseeded` then knows.

    Under a graph's seed, TensorFlow numbers those from 0 in each function, so an op's seeds alone
    don't say whether it was meant to draw like another.
    """
    with (
        patching.wrapping(table.UNSEEDED_OPS, _marking_op),
        patching.wrapping(table.UNSEEDED_DATASETS, _drawing_in_functions),
    ):
        yield


def _marking_op(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def op_seeds(seed: Any) -> Any:
        if not tf.executing_eagerly():
            # A mark may be left over: a one-shot iterator asks for seeds, and makes no random op.
            set_mark = _mark_next_random_op if seed is None else _drop_mark
            set_mark(tf.compat.v1.get_default_graph())
        return stock(seed)

    return op_seeds


def _drawing_in_functions(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def seeds_of_dataset(seed: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        if seed is None and getattr(graph, "name", "").startswith(_DATASET_FUNCTIONS):
            # It is made anew for each element, and a constant would shuffle every file alike.
            return tf.unstack(tf.random.uniform([2], 1, 2**62, tf.int64))
        return stock(seed)

    return seeds_of_dataset


def _mark_next_random_op(graph: tf.Graph) -> None:
    def mark(node: Any) -> Any:
        if "seed2" not in node.attr and not node.op.startswith(SEEDED_DATASETS):
            return None
        _drop_mark(graph)
        return tf.compat.v1.AttrValue(b=True)

    patching.override(graph, _attr_scope_map={**graph._attr_scope_map, _UNSEEDED: mark})


def _drop_mark(graph: tf.Graph) -> None:
    # A new dict, since TensorFlow is iterating over this one when it calls the mark.
    others = {key: value for key, value in graph._attr_scope_map.items() if key != _UNSEEDED}
    patching.override(graph, _attr_scope_map=others)


def is_unseeded(node: Any) -> bool:
    """Whether the user gave this NodeDef no seed. In a graph with none, it then has two zeros."""
    has_zeros = "seed2" in node.attr and not (node.attr["seed"].i or node.attr["seed2"].i)
    return has_zeros or _UNSEEDED in node.attr


def of_dataset(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs that seed one of the `SEEDED_DATASETS`."""
    names = (argument.name for argument in op.op_def.input_arg)
    return [
        given for name, given in zip(names, op.inputs, strict=True) if name in ("seed", "seed2")
    ]


def of_an_unseeded_op(graph: tf.Graph) -> tuple[int, int]:
    """The seeds that one more unseeded op would get in a graph that has no seed."""
    attributes = graph._attr_scope_map
    with graph.as_default():
        first, second = random_seed.get_seed(None)
    patching.override(graph, _attr_scope_map=attributes)  # No op follows, so none must be marked.
    return first or 0, second or 0


def set_attribute(op: tf.Operation, name: str, value: Any) -> None:
    op._set_attr(name, value)


def add_function(graph: tf.Graph, definition: Any) -> None:
    graph._add_function(atomic_function.from_function_def(definition, None))


@contextlib.contextmanager
def global_seed(seed: int | None) -> Iterator[None]:
    """Like `tf.random.set_seed`, but afterwards the caller's draws go on where they were."""
    eager, graph = context.context(), tf.compat.v1.get_default_graph()
    eager_seed, generator, graph_seed = eager._seed, getattr(eager, "_rng", None), graph.seed
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        patching.override(eager, _seed=eager_seed, _rng=generator)
        graph.seed = graph_seed
