"""The private calls with which a graph's ops are copied, and put into loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util, while_v2


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    *,
    name: str,
    attributes: Mapping[str, Any],
    original: tf.Operation,
) -> tf.Operation:
    """A copy in the current graph, with some attributes replaced.

    If the copy fails, TensorFlow's message shows where `original` was built.
    """
    graph = tf.compat.v1.get_default_graph()
    # A colocation names an op that the copy does not need, and its shapes may be others.
    dropped = ("_class", "_output_shapes")
    kept = {key: value for key, value in op.node_def.attr.items() if key not in dropped}
    with graph._original_op(original), tf.compat.v1.device(op.device or original.device):
        return graph._create_op_internal(
            op.type,
            list(inputs),
            [output.dtype for output in op.outputs],
            input_types=op._input_types,
            name=name,
            attrs={**kept, **attributes},
        )


def describe_like(tensor: tf.Tensor, model: tf.Tensor) -> tf.Tensor:
    """Tells shape inference what a resource or a list holds, as it knows for `model`."""
    if model.dtype in (tf.resource, tf.variant):
        handle_data_util.copy_handle_data(model, tensor)
    return tensor


def functional_while(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    values: Sequence[tf.Tensor],
    shapes: Sequence[tf.TensorShape],
) -> list[tf.Tensor]:
    """A loop whose body is a function, even in a graph with TensorFlow 1's control flow.

    One turn runs at a time. The body may hold loops and branches of either kind, and must change
    no variable.
    """
    results = while_v2.while_loop(
        condition, body, list(values), list(shapes), parallel_iterations=1, back_prop=False
    )
    loop = results[0].op
    while not loop.type.endswith("While"):
        loop = loop.inputs[0].op
    value = tf.compat.v1.AttrValue
    handles = [index for index, given in enumerate(loop.inputs) if given.dtype == tf.resource]
    loop._set_attr("_read_only_resource_inputs", value(list=value.ListValue(i=handles)))
    return list(results)
