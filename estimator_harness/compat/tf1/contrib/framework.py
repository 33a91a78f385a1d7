"""The functions of `tf.contrib.framework` whose successors name their arguments differently."""

from typing import Any

import tensorflow as tf


def get_name_scope() -> str:
    return tf.compat.v1.get_default_graph().get_name_scope()


def init_from_checkpoint(checkpoint_dir: str, assignment_map: Any) -> None:
    tf.compat.v1.train.init_from_checkpoint(checkpoint_dir, assignment_map)


def list_variables(checkpoint_dir: str) -> Any:
    return tf.train.list_variables(checkpoint_dir)


def load_checkpoint(filepattern: str) -> Any:
    return tf.train.load_checkpoint(filepattern)


def load_variable(checkpoint_dir: str, name: str) -> Any:
    return tf.train.load_variable(checkpoint_dir, name)
