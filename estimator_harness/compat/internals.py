"""Private parts of TensorFlow's graphs, iterators and seeds that the harness needs."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, config, op_def_registry
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.training import saver as saver_lib

ResourceVariable = resource_variable_ops.ResourceVariable


def has_thread_pools() -> bool:
    """Whether TensorFlow has made the pools that it then keeps for the life of the process."""
    has_run_eagerly = getattr(context.context_safe(), "_initialized", False)
    return bool(has_run_eagerly or session_lib._python_session_create_counter.get_cell().value())


def fast_callable(session: Any, fetches: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Like `session.make_callable`, which looks its graph up anew in each call.

    The result holds only those fetches that are single dense tensors; the rest are just run.
    """
    tensors = {name: each for name, each in fetches.items() if isinstance(each, tf.Tensor)}
    others = tf.nest.flatten([each for name, each in fetches.items() if name not in tensors])
    ops = [each if isinstance(each, tf.Operation) else each.op for each in others]
    call = session._make_callable_from_options(
        config_pb2.CallableOptions(
            fetch=[each.name for each in tensors.values()], target=[op.name for op in ops]
        )
    )
    return lambda: dict(zip(tensors, call(), strict=True))


def add_control_input(op: tf.Operation, first: tf.Operation) -> None:
    op._add_control_input(first)


def is_eager_dataset(dataset: Any) -> bool:
    return not tf.is_symbolic_tensor(dataset._variant_tensor)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful


def written_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """The resources and reference variables that `op` may change."""
    if op.type in ("IsVariableInitialized", "VarIsInitializedOp"):
        return []
    references = [
        tensor
        for tensor, dtype in zip(op.inputs, op._input_types, strict=True)
        if dtype._is_ref_dtype
    ]
    if all(tensor.dtype != tf.resource for tensor in op.inputs):
        return references
    return [*references, *auto_control_deps_utils.get_read_write_resource_inputs(op)[1]]


def is_in_control_flow() -> bool:
    """Whether new ops would land in a branch, a loop or a function."""
    graph = tf.compat.v1.get_default_graph()
    return graph.building_function or graph._get_control_flow_context() is not None


def is_in_v1_loop(op: tf.Operation) -> bool:
    context = op._get_control_flow_context()
    return context is not None and context.GetWhileContext() is not None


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


@functools.cache
def _function_attributes(op_type: str) -> tuple[str, ...] | None:
    definition = op_def_registry.get(op_type)
    if definition is None:
        return None
    return tuple(attr.name for attr in definition.attr if "func" in attr.type)


def op_types_in_functions(op: tf.Operation) -> set[str]:
    """The types of all ops in the functions that `op` calls, however deeply."""
    # Checked first because a node_def is a copy, and a constant's may be the whole data set.
    if _function_attributes(op.type) == ():
        return set()
    types: set[str] = set()
    visited: set[str] = set()
    pending = _called_functions(op.node_def)
    while pending:
        name = pending.pop()
        function = None if name in visited else op.graph._get_function(name)
        visited.add(name)
        if function is not None:
            for node in function.cached_definition.node_def:
                types.add(node.op)
                pending += _called_functions(node)
    return types


def _called_functions(node: Any) -> list[str]:
    attributes = _function_attributes(node.op)
    if attributes is None:  # Not a registered op, so a function called by its name.
        return [node.op]
    values = [node.attr[name] for name in attributes]
    return [func.name for value in values for func in (value.func, *value.list.func) if func.name]


def iterator_handle(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource


def saved_name(variable: Any) -> str:
    """The variable's name in a checkpoint, which the parts of a partitioned one share."""
    part = variable._save_slice_info
    return part.full_name if part else variable.op.name


def saved_shape(variable: Any) -> list[int] | None:
    if variable._save_slice_info:
        return list(variable._save_slice_info.full_shape)
    return variable.shape.as_list() if variable.shape.is_fully_defined() else None


def object_checkpoint_keys(prefix: str) -> dict[str, str]:
    """Variable names to keys, for a checkpoint that was saved by object, as Keras models are."""
    try:
        return saver_lib.object_graph_key_mapping(prefix)
    except tf.errors.NotFoundError:
        return {}


@contextlib.contextmanager
def op_determinism(enabled: bool) -> Iterator[None]:
    """Turns op determinism on if asked to, and puts the process's setting back afterwards."""
    was_enabled = config.is_op_determinism_enabled()
    if enabled:
        config.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


def set_keras_seed_source(source: random.Random | None) -> None:
    """Has Keras draw the seeds of its initialisers from `source`, or from `random` if None."""
    backend = sys.modules[tf.keras.backend.get_uid.__module__]
    backend._SEED_GENERATOR.generator = source


@contextlib.contextmanager
def keras_seeds_from(source: random.Random) -> Iterator[None]:
    backend = sys.modules[tf.keras.backend.get_uid.__module__]
    previous = getattr(backend._SEED_GENERATOR, "generator", None)
    set_keras_seed_source(source)
    try:
        yield
    finally:
        set_keras_seed_source(previous)
