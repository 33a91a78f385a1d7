"""Private parts of sessions, and of the settings that a process keeps for them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from estimator_harness.compat.tf_types import Session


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
