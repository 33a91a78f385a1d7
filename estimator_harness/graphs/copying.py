"""A second copy of part of a graph, on other inputs."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.graphs import ancestry

_copies = itertools.count()


def needed_ops(
    roots: Iterable[tf.Operation], is_boundary: Callable[[tf.Operation], bool]
) -> list[tf.Operation]:
    """The ops that run for `roots`, short of the boundary, in the same order in every process."""
    found: dict[tf.Operation, None] = {}
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op not in found and not is_boundary(op):
            found[op] = None
            pending += (*(tensor.op for tensor in op.inputs), *ancestry.control_inputs(op))
    return list(found)


def inputs_of(ops: Collection[tf.Operation]) -> tuple[list[tf.Tensor], list[tf.Operation]]:
    """The tensors and the control inputs that `ops` take from other ops."""
    inside = set(ops)
    tensors = (tensor for op in ops for tensor in op.inputs if tensor.op not in inside)
    controls = (other for op in ops for other in ancestry.control_inputs(op) if other not in inside)
    return list({id(tensor): tensor for tensor in tensors}.values()), list(dict.fromkeys(controls))


def copy_ops(
    ops: Collection[tf.Operation],
    results: Sequence[tf.Tensor | tf.Operation],
    replace: Callable[[tf.Tensor], tf.Tensor],
    *,
    name: str,
    edit: Callable[[tf.Operation, tf.compat.v1.NodeDef], None] = lambda op, node: None,
) -> list[Any]:
    """Copies `ops` into the current graph, and returns the copies of `results`.

    Args:
        replace: Gives the tensor to use for one that comes from another op. Control inputs from
            other ops are left out.
        edit: May change an op's NodeDef.
    """
    inside = set(ops)
    number = next(_copies)
    outer = {id(tensor): tensor for tensor in inputs_of(ops)[0]}
    for result in results:
        if isinstance(result, tf.Tensor) and result.op not in inside:
            outer[id(result)] = result
    names = {key: f"harness_input_{index}" for index, key in enumerate(outer)}
    graph = next(iter(results)).graph
    definition = tf.compat.v1.GraphDef(versions=graph.graph_def_versions)
    for key, tensor in outer.items():
        node = definition.node.add(name=names[key], op="Placeholder")
        node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
    for op in ops:
        definition.node.append(op.node_def)
        node = definition.node[-1]
        node.input[:] = [names.get(id(tensor), tensor.name) for tensor in op.inputs]
        node.input.extend(f"^{control.name}" for control in op.control_inputs if control in inside)
        node.attr.pop("_class", None)
        if "frame_name" in node.attr:  # Otherwise the two loops would be taken for one.
            node.attr["frame_name"].s += f"/copy_{number}".encode()
        edit(op, node)
    return tf.graph_util.import_graph_def(
        definition,
        input_map={f"{names[key]}:0": replace(tensor) for key, tensor in outer.items()},
        return_elements=[
            f"{names[id(result)]}:0" if id(result) in names else result.name for result in results
        ],
        name=name,
    )


def copy_on(
    results: Sequence[tf.Tensor], inputs: Mapping[tf.Operation, tf.Tensor]
) -> list[tf.Tensor]:
    """Copies the ops between `inputs` and `results`, with constants for those inputs.

    Feeding the values would not do: TensorFlow may still run what lies behind a fed tensor.
    """
    ops = ancestry.in_order(needed_ops((result.op for result in results), inputs.__contains__))
    return copy_ops(ops, results, lambda tensor: inputs[tensor.op], name="copy")
