"""Changes to ops and graphs that TensorFlow has already built."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from estimator_harness.compat.patches import patching


@contextlib.contextmanager
def adding_ops(graph: tf.Graph) -> Iterator[None]:
    """Lets the block add ops to a graph that Estimator has finalized."""
    graph._unsafe_unfinalize()
    try:
        with graph.as_default():
            yield
    finally:
        graph.finalize()


def add_control_input(op: tf.Operation, first: tf.Operation) -> None:
    op._add_control_input(first)


def never_reuse_inputs(op: tf.Operation) -> None:
    """Makes the kernel allocate its first output, and not write it over an input."""
    never = attr_value_pb2.AttrValue.ListValue(i=[-2, 0])  # kNeverForward, for output 0.
    op._set_attr("_forward_input", attr_value_pb2.AttrValue(list=never))


def never_merge_sum(op: tf.Operation) -> None:
    """Marks an addition as one that Grappler has already rewritten."""
    mark = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"
    op._set_attr(mark, attr_value_pb2.AttrValue(b=True))


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def replace_uses(old: tf.Tensor, new: tf.Tensor) -> None:
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                replace_input(consumer, index, new)


def place_on_cpu(op: tf.Operation) -> None:
    op._set_device("/device:CPU:0")


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """Makes new ops on the device of `op`, and in its branch if it is in a v1 `cond`."""
    outer = op.graph._get_control_flow_context()
    op.graph._set_control_flow_context(op._get_control_flow_context())
    try:
        with tf.compat.v1.device(op.device):
            yield
    finally:
        op.graph._set_control_flow_context(outer)


def copy_op(op: tf.Operation, inputs: list[tf.Tensor] | None = None) -> tf.Operation:
    dtypes = [tensor.dtype for tensor in op.outputs]
    return op.graph._create_op_internal(
        op.type, inputs or list(op.inputs), dtypes, attrs=dict(op.node_def.attr)
    )


def alias_tensors(graph: tf.Graph, aliases: dict[str, tf.Tensor]) -> None:
    """Makes a session that is asked to fetch or feed a tensor of these names use another."""
    patching.override(graph, as_graph_element=_finder(graph, aliases))


def aliased(graph: tf.Graph, aliases: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Like `alias_tensors`, but for one block, and for ops too."""
    return patching.overriding(graph, as_graph_element=_finder(graph, aliases))


def _finder(graph: tf.Graph, aliases: dict[str, Any]) -> Callable[..., Any]:
    find = graph.as_graph_element

    def as_graph_element(*args: Any, **kwargs: Any) -> Any:
        element = find(*args, **kwargs)
        return aliases.get(element.name, element)

    return as_graph_element
