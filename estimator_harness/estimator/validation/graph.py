"""The graph that `Estimator.evaluate` would build, and one pass over it."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.api import reducers, slot_size
from estimator_harness.api.setup import InputCall, TrialSetup
from estimator_harness.compat.private import autotuner, estimators, sessions
from estimator_harness.compat.private import errors as tf_errors
from estimator_harness.compat.private.seeds import SEEDED_DATASETS
from estimator_harness.compat.tf_types import Coordinator, EstimatorSpec, Hook, Session
from estimator_harness.embedding.graph_tables import BorrowedTables, TrainingTables
from estimator_harness.errors import UsageError
from estimator_harness.estimator import quicker_call
from estimator_harness.estimator.input import restart
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.validation.metric_merging import MetricState
from estimator_harness.graphs import (
    ancestry,
    determinism,
    fast_columns,
    file_reads,
    random_ops,
    random_streams,
    sums,
)
from estimator_harness.kernels import session as native_kernels
from estimator_harness.loading.definition import Definition

# A model that puts a scalar into this collection has each batch's loss weighted by it.
BATCH_WEIGHT = "estimator_harness_batch_weight"


class Sharing(enum.Enum):
    """How the workers divide a validation."""

    NOT_AT_ALL = enum.auto()
    # They take turns at the batches that one worker would read.
    BATCHES = enum.auto()
    # The input_fn gives each its own records.
    OWN_SHARDS = enum.auto()


class ValidationGraph:
    def __init__(
        self,
        definition: Definition,
        input_fn: Callable[..., Any],
        hooks: Sequence[Hook],
        setup: TrialSetup,
        tables: TrainingTables | None,
        *,
        sharing: Sharing,
    ) -> None:
        estimator = definition.estimator
        self._session_config = estimator.config.session_config
        self._resident: Session = None
        self.graph = tf.Graph()
        call = InputCall(
            is_sharded=sharing is Sharing.OWN_SHARDS, deals_batches=sharing is Sharing.BATCHES
        )
        # Unless the model shards the input itself, the batches are those of one worker.
        factor = 1 if call.is_sharded or setup.config.auto_wrap else setup.collective.size
        with self.graph.as_default(), slot_size.multiplied(factor, estimator, input_fn):
            tf.compat.v1.set_random_seed(estimator.config.tf_random_seed)
            global_step = estimators.create_global_step(estimator)
            mode = tf.estimator.ModeKeys.EVAL
            self.input = ModelInput(estimator, input_fn, mode, setup, call)
            self._tables = BorrowedTables(tables) if tables else None
            features, labels = self.input.features, self.input.labels
            with fast_columns.active(setup.config.fast_columns):
                spec = estimators.call_model_fn(estimator, features, labels, mode)
            self._hooks = [*hooks, *spec.evaluation_hooks]
            self.is_weighted = bool(self.graph.get_collection(BATCH_WEIGHT))
            metrics = dict(sorted(self._with_loss(spec).items()))
            self.values = {name: value for name, (value, _) in metrics.items()}
            for alias, name in definition.metric_aliases.items():
                if name in self.values:
                    self.values.setdefault(alias, self.values[name])
            self.values["global_step"] = global_step
            counted = tf.compat.v1.assign_add(estimators.create_evaluation_step(), 1)
            updates = tf.group(*(update for _, update in metrics.values()))
            self.ops = ancestry.ancestors([updates])
            sums.fix_order(self.ops)
            if self._tables:
                updates = self._tables.finish(updates, self.input.tensors)
            self._update = tf.group(updates, counted)
            rank = setup.collective.rank if call.is_sharded or self.input.is_dealt else 0
            ops = set(self.graph.get_operations()) - ancestry.initializers()
            random_streams.RandomStreams(self.graph).separate(ops, rank)
            if setup.config.deterministic:
                determinism.make_runnable(self.graph)
            self.state = MetricState(self.ops, reducers.in_graph(self.graph))
            native_ops = self.ops if setup.config.native_kernels else set()
            self._last_hook = _LastHook(self.values, native_ops)
            self._reset = tf.compat.v1.local_variables_initializer()
            self._has_own_init = spec.scaffold.local_init_op is not None
            self._scaffold = _with_default_init(spec.scaffold)
            setup.collective.prepare_session(self.graph, self._session_config)
            self._cardinality = None
            if self.input.dataset is not None:
                self._cardinality = self.input.dataset.cardinality()
                self._ender = autotuner.IteratorEnder(self.input.iterator)

    def _with_loss(self, spec: EstimatorSpec) -> dict[str, tuple[Any, Any]]:
        metrics = {name: _as_pair(metric) for name, metric in spec.eval_metric_ops.items()}
        if reserved := {"loss", "global_step"} & set(metrics):
            name = min(reserved)
            raise UsageError(f"Estimator keeps the metric name '{name}' for itself. Rename yours.")
        weight = next(iter(self.graph.get_collection(BATCH_WEIGHT)), None)
        return {**metrics, "loss": tf.compat.v1.metrics.mean(spec.loss, weight)}

    def cause_to_rebuild(self) -> str | None:
        """Why a second pass over this graph could differ from a pass over a new one."""
        if self._hooks:
            return "it has hooks"
        if self._has_own_init:
            return "its scaffold has a local_init_op"
        readers = list(filter(ancestry.reads_input, self.ops))
        if self.input.initializer is None or len(readers) > 1:
            return "its input is not one Dataset"
        ours = {name for metric in reducers.in_graph(self.graph) for name in metric.op_names}
        roots = [self._update, self.input.initializer, *map(self._op_of, self.values.values())]
        types = ancestry.op_types(op for op in ancestry.ancestors(roots) if op.name not in ours)
        if types & ancestry.PYTHON_OPS:
            return "it runs Python functions, which may keep state"
        if any(state.type.startswith("Mutable") for state in ancestry.state_writers(self.ops)):
            return "it changes a table"
        with self.graph.as_default():
            ops = ancestry.ancestors(roots) - ancestry.initializers()
        if file_reads.may_go_stale(ops, fed=ancestry.ancestors([self.input.initializer])):
            return "it reads a file that a session would read only once"
        types = ancestry.op_types(ops)
        if any(random_ops.is_random(name) or name.startswith(SEEDED_DATASETS) for name in types):
            return "it shuffles or has random ops"
        return None

    def _op_of(self, value: Any) -> tf.Operation:
        with self.graph.as_default():
            return ancestry.op_of(tf.nest.flatten(value)[0])

    def is_endless(self) -> bool:
        """Whether the input is known to have no end."""
        is_read = any(map(ancestry.reads_input, self.ops))
        if self._cardinality is None or not is_read:
            return not is_read
        with (
            tf.compat.v1.Session(graph=self.graph, config=self._session_config) as session,
            contextlib.suppress(tf.errors.OpError),  # Such as a table that is not yet filled.
        ):
            return bool(session.run(self._cardinality) == tf.data.INFINITE_CARDINALITY)
        return False

    def read_one_batch(self) -> None:
        """Runs an input that calls Python, for whatever else that may do."""
        initializer = self.input.initializer
        if initializer is None or not ancestry.calls_python([initializer]):
            return
        with (
            tf.compat.v1.Session(graph=self.graph, config=self._session_config) as session,
            contextlib.suppress(tf.errors.OpError),  # The validation itself will report it.
        ):
            session.run(initializer)
            session.run([tensor.op for tensor in self.input.tensors])

    def run(
        self,
        prefix: str,
        limit: int,
        is_aborted: Callable[[], bool],
        merge: Callable[[Session, int], None],
    ) -> dict[str, Any]:
        """Runs up to `limit` batches on the weights at `prefix`, and returns the metrics.

        `merge(session, batches)` is called before the hooks end, and the metrics are read after.
        """
        for metric in reducers.in_graph(self.graph):
            metric.reset()
        with self.graph.as_default(), self._session(prefix) as (session, update):
            batches = 0
            try:
                while batches < limit and not is_aborted():
                    update()
                    batches += 1
            except (tf.errors.OutOfRangeError, StopIteration):
                pass
            except tf.errors.DataLossError as error:
                cause = self.input.cause_of(error)
                raise tf_errors.explained(error, f"The validation input failed: {cause}") from None
            if self._tables:
                self._tables.serve_others(session)
            merge(session, batches)
        return self._last_hook.values

    @contextlib.contextmanager
    def _session(self, prefix: str) -> Iterator[tuple[Session, Callable[[], Any]]]:
        creator = tf.compat.v1.train.ChiefSessionCreator(
            self._scaffold, config=self._session_config, checkpoint_filename_with_path=prefix
        )
        if self._hooks or self.input.initializer is None:
            yield from self._monitored(creator)
            return
        if self._resident is None:
            self._resident = creator.create_session()
            self._last_hook.after_create_session(self._resident, None)
            self._run_batch = self._batch_callable(self._resident)
            self._start_input = restart.starter(self._resident, self.input.initializer)
        else:
            self._scaffold.saver.restore(self._resident, prefix)
            self._resident.run(self._reset)
        self._ender.wait()
        self._start_input()
        yield self._resident, self._run_batch
        self._last_hook.end(self._resident)

    def _batch_callable(self, session: Session) -> Callable[[], Any]:
        build = functools.partial(sessions.fast_callable, session, {"update": self._update})
        ops = ancestry.ancestors([self._update])
        return build() if self.cause_to_rebuild() else quicker_call.of(build, ops)

    def end_input_meanwhile(self) -> None:
        if self._resident is not None:
            self._ender.start(self._resident)

    def _monitored(self, creator: Any) -> Iterator[tuple[Session, Callable[[], Any]]]:
        """A session that serves hooks and queue runners, and lasts for one pass."""
        raw = self._last_hook
        with tf.compat.v1.train.MonitoredSession(creator, [self.input, *self._hooks, raw]) as run:

            def update() -> None:
                if run.should_stop():
                    raise StopIteration
                run.run(self._update)

            yield raw.session, update

    def close(self) -> None:
        if self._resident is not None:
            self._ender.wait()
            self._resident.close()
        self.input.caches.close()


class _LastHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, metrics: dict[str, Any], native_ops: set[tf.Operation]) -> None:
        """`native_ops` are those that the native kernels may serve."""
        self._metrics, self._native_ops = metrics, native_ops
        self.values: dict[str, Any] = {}

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        self.session = session
        autotuner.close_promptly(session)
        native_kernels.use_if_worthwhile(session, self._native_ops)

    def end(self, session: Session) -> None:
        self.values = session.run(self._metrics)


def _as_pair(metric: Any) -> tuple[Any, Any]:
    if isinstance(metric, tuple):
        return metric
    return metric.result(), tf.group(metric.updates)  # A Keras metric.


def _with_default_init(scaffold: Any) -> Any:
    if scaffold.local_init_op is None:
        return scaffold
    both = tf.group(scaffold.local_init_op, tf.compat.v1.train.Scaffold.default_local_init_op())
    return tf.compat.v1.train.Scaffold(local_init_op=both, copy_from_scaffold=scaffold)
