"""What TensorFlow knows about an op: its state, its inputs, its functions and its place."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry

# Ops that hand a variable on, into or out of v1 control flow.
RELAYS = frozenset({"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"})
# TensorFlow counts these as writes.
_READ_ONLY = (
    *("IsVariableInitialized", "VarIsInitializedOp"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport"),
)


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful


def written_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """The resources and reference variables that `op` may change."""
    if op.type.startswith(_READ_ONLY):
        return []
    if not _may_take_state(op.type):
        return []
    references = [
        tensor
        for tensor, dtype in zip(op.inputs, op._input_types, strict=True)
        if dtype._is_ref_dtype
    ]
    if all(tensor.dtype != tf.resource for tensor in op.inputs):
        return references
    return [*references, *auto_control_deps_utils.get_read_write_resource_inputs(op)[1]]


@functools.cache
def _may_take_state(op_type: str) -> bool:
    """Most ops take numbers alone, and looking at each one's inputs is slow."""
    definition, resource = op_def_registry.get(op_type), tf.resource.as_datatype_enum
    if definition is None:
        return True
    allowed = {attr.name: attr.allowed_values.list.type for attr in definition.attr}
    return any(
        given.is_ref
        or resource
        in (allowed.get(given.type_attr or given.type_list_attr, [given.type]) or [resource])
        for given in definition.input_arg
    )


@functools.cache
def _function_attributes(op_type: str) -> tuple[str, ...] | None:
    definition = op_def_registry.get(op_type)
    if definition is None:
        return None
    return tuple(attr.name for attr in definition.attr if "func" in attr.type)


def is_registered(op_type: str) -> bool:
    """Whether this is a type of op, and not the name of a function that is called."""
    return _function_attributes(op_type) is not None


def input_names(op_type: str) -> list[str]:
    return [argument.name for argument in op_def_registry.get(op_type).input_arg]


def input_type_attributes(op_type: str) -> list[str]:
    """For each input, the attribute that gives its type, or "" if the type is fixed."""
    return [argument.type_attr for argument in op_def_registry.get(op_type).input_arg]


def function_definition(graph: tf.Graph, name: str) -> Any:
    function = graph._get_function(name)
    return None if function is None else function.cached_definition


def function_references(node: Any) -> list[Any]:
    """The parts of a NodeDef's attributes that name a function."""
    values = [node.attr[name] for name in _function_attributes(node.op) or () if name in node.attr]
    return [func for value in values for func in (value.func, *value.list.func) if func.name]


def nodes_in_functions(op: tf.Operation) -> list[Any]:
    """The NodeDefs of all functions that `op` calls, however deeply."""
    # Checked first because a node_def is a copy, and a constant's may be the whole data set.
    if _function_attributes(op.type) == ():
        return []
    nodes: list[Any] = []
    visited: set[str] = set()
    pending = _called_functions(op.node_def)
    while pending:
        name = pending.pop()
        function = None if name in visited else function_definition(op.graph, name)
        visited.add(name)
        for node in function.node_def if function is not None else ():
            nodes.append(node)
            pending += _called_functions(node)
    return nodes


def _called_functions(node: Any) -> list[str]:
    return [f.name for f in function_references(node)] if is_registered(node.op) else [node.op]


def op_types_in_saved_model(serialized: bytes) -> set[str]:
    graph = saved_model_pb2.SavedModel.FromString(serialized).meta_graphs[0].graph_def
    bodies = [function.node_def for function in graph.library.function]
    return {node.op for nodes in (graph.node, *bodies) for node in nodes}


def is_in_control_flow() -> bool:
    """Whether new ops would land in a branch, a loop or a function."""
    graph = tf.compat.v1.get_default_graph()
    return graph.building_function or graph._get_control_flow_context() is not None


def is_in_v1_loop(op: tf.Operation) -> bool:
    context = op._get_control_flow_context()
    if context is not None and context.GetWhileContext() is not None:
        return True
    # An imported graph has no contexts.
    return any(name.endswith("Enter") for name in relays_of_state(op))


def relays_of_state(op: tf.Operation) -> set[str]:
    """The types of the ops that hand `op` its variables."""
    found = set()
    for tensor in op.inputs:
        is_state = tensor.dtype == tf.resource or tensor.dtype._is_ref_dtype
        while is_state and tensor.op.type in RELAYS:
            found.add(tensor.op.type)
            tensor = tensor.op.inputs[0]
    return found
