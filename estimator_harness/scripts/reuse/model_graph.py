"""The part of an evaluation's graph that the model_fn has built, with a session to run it."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import evaluations, sessions
from estimator_harness.compat.tf_types import Session, SessionConfig
from estimator_harness.estimator import quicker_call
from estimator_harness.graphs import ancestry, sums
from estimator_harness.kernels import session as native_kernels
from estimator_harness.scripts.reuse import causes, kept_sessions
from estimator_harness.scripts.reuse.input_graph import InputGraph

v1 = tf.compat.v1


class ModelGraph:
    def __init__(
        self,
        model: evaluations.Model,
        source: InputGraph,
        config: SessionConfig,
        wants_native_kernels: bool,
    ) -> None:
        self._model, self._graph = model, model.update.graph
        self._config, self._wants_native_kernels = config, wants_native_kernels
        self._session: Session = None
        fed = {t.name: position for position, t in enumerate(source.tensors) if t is not None}
        values = tf.nest.flatten(model.values, expand_composites=True)
        self._ops = ancestry.ancestors([model.update], stop_at=source.ops) - source.ops
        inputs = {t.name for op in self._ops for t in op.inputs if t.op in source.ops}
        # The places of the tensors that the model reads, among those of the input.
        self.positions = sorted(fed[name] for name in inputs if name in fed)
        self._feeds = [source.tensors[position] for position in self.positions]
        self._reset = v1.local_variables_initializer()
        tables = set(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
        self._table_ops = ancestry.ancestors(tables - set(source.table_initializers))
        others = ancestry.ancestors([self._reset, *values]) | self._table_ops
        self._variables = v1.global_variables() + v1.local_variables()
        self.can_run_apart = (
            not (model.hooks or model.scaffold.local_init_op)
            and bool(inputs)
            and inputs <= fed.keys()
            and all(self._graph.is_feedable(t) for t in source.tensors if t is not None)
            and source.ops.isdisjoint(first for op in self._ops for first in op.control_inputs)
            and source.ops.isdisjoint(others)
            and kept_sessions.repeats(self._ops | others, self._table_ops, self._variables)
        )

    def table_files(self) -> list[bytes] | None:
        return causes.in_files(self._table_ops)

    def start(self, prefix: str) -> Callable[[list[Any]], object]:
        """Loads a checkpoint, and returns the function that takes a batch's values."""
        scaffold = self._model.scaffold
        with self._graph.as_default():
            if self._session is not None:
                scaffold.saver.restore(self._session, prefix)
                self._session.run(self._reset)
                return self._run_batch
            if not self._graph.finalized:
                sums.fix_order(self._ops)
            self._session = v1.train.ChiefSessionCreator(
                scaffold, config=self._config, checkpoint_filename_with_path=prefix
            ).create_session()
        if self._wants_native_kernels:
            native_kernels.use_if_worthwhile(self._session, self._ops)
        build = functools.partial(
            sessions.fed_callable, self._session, self._model.update, self._feeds
        )
        self._call = quicker_call.of(build, self._ops)
        return self._run_batch

    def _run_batch(self, values: list[Any]) -> None:
        self._call(*values)

    def results(self) -> dict[str, Any]:
        return dict(self._session.run(self._model.values))

    @functools.cached_property
    def may_keep_session(self) -> bool:
        return kept_sessions.is_small(self._graph, self._variables)

    def close_session(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
