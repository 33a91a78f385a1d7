"""A second copy of part of a graph, on other inputs."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from estimator_harness.graphs import ancestry


def copy_on(
    results: Sequence[tf.Tensor], inputs: Mapping[tf.Operation, tf.Tensor]
) -> list[tf.Tensor]:
    """Copies the ops between `inputs` and `results`, with constants for those inputs.

    Feeding the values would not do: TensorFlow may still run what lies behind a fed tensor.
    """
    ops = ancestry.ancestors((each.op for each in results), stop_at=inputs)
    ops |= {tensor.op for op in ops - inputs.keys() for tensor in op.inputs}  # The bookkeeping.
    definition = tf.compat.v1.GraphDef()
    for op in ancestry.in_order(ops):
        if op in inputs:
            node = definition.node.add(name=op.name, op="Const")
            node.attr["dtype"].type = inputs[op].dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(inputs[op].op.get_attr("value"))
        else:
            definition.node.append(op.node_def)
            definition.node[-1].attr.pop("_class", None)
    names = [each.name for each in results]
    return tf.graph_util.import_graph_def(definition, return_elements=names, name="copy")
