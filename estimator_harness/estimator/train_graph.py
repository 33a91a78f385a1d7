"""The training graph that the model_fn and the hooks have built, with the loop's ops added."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.carrying.blocks import Layouts
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import estimators, savers, seeds, strategies
from estimator_harness.compat.tf_types import EstimatorSpec, Session
from estimator_harness.config.schema import MAX_WORKERS, Config
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.estimator.checkpointing.rollback import Rollback
from estimator_harness.estimator.input import waiting
from estimator_harness.estimator.plan import Plan
from estimator_harness.gradients.gradient_path import GradientPath
from estimator_harness.graphs import ancestry, ordering, races, random_ops, random_streams, sums
from estimator_harness.loop.state import JOINED_BATCHES, REPLICAS, SYNC_REPLICAS
from estimator_harness.parallel.global_batch import GlobalBatch
from estimator_harness.parallel.replica_group import ReplicaGroup
from estimator_harness.parallel.step import ParallelStep


@dataclasses.dataclass(frozen=True)
class ModelGraph:
    """What the input_fn and the model_fn have built, before Estimator or a hook adds to it."""

    spec: EstimatorSpec
    path: GradientPath
    tables: TrainingTables
    input_ops: set[tf.Operation]
    # All ops of one step.
    ops: set[tf.Operation]
    # The same on every worker, which the variables of a chief's hook are not.
    variables: list[tf.Variable]
    summary: tf.Tensor | None
    summary_tags: set[str]
    # None if a step is one batch on one worker.
    batch: GlobalBatch | None
    # None unless replicas on several workers compute gradients of their own.
    replicas: ReplicaGroup | None
    # The global variables whose values differ between replicas.
    replica_variables: list[tf.Variable]
    # In the order of their making, which is the same on every worker.
    all_ops: list[tf.Operation]
    # What the rows of its tables and first layers stand for.
    layouts: Layouts

    @classmethod
    def of(cls, spec: EstimatorSpec, **parts: Any) -> "ModelGraph":
        """`parts` are the fields that the graph itself does not show."""
        summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
        summary = spec.scaffold.summary_op
        if summary is None and summaries:
            summary = tf.compat.v1.summary.merge(summaries)
        return cls(
            spec=spec,
            ops=ancestry.ancestors([spec.train_op, spec.loss]),
            variables=strategies.components(tf.compat.v1.global_variables()),
            summary=summary,
            summary_tags={tensor.op.name for tensor in summaries},
            all_ops=spec.loss.graph.get_operations(),
            **parts,
        )


class TrainGraph:
    def __init__(self, model: ModelGraph, plan: Plan, *, has_hooks: bool, is_shared: bool) -> None:
        """`is_shared` says whether any of the user's code may run ops on the session."""
        path, model_op = model.path, ancestry.op_of(model.spec.train_op)
        self._model = model
        self.loss, self.summary, self.ops = model.spec.loss, model.summary, model.ops
        self.model_train_op = model.spec.train_op
        self.readers = set(filter(ancestry.reads_input, self.ops))
        self.global_step = tf.compat.v1.train.get_global_step()
        # A hook that fetches the step beside the train_op is in the same race.
        fetched = [self.loss.graph.as_graph_element(self.global_step)] if has_hooks else []
        for copy in strategies.components([self.global_step]):
            ordering.read_before_writing(copy, self.ops | ancestry.ancestors(fetched))
        self.raced_for = races.settle(self.ops, is_shared=is_shared)
        if not model.batch:
            ordering.update_after_reading(self.ops)
        sums.fix_order(self.ops)
        # With a loss scale: how many steps in a row have overflowed, which also adjusts it.
        self.overflows = path.count_overflows(model_op, self.ops)
        self.loss_scale = path.reported_scale

        self._batch = tf.compat.v1.Variable(
            0, False, collections=[], dtype=tf.int64, use_resource=True, name="harness_batch"
        )
        batch = self._batch.read_value()
        with tf.control_dependencies([batch]):
            count = self._batch.assign_add(plan.state.step_increment, read_value=False)
        with tf.control_dependencies([model_op]):
            self.train_op = tf.group(count, tf.no_op())

        # Fed in a hook's own runs, which so draw other numbers than the step does.
        self.salt = tf.compat.v1.placeholder_with_default(tf.constant(0, tf.int64), [])
        self.replaced_ops = _prepare_random_ops(
            model, plan, batch, self.salt if has_hooks else None
        )
        self._step_number = batch
        self.replicas = model.replicas
        self._counts_batches = plan.distribution.kind == JOINED_BATCHES
        if self._counts_batches:
            self._read_step = self.global_step.read_value()
            self._new_step = tf.compat.v1.placeholder(self.global_step.dtype.base_dtype, [])
            self._set_step = self.global_step.assign(self._new_step, read_value=False)
        self.parallel: ParallelStep | None = None
        scaffold = model.spec.scaffold
        has_own_start = scaffold.init_op is not None or scaffold.init_feed_dict
        self._late_initializers = [] if has_own_start else ordering.initializers_after_warm_start()
        estimators.before_init_fn(scaffold, self._initialize)

    def _initialize(self, session: Session) -> None:
        if self._late_initializers:
            session.run(self._late_initializers)
        self.start(session, 0)

    def finish(self, collective: Collective, config: Config, first_step: int) -> None:
        """Call it once nothing else will change the model's ops."""
        step = [self.loss, self.train_op, *([] if self.overflows is None else [self.overflows])]
        if self._model.batch:
            self.parallel = ParallelStep(
                self._model.batch,
                collective,
                model_ops=self._model.all_ops,
                step=step,
                summary=self.summary,
                accumulate_steps=config.accumulate_steps,
                compress=config.gradient_compression,
                first_step=first_step,
            )
        self._rollbacks = [Rollback(self.ops, self._step_number)]
        self._clocks = [waiting.clocks(self.ops)]
        if self.parallel and self.parallel.is_split:
            twins = [self.parallel.twin(fetch) for fetch in step]
            own = {self._batch.op, *self._batch.handle.consumers()}
            self._rollbacks.append(Rollback(ancestry.ancestors(twins) - own, self._step_number))
            self._clocks.append(waiting.clocks(ancestry.ancestors(twins)))

    @property
    def clocks(self) -> dict[str, tf.Tensor]:
        """The fetches that time the input, for a step that is not fed its batch."""
        return self._clocks[bool(self.parallel and self.parallel.is_split)]

    @property
    def rollback(self) -> Rollback:
        """The rollback of the graph that the steps now run."""
        return self._rollbacks[bool(self.parallel and self.parallel.is_split)]

    @property
    def missed_reads(self) -> int:
        """How many batches this worker lacked in the last step, because its input has ended."""
        reader = self.replicas or self._model.batch
        return reader.missed_reads if reader else 0

    @contextlib.contextmanager
    def counting_batches(self, session: Session) -> Iterator[None]:
        """Around a step. It advances the global step once for each task's batch, as stock does."""
        if not self._counts_batches:
            yield
            return
        assert self._model.batch is not None
        before = session.run(self._read_step)
        yield
        advance = (session.run(self._read_step) - before) * self._model.batch.joined_count
        session.run(self._set_step, {self._new_step: before + advance})

    def start(self, session: Session, step: int) -> None:
        session.run(self._batch.initializer, {self._batch.initializer.inputs[1]: step})


def _prepare_random_ops(
    model: ModelGraph, plan: Plan, batch: tf.Tensor, salt: tf.Tensor | None
) -> set[tf.Operation]:
    """Makes random ops independent and, where it can, stateless. Returns those it has replaced."""
    graph, rank, distribution = batch.graph, plan.collective.rank, plan.distribution
    input_rank = 0 if plan.config.auto_wrap and not distribution.has_own_inputs else rank
    # A model of the global batch draws alike on all workers, and replicas draw by themselves.
    model_rank = rank if distribution.kind in (REPLICAS, SYNC_REPLICAS) else 0
    # An initialiser runs before there is a batch.
    ops = set(graph.get_operations()) - ancestry.initializers()
    apart = _apart_from_steps(model, ops)
    replaced = random_ops.replaceable(ops & model.ops if salt is None else ops - apart)
    if distribution.cluster_config and distribution.kind not in (REPLICAS, SYNC_REPLICAS):
        _take_chiefs_seeds(replaced & (model.ops - model.input_ops), plan.collective)
    random_streams.RandomStreams(graph).separate(replaced, rank=0)
    ranks = {op: input_rank if op in model.input_ops else model_rank for op in replaced}
    random_ops.key_on_batch(ranks, batch, salt)
    others = random_streams.RandomStreams(graph, shuffles_apart=distribution.shuffles_apart)
    others.separate((ops & (model.input_ops | apart)) - replaced, input_rank)
    # These start anew in each process, and must not repeat the draws of the first steps.
    stream = plan.state.step * MAX_WORKERS + model_rank
    others.separate(ops - model.input_ops - apart - replaced, stream)
    return replaced


def _take_chiefs_seeds(ops: set[tf.Operation], collective: Collective) -> None:
    """The tasks may have graph seeds of their own, and yet compute one model."""
    ordered, names = ancestry.in_order(ops), ("seed", "seed2")
    own = [[op.get_attr(name) for name in names] for op in ordered]
    for op, values in zip(ordered, collective.broadcast_object("seeds", own), strict=True):
        for name, value in zip(names, values, strict=True):
            seeds.set_attribute(op, name, tf.compat.v1.AttrValue(i=value))


def _apart_from_steps(model: ModelGraph, ops: set[tf.Operation]) -> set[tf.Operation]:
    """The ops that start a session or an input, or that threads run to fill a queue."""
    scaffold = model.spec.scaffold
    starts = [scaffold.init_op, scaffold.local_init_op]
    starts += tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
    starts += [op for op in ops if op.type == "MakeIterator" or "Enqueue" in op.type]
    found = ancestry.ancestors(op for op in tf.nest.flatten(starts) if op is not None)
    return (found - model.ops) | {op for op in ops if op.type == "OneShotIterator"}


def variable_signature() -> dict[str, str]:
    """The type and shape of each variable, by its name in a checkpoint."""
    return {
        savers.saved_name(v): f"{v.dtype.base_dtype.name}{savers.saved_shape(v)}"
        for v in tf.compat.v1.global_variables()
    }
