"""Private parts of sessions, and of the settings that a process keeps for them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from estimator_harness.compat.patches import patching
from estimator_harness.compat.tf_types import Session


def has_thread_pools() -> bool:
    """Whether TensorFlow has made the pools that it then keeps for the life of the process."""
    has_run_eagerly = getattr(context.context_safe(), "_initialized", False)
    return bool(has_run_eagerly or session_lib._python_session_create_counter.get_cell().value())


def stop_eager_threads_spinning() -> None:
    """The eager context usually makes the pool that all sessions share, with its own config."""
    eager = context.context()
    if not eager._initialized and eager._config is None:
        quiet = config_pb2.ConfigProto(experimental={"disable_thread_spinning": True})
        patching.override(eager, _config=quiet)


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


def fed_callable(
    session: Session, target: tf.Operation, feeds: Sequence[tf.Tensor], *, is_inline: bool = False
) -> Callable[..., object]:
    """Returns a function that runs an op. It takes the feeds' values as a session returns them."""
    options = config_pb2.CallableOptions(
        target=[target.name],
        feed=[feed.name for feed in feeds],
        run_options=on_calling_thread() if is_inline else None,
    )
    call = session._make_callable_from_options(options)
    types = [feed.dtype.as_numpy_dtype for feed in feeds]
    return lambda *values: call(*map(np.asarray, values, types))


def takes_new_ops(session: Session) -> bool:
    return not session._config.experimental.optimize_for_static_graph


def intra_op_threads(session: Session) -> int:
    """The number that the session's config or the process asks for, or 0."""
    own = session._config.intra_op_parallelism_threads
    return int(own or tf.config.threading.get_intra_op_parallelism_threads())


class Redirection(Protocol):
    def fetches_for(
        self,
        targets: Sequence[tf.Operation],
        tensors: Sequence[tf.Tensor],
        fed: Collection[str],
        is_inline: bool = False,
    ) -> tuple[Sequence[tf.Operation], Sequence[tf.Tensor]]:
        """What to run in place of these ops and tensors. `fed` has the names of the feeds."""

    def original_message(self, message: str) -> str:
        """An error's message as the ops that were asked for would have given it."""


def redirect(session: Session, redirection: Redirection) -> None:
    """Makes every `run` of the session, and every callable, fetch what `redirection` says."""
    kind, graph = type(session), session.graph

    def translating_errors(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except tf.errors.OpError as error:
            message = redirection.original_message(error.message)
            raise type(error)(error.node_def, error.op, message) from None

    def do_run(handle: Any, targets: Any, tensors: Any, feeds: Any, *args: Any) -> Any:
        if handle is None:  # The fetches of a partial run have been fixed earlier.
            fed = [reference.deref().name for reference in feeds]
            targets, tensors = redirection.fetches_for(targets, tensors, fed)
        return kind._do_run(session, handle, targets, tensors, feeds, *args)

    def make_callable(given: Any) -> Callable[..., Any]:
        targets, tensors = redirection.fetches_for(
            [graph.get_operation_by_name(name) for name in given.target],
            [graph.get_tensor_by_name(name) for name in given.fetch],
            given.feed,
            is_inline=given.run_options.inter_op_thread_pool < 0,
        )
        options = config_pb2.CallableOptions()
        options.CopyFrom(given)
        options.target[:] = [op.name for op in targets]
        options.fetch[:] = [tensor.name for tensor in tensors]
        call = kind._make_callable_from_options(session, options)
        return functools.partial(translating_errors, call)

    patching.override(
        session,
        _do_run=do_run,
        _call_tf_sessionrun=functools.partial(
            translating_errors, kind._call_tf_sessionrun, session
        ),
        _make_callable_from_options=make_callable,
    )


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
