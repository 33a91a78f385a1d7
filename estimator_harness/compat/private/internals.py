"""Private parts of TensorFlow's graphs, iterators and seeds that the harness needs."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.core.protobuf import config_pb2, saved_model_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, config, op_def_registry
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.training import saver as saver_lib

from estimator_harness.compat.patches import patching
from estimator_harness.compat.tf1 import keras_cells
from estimator_harness.compat.tf_types import Dataset, Saver, Session, Variable

ResourceVariable: TypeAlias = resource_variable_ops.ResourceVariable

# TensorFlow counts these as writes.
_READ_ONLY = (
    *("IsVariableInitialized", "VarIsInitializedOp"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport"),
)


def has_thread_pools() -> bool:
    """Whether TensorFlow has made the pools that it then keeps for the life of the process."""
    has_run_eagerly = getattr(context.context_safe(), "_initialized", False)
    return bool(has_run_eagerly or session_lib._python_session_create_counter.get_cell().value())


def on_calling_thread() -> Any:
    """RunOptions under which the ops run one after another, and no other thread has to wake."""
    return config_pb2.RunOptions(inter_op_thread_pool=-1)


def fast_callable(
    session: Session, fetches: dict[str, Any], *, is_inline: bool = False
) -> Callable[[], dict[str, Any]]:
    """Like `session.make_callable`, which looks its graph up anew in each call.

    The result holds only those fetches that are single dense tensors; the rest are just run.
    """
    tensors = {name: fetch for name, fetch in fetches.items() if isinstance(fetch, tf.Tensor)}
    others = tf.nest.flatten([fetch for name, fetch in fetches.items() if name not in tensors])
    ops = [fetch if isinstance(fetch, tf.Operation) else fetch.op for fetch in others]
    call = session._make_callable_from_options(
        config_pb2.CallableOptions(
            fetch=[tensor.name for tensor in tensors.values()],
            target=[op.name for op in ops],
            run_options=on_calling_thread() if is_inline else None,
        )
    )
    return lambda: dict(zip(tensors, call(), strict=True))


def takes_new_ops(session: Session) -> bool:
    return not session._config.experimental.optimize_for_static_graph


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


def is_eager_dataset(dataset: Dataset) -> bool:
    return not tf.is_symbolic_tensor(dataset._variant_tensor)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful


def written_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """The resources and reference variables that `op` may change."""
    if op.type.startswith(_READ_ONLY):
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


def is_registered(op_type: str) -> bool:
    """Whether this is a type of op, and not the name of a function that is called."""
    return _function_attributes(op_type) is not None


def input_names(op_type: str) -> list[str]:
    return [argument.name for argument in op_def_registry.get(op_type).input_arg]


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


def op_types_in_saved_model(serialized: bytes) -> set[str]:
    graph = saved_model_pb2.SavedModel.FromString(serialized).meta_graphs[0].graph_def
    bodies = [function.node_def for function in graph.library.function]
    return {node.op for nodes in (graph.node, *bodies) for node in nodes}


def _called_functions(node: Any) -> list[str]:
    return [f.name for f in function_references(node)] if is_registered(node.op) else [node.op]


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


def replace_uses(old: tf.Tensor, new: tf.Tensor) -> None:
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                replace_input(consumer, index, new)


def place_on_cpu(op: tf.Operation) -> None:
    op._set_device("/device:CPU:0")


def iterator_handle(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource


def is_stock_saver(saver: Saver) -> bool:
    builders = saver_lib.BaseSaverBuilder, saver_lib.BulkSaverBuilder
    has_stock_save = inspect.getattr_static(saver, "save") is vars(saver_lib.Saver)["save"]
    return has_stock_save and type(saver._builder) in builders


def retention_of(saver: Saver) -> tuple[int | None, float | None]:
    """A Saver's `max_to_keep` and `keep_checkpoint_every_n_hours`, even before it is built."""
    if definition := saver.saver_def:
        return definition.max_to_keep, definition.keep_checkpoint_every_n_hours
    return saver._max_to_keep, saver._keep_checkpoint_every_n_hours


def saved_name(variable: Variable) -> str:
    """The variable's name in a checkpoint, which the parts of a partitioned one share."""
    part = variable._save_slice_info
    return part.full_name if part else variable.op.name


def saved_shape(variable: Variable) -> list[int] | None:
    if variable._save_slice_info:
        return list(variable._save_slice_info.full_shape)
    return variable.shape.as_list() if variable.shape.is_fully_defined() else None


def object_checkpoint_keys(prefix: str) -> dict[str, str]:
    """Maps variables' names to keys, where the checkpoint has them under other keys.

    It does if it was saved by object, as Keras's are, or if it has TensorFlow 2's names for the
    recurrent layers that TensorFlow 1 mode has built in the default graph.
    """
    try:
        return saver_lib.object_graph_key_mapping(prefix)
    except tf.errors.NotFoundError:
        longer = keras_cells.longer_names()
    saved = tf.train.load_checkpoint(prefix) if longer else None
    return {name: key for name, key in longer.items() if saved and saved.has_tensor(key)}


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


@contextlib.contextmanager
def keras_seeds_from(source: random.Random | None) -> Iterator[None]:
    """Makes Keras draw the seeds of its initialisers from `source`, or from `random` if None."""
    previous = keras_seed_source()
    set_keras_seed_source(source)
    try:
        yield
    finally:
        set_keras_seed_source(previous)


def keras_seed_source() -> random.Random | None:
    return getattr(_keras_backend()._SEED_GENERATOR, "generator", None)


def set_keras_seed_source(source: random.Random | None) -> None:
    _keras_backend()._SEED_GENERATOR.generator = source


@contextlib.contextmanager
def fresh_keras_names() -> Iterator[None]:
    """Layers get the names that a new process would give them, and afterwards count on."""
    backend = _keras_backend()
    counts, observed = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS), set(backend.OBSERVED_NAMES)
    backend.reset_uids()
    try:
        yield
    finally:
        backend.reset_uids()
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(counts)
        backend.OBSERVED_NAMES.update(observed)


def _keras_backend() -> Any:
    return sys.modules[tf.keras.backend.get_uid.__module__]
