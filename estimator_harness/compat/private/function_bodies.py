"""The body of a graph's function, with its tensors named as a graph names them."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import function_def_to_graph


def nodes_and_results(graph: tf.Graph, function: Any) -> tuple[list[Any], list[str]]:
    """The NodeDefs of a FunctionDef of `graph`, and the tensors that it returns.

    Each argument is a placeholder of the same name.
    """
    with graph.as_default():
        body, names = function_def_to_graph.function_def_to_graph_def(function)
    results = [names[function.ret[result.name]] for result in function.signature.output_arg]
    return list(body.node), results
