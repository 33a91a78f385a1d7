"""Private parts of Savers, and the names under which they store variables."""

import inspect
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.training import saver as saver_lib

from estimator_harness.compat.tf1 import keras_cells
from estimator_harness.compat.tf_types import Saver, Variable

ResourceVariable: TypeAlias = resource_variable_ops.ResourceVariable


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


def saved_offset(variable: Variable) -> list[int]:
    """Where a part of a partitioned variable starts in the whole, along each axis."""
    part = variable._save_slice_info
    return list(part.var_offset) if part else [0] * (variable.shape.rank or 0)


def checkpoint_keys(prefix: str) -> dict[str, str]:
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
