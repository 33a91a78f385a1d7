"""Gives the weights of Keras's recurrent layers the names that they had in TensorFlow 1.15.

Keras has since put the cell's name into them: `lstm/kernel` became `lstm/lstm_cell/kernel`.
A checkpoint that has the longer names, as TensorFlow 2 writes them, is still restored.
"""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import wrapt

from estimator_harness.compat import versions
from estimator_harness.compat.restore.module_view import ModuleView
from estimator_harness.compat.tf_types import Saver, Session

v1 = tf.compat.v1
# For each graph, the name that TensorFlow 2 would have given to each weight of a cell.
_longer_names: weakref.WeakKeyDictionary[tf.Graph, dict[str, str]] = weakref.WeakKeyDictionary()


def restore_names() -> None:
    # Keras 3 has modules of the same names, which must stay as they are.
    package = "keras" if versions.has_estimator(tf.__version__) else "tf_keras"
    for module in ("base_rnn", "stacked_rnn_cells"):
        wrapt.register_post_import_hook(_drop_scopes, f"{package}.src.layers.rnn.{module}")
    wrapt.wrap_function_wrapper(v1.train.Saver, "restore", _restore_either_names)


def longer_names(graph: tf.Graph | None = None) -> dict[str, str]:
    """TensorFlow 2's name for each variable that has a shorter one. Empty outside the mode."""
    graph = graph or v1.get_default_graph()
    longer = _longer_names.get(graph)
    if not longer:
        return {}
    # The name of a slot has that of its weight in it.
    pattern = re.compile(f"(?<![^/])({'|'.join(map(re.escape, longer))})(?![^/])")
    names = (variable.op.name for variable in graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES))
    return {
        name: pattern.sub(lambda found: longer[found[0]], name)
        for name in names
        if pattern.search(name)
    }


def _drop_scopes(module: Any) -> None:
    """These modules open a name scope only around the building of a cell."""
    module.backend = ModuleView(module.backend.__name__, module.backend)
    module.backend.name_scope = _noting_longer_names


@contextlib.contextmanager
def _noting_longer_names(cell_name: str) -> Iterator[None]:
    graph = v1.get_default_graph()
    scope, count = f"{graph.get_name_scope()}/".lstrip("/"), len(v1.global_variables())
    yield
    names = _longer_names.setdefault(graph, {})
    for name in (variable.op.name for variable in v1.global_variables()[count:]):
        # Stacked cells now share a scope, which numbers their weights.
        inner = names.get(name, re.sub(r"_\d+$", "", name)).removeprefix(scope)
        names[name] = f"{scope}{cell_name}/{inner}"


def _restore_either_names(restore: Any, saver: Saver, args: Any, kwargs: Any) -> None:
    try:
        restore(*args, **kwargs)
    except tf.errors.NotFoundError:
        if not _restore_longer_names(saver, *args, **kwargs):
            raise


def _restore_longer_names(saver: Saver, sess: Session, save_path: str) -> bool:
    """Feeds the Saver's ops the longer names. Returns False if the checkpoint lacks those too."""
    longer = sess and longer_names(sess.graph)
    if not longer:
        return False
    saved = tf.train.load_checkpoint(save_path)
    restore_op = sess.graph.as_graph_element(saver.saver_def.restore_op_name)
    feeds: dict[Any, Any] = {saver.saver_def.filename_tensor_name: save_path}
    for wanted in _lists_of_names(restore_op):
        # Not get_static_value, after which the tensor could no longer be fed.
        names = (saved_name.decode() for saved_name in tf.make_ndarray(wanted.op.get_attr("value")))
        feeds[wanted] = [longer.get(name, name) for name in names]
        if not all(map(saved.has_tensor, feeds[wanted])):
            return False
    sess.run(restore_op, feeds)
    return True


def _lists_of_names(restore_op: tf.Operation) -> list[tf.Tensor]:
    pending, seen = [restore_op], {restore_op}
    while pending:
        op = pending.pop()
        before = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen
        seen |= before
        pending += before
    return [op.inputs[1] for op in seen if op.type == "RestoreV2"]
