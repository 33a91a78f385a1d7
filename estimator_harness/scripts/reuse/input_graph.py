"""What the input_fn of one evaluation has built, before the model_fn adds to that graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import autotuner, evaluations, sessions
from estimator_harness.compat.tf_types import SessionConfig
from estimator_harness.graphs import ancestry

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
# Through any other collection, an input_fn could hand something to the model_fn.
_OWN_COLLECTIONS = {
    *(_KEYS.GLOBAL_STEP, _KEYS.GLOBAL_VARIABLES, _KEYS.TABLE_INITIALIZERS, _KEYS.ASSET_FILEPATHS),
    *(_KEYS.QUEUE_RUNNERS, _KEYS.SUMMARIES, _KEYS.COND_CONTEXT, _KEYS.WHILE_CONTEXT),
    *("iterators", "saved_model_assets", "table_initializer", "global_step_read_op_cache"),
}


class InputGraph:
    def __init__(self, given: evaluations.Input) -> None:
        self._graph, self._given = v1.get_default_graph(), given
        self.tensors = tf.nest.flatten(given.batch, expand_composites=True)
        step = v1.train.get_global_step()
        self.ops = set(self._graph.get_operations()) - {
            op for op in self._graph.get_operations() if op.name.split("/")[0] == step.op.name
        }
        self.signature = signature(given.batch)
        self.table_initializers = v1.get_collection(_KEYS.TABLE_INITIALIZERS)
        self._queue_runners = v1.get_collection(_KEYS.QUEUE_RUNNERS)
        dense = [tensor for tensor in self.tensors if tensor is not None]
        self.can_run_apart = (
            given.is_stocks
            and all(map(_can_be_fed, dense))
            # A graph may build a constant's value into its shapes and its branches.
            and all(tf.get_static_value(tensor, partial=True) is None for tensor in dense)
            and all(any(map(ancestry.reads_input, ancestry.ancestors([t]))) for t in dense)
            and len({tensor.ref() for tensor in dense}) == len(dense)
            and hands_over_nothing_else()
            and all(op in self.ops for op in ancestry.ancestors(dense))
        )

    @contextlib.contextmanager
    def reading(
        self, positions: Sequence[int], config: SessionConfig
    ) -> Iterator[Callable[[], list[Any] | None]]:
        """Yields a function that returns the next batch's values of these tensors, or None."""
        for hook in self._given.hooks:
            hook.begin()
        coordinator = tf.train.Coordinator()
        with contextlib.closing(v1.Session(graph=self._graph, config=config)) as session:
            autotuner.close_promptly(session)
            session.run(self.table_initializers)
            for runner in self._queue_runners:
                runner.create_threads(session, coordinator, daemon=True, start=True)
            fetches = {str(position): self.tensors[position] for position in positions}
            try:
                for hook in self._given.hooks:
                    hook.after_create_session(session, coordinator)
                read = sessions.fast_callable(session, fetches)
                yield lambda: None if coordinator.should_stop() else list(read().values())
            finally:
                coordinator.request_stop()
                coordinator.join(ignore_live_threads=True)


def signature(batch: Any) -> str:
    """All that a model_fn sees of its features and labels, and the seed that its graph has."""
    return repr((tf.nest.map_structure(_describe, batch), v1.get_default_graph().seed))


def hands_over_nothing_else() -> bool:
    """Whether the input_fn that has just returned has left the model_fn no more than its batch."""
    keys = {key for key in v1.get_default_graph().collections if isinstance(key, str)}
    has_variables = len(v1.global_variables()) > 1
    return not (has_variables or any(map(v1.get_collection, keys - _OWN_COLLECTIONS)))


def _can_be_fed(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype.is_numpy_compatible


def _describe(value: Any) -> Any:
    return value if value is None else tf.type_spec_from_value(value)
