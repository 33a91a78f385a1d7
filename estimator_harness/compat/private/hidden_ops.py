"""Ops that a session can run, but that the graph does not list and no file gets."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from estimator_harness.compat.patches import patching

_PREFIX = "harness_native"


def new_scope(graph: tf.Graph) -> str:
    """The start of the names of some new hidden ops."""
    with graph.name_scope(None):
        return f"{graph.unique_name(_PREFIX)}/"


def without_scopes(text: str) -> str:
    return re.sub(rf"{_PREFIX}(_\d+)?/", "", text)


def add(graph: tf.Graph, graph_def: Any, inputs: Iterable[tf.Tensor | tf.Operation]) -> None:
    """Adds nodes that use `inputs` by their names, even to a finalized graph.

    `import_graph_def` takes no op as a control input, and refuses a part of a loop.
    """
    graph_def.versions.CopyFrom(graph.graph_def_versions)
    options = c_api_util.ScopedTFImportGraphDefOptions()
    for given in inputs:
        if isinstance(given, tf.Operation):
            c_api.TF_ImportGraphDefOptionsRemapControlDependency(
                options.options, given.name, given._c_op
            )
        else:
            c_api.TF_ImportGraphDefOptionsAddInputMapping(
                options.options, given.op.name, given.value_index, given._as_tf_output()
            )
    _hide(graph)
    was_finalized = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with (
            graph._mutation_lock(),
            graph._c_graph.get() as c_graph,
            c_api_util.tf_buffer(graph_def.SerializeToString()) as buffer,
        ):
            results = c_api.TF_GraphImportGraphDefWithResults(c_graph, buffer, options.options)
            c_api.TF_DeleteImportGraphDefResults(results)
            for c_op in graph.new_operations():
                graph._create_op_from_tf_operation(c_op, compute_device=False)
    finally:
        if was_finalized:
            graph.finalize()


def _hide(graph: tf.Graph) -> None:
    kind = type(graph)

    def get_operations() -> list[tf.Operation]:
        return [op for op in kind.get_operations(graph) if not op.name.startswith(_PREFIX)]

    def as_graph_def(*args: Any, **kwargs: Any) -> Any:
        definition = kind.as_graph_def(graph, *args, **kwargs)
        for index in reversed(range(len(definition.node))):
            if definition.node[index].name.startswith(_PREFIX):
                del definition.node[index]
        return definition

    patching.override(graph, get_operations=get_operations, as_graph_def=as_graph_def)
