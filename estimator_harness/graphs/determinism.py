"""Changes the ops whose kernels refuse to run under op determinism, so that they do run."""

import time

import numpy as np
import tensorflow as tf

from estimator_harness.compat.private import graph_edits
from estimator_harness.graphs import ancestry

# Their GPU kernels refuse, and their CPU kernels are deterministic.
_CPU_ONLY = frozenset(
    {
        *("ScatterAdd", "ScatterSub", "ScatterMul", "ScatterDiv", "ScatterMin", "ScatterMax"),
        *("ScatterUpdate", "Bincount", "DenseBincount", "SparseTensorDenseMatMul"),
        *("AdjustContrast", "AdjustContrastv2", "ResizeNearestNeighborGrad"),
        *("CropAndResizeGradBoxes", "CropAndResizeGradImage", "MaxPoolGradWithArgmax"),
        *("Dilation2DBackpropFilter", "Dilation2DBackpropInput", "DebugNumericSummaryV2"),
        *("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient"),
        *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    }
)


def make_runnable(graph: tf.Graph) -> None:
    """Changes a graph that is finished, and has no session yet."""
    _replace_clocks(graph)
    if tf.config.get_visible_devices("GPU"):
        move_off_the_gpu(graph)


def _replace_clocks(graph: tf.Graph) -> None:
    for op in [op for op in graph.get_operations() if op.type == "Timestamp"]:
        with graph_edits.beside(op), tf.control_dependencies(op.control_inputs):
            now = tf.numpy_function(lambda: np.float64(time.time()), [], tf.float64)
        now.set_shape([])
        graph_edits.replace_uses(op.outputs[0], now)
        graph_edits.alias_tensors(graph, {op.outputs[0].name: now})


def move_off_the_gpu(graph: tf.Graph) -> None:
    """Places the refused ops on the CPU, with their reference variables and whole functions."""
    for op in filter(_is_refused_on_a_gpu, graph.get_operations()):
        variables = [tensor.op for tensor in op.inputs if tensor.dtype != tensor.dtype.base_dtype]
        for moved in (op, *variables):
            graph_edits.place_on_cpu(moved)


def _is_refused_on_a_gpu(op: tf.Operation) -> bool:
    if op.type.startswith("FusedBatchNormGrad"):
        return not op.get_attr("is_training")
    if op.type == "Svd":
        shape = op.inputs[0].shape
        return shape.rank is None or shape.as_list()[-1] in (1, None)
    return not _CPU_ONLY.isdisjoint(ancestry.op_types([op]))
