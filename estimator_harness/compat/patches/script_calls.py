"""The places where a managed script's use of Estimator reaches the harness.

They are wrapped as TensorFlow's modules load, so that a script still sets its environment before
TensorFlow starts. A module that has copied a wrapper keeps it, so each does nothing without an
interceptor.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from estimator_harness.compat.patches import feeding_queues, patching, path_arguments, table
from estimator_harness.compat.tf_types import Estimator

# The same file as `checkpoint`, by a name that is never redirected.
REAL_POINTER = os.path.join(os.curdir, "checkpoint")
_POINTER_NAMES = (None, "checkpoint")


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of one of Estimator's methods, as it arrives below any subclass's own."""

    # None for a function that reads a checkpoint.
    estimator: Estimator
    # By name, with the defaults filled in.
    arguments: dict[str, Any]
    method: Callable[..., Any]

    def run_as_stock(self) -> Any:
        return self.method(**self.arguments)


class Interceptor(Protocol):
    def train(self, call: Call) -> Any: ...

    def evaluate(self, call: Call) -> Any: ...

    def export(self, call: Call) -> Any: ...

    def predict(self, call: Call) -> Iterator[Any]: ...

    def read(self, call: Call) -> Any:
        """Takes the call of a function that returns what it has read from a checkpoint."""

    def check_estimator(self, estimator: Estimator) -> None:
        """Called before `train_and_evaluate` starts anything."""

    def translate(self, url: str, use: path_arguments.Use) -> str:
        """Returns the path to give TensorFlow in place of a URL."""

    def pointer(self, folder: str) -> str | None:
        """Returns the file to read in place of the folder's `checkpoint`, if any."""

    def note_save(self, folder: str) -> None:
        """Called before a Saver of the script's own writes the folder's `checkpoint`."""

    def next_op_seeds(self) -> tuple[int, int]:
        """Returns the seeds of a random op that has none, in a graph that has none."""


_interceptor: Interceptor | None = None


@contextlib.contextmanager
def intercepted_by(interceptor: Interceptor) -> Iterator[None]:
    global _interceptor
    calls: dict[str, Callable[..., Any]] = {
        "Estimator.train": functools.partial(_method, "train"),
        "Estimator.evaluate": functools.partial(_method, "evaluate"),
        "Estimator.predict": functools.partial(_method, "predict"),
        "Estimator._export_all_saved_models": functools.partial(_method, "export"),
        "_load_global_step_from_checkpoint_dir": functools.partial(_method, "read"),
        "load_variable": functools.partial(_method, "read"),
        "list_variables": functools.partial(_method, "read"),
        "_TrainingExecutor.__init__": _executor,
        "_enqueue_data": feeding_queues.in_order,
        "_GetCheckpointFilename": _pointer,
        "update_checkpoint_state_internal": _own_save,
        "get_seed": _op_seeds,
    }
    wrappers = {name: patching.around(call, is_intercepted) for name, call in calls.items()}
    _interceptor = interceptor
    try:
        with (
            patching.wrapping(table.SCRIPT_CALLS, wrappers),
            path_arguments.translated_by(_translate, is_intercepted),
        ):
            yield
    finally:
        _interceptor = None


def is_intercepted() -> bool:
    return _interceptor is not None


def latest_checkpoint(folder: str) -> str | None:
    """What the folder's own `checkpoint` file says, whatever the script is being shown."""
    import tensorflow as tf

    return tf.train.latest_checkpoint(folder, REAL_POINTER)


def listed_checkpoints(folder: str) -> list[str]:
    import tensorflow as tf

    state = tf.train.get_checkpoint_state(folder, REAL_POINTER)
    return list(state.all_model_checkpoint_paths) if state else []


def _forget_in_child() -> None:
    """A forked child can't share its parent's lock and workers."""
    global _interceptor
    _interceptor = None


os.register_at_fork(after_in_child=_forget_in_child)


def _translate(url: str, use: path_arguments.Use) -> str:
    assert _interceptor is not None
    return _interceptor.translate(url, use)


def _named(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _method(kind: str, stock: Any, estimator: Estimator, args: Any, kwargs: Any) -> Any:
    return getattr(_interceptor, kind)(Call(estimator, _named(stock, args, kwargs), stock))


def _executor(stock: Any, executor: Any, args: Any, kwargs: Any) -> None:
    assert _interceptor is not None
    stock(*args, **kwargs)
    _interceptor.check_estimator(executor._estimator)


def _pointer(stock: Any, _: Any, args: Any, kwargs: Any) -> str:
    assert _interceptor is not None
    folder, name = _named(stock, args, kwargs).values()
    view = _interceptor.pointer(os.fsdecode(folder)) if name in _POINTER_NAMES else None
    return view or stock(*args, **kwargs)


def _own_save(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    assert _interceptor is not None
    arguments = _named(stock, args, kwargs)
    if arguments["latest_filename"] in _POINTER_NAMES:
        arguments["latest_filename"] = REAL_POINTER
        _interceptor.note_save(os.fsdecode(arguments["save_dir"]))
    return stock(**arguments)


def _op_seeds(stock: Any, _: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    from tensorflow.python.eager import context
    from tensorflow.python.framework import ops

    assert _interceptor is not None
    seed = context.global_seed() if context.executing_eagerly() else ops.get_default_graph().seed
    if seed is None and all(given is None for given in (*args, *kwargs.values())):
        return _interceptor.next_op_seeds()
    return stock(*args, **kwargs)
