"""Starts a Dataset's iterator anew, in a session that has run it before."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import sessions
from estimator_harness.compat.tf_types import Session
from estimator_harness.graphs import ancestry, file_reads


def starter(
    session: Session, initializer: tf.Operation, feeds: Sequence[tf.Tensor] = ()
) -> Callable[..., Any]:
    """Returns a function that takes the values of `feeds`, and starts on the files as they are."""
    paths = file_reads.constant_paths(ancestry.ancestors([initializer]))
    start = sessions.fed_callable(session, initializer, [*paths, *feeds])
    return functools.partial(start, *map(tf.get_static_value, paths))
