"""Takes a script's calls of `train`, and runs one on the graph and the session of the last one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import autotuner, estimators, seeds
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.estimator import trainer
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.input import restart
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import LoopPlan, ModelPlan, OnSession, Plan
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.graphs import ancestry, random_ops
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.reuse import causes, kept_sessions
from estimator_harness.scripts.reuse.draws import DrawCounter, Draws
from estimator_harness.scripts.reuse.training_input import TrainingInput

v1 = tf.compat.v1
_KEYS = v1.GraphKeys
# Each of these changes how Estimator starts a session, or what it restores.
_OWN_START = (
    *(_KEYS.SAVERS, _KEYS.SAVEABLE_OBJECTS, _KEYS.QUEUE_RUNNERS, _KEYS.RESOURCES),
    *(_KEYS.LOCAL_RESOURCES, _KEYS.LOCAL_INIT_OP, _KEYS.READY_OP, _KEYS.READY_FOR_LOCAL_INIT_OP),
)


class _Kept:
    """A graph that is to be kept. Made once the model_fn has returned."""

    def __init__(self, given: TrainingInput, built_from: list[Any], draws: Draws) -> None:
        self.causes, self.draws, self._input = built_from, draws, given
        self._table_ops = _table_ops()
        self.files = self.current_files()

    def current_files(self) -> list[bytes] | None:
        return causes.in_files(self._table_ops)

    def add_ops(self, ops: LoopOps) -> None:
        self.ops = ops
        self._reset = v1.local_variables_initializer()
        self._ender = autotuner.IteratorEnder(ops.source.iterator)

    def start(self, prefix: str, given: TrainingInput) -> None:
        """Brings the session to the state in which a new one for that input would be."""
        self.ops.model.spec.scaffold.saver.restore(self.ops.session, prefix)
        self.ops.session.run(self._reset)
        self.ops.graph.rollback.forget(self.ops.session)
        self._start_input(*map(tf.get_static_value, given.seeds))

    @functools.cached_property
    def _start_input(self) -> Callable[..., Any]:
        return restart.starter(self.ops.session, self.ops.source.initializer, self._input.seeds)

    def end_input(self) -> None:
        """Frees its buffers and closes its files, as the end of a session would."""
        self._ender.end_promptly(self.ops.session)


class TrainingReuse:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._kept: _Kept | None = None

    @contextlib.contextmanager
    def on_the_loop(
        self, plan: Plan, plan_model: trainer.PlanModel, *, around_input: trainer.AroundInput
    ) -> Iterator[None]:
        """Stands in for `trainer.on_the_loop`."""
        call = _Call(self._process, plan, plan_model, around_input, self._kept)
        self._kept = None
        try:
            with (
                call.holding_session,
                call.file_use.watching(plan.estimator),
                estimators.unless_model_is_skipped(plan.estimator, call.run_again),
                trainer.on_the_loop(plan, call.plan_model, around_input=call.build_input),
            ):
                yield
            if call.kept and not plan.state.signal_number:
                call.kept.end_input()
                self._kept = call.kept
        finally:
            if self._kept is None:
                call.drop()


class _Call:
    def __init__(
        self,
        process: Process,
        plan: Plan,
        plan_model: trainer.PlanModel,
        around_input: trainer.AroundInput,
        former: _Kept | None,
    ) -> None:
        self._randomness, self._plan = process.randomness, plan
        self._plan_model, self._around_input = plan_model, around_input
        # The former call's until the input shows that it does not fit, and then this call's own.
        self.kept = former
        self._has_session = former is not None
        self.holding_session, self.file_use = contextlib.ExitStack(), causes.FileUse()

    def drop(self) -> None:
        if self.kept and self._has_session:
            self.kept.ops.session.close()
        self.kept, self._has_session = None, False

    def build_input(self, build: Callable[[], ModelInput]) -> ModelInput:
        source = self._around_input(build)
        self._causes = None
        if _is_plain(self._plan):
            self._input = TrainingInput(source)
            self._causes = self._find_causes() if self._input.can_restart else None
        self._prefix = self.kept and tf.train.latest_checkpoint(self._plan.estimator.model_dir)
        if self._prefix and self._plan.saved_step is None and self._fits(self.kept):
            raise estimators.SkipModel
        self.drop()
        self._counter = DrawCounter(self._randomness)
        return source

    def _find_causes(self) -> list[Any] | None:
        found = causes.in_python(self._plan.estimator, tf.estimator.ModeKeys.TRAIN)
        return found and [found, self._plan.config, self._input.causes]

    def _fits(self, kept: _Kept | None) -> bool:
        return bool(kept and kept.causes == self._causes and kept.files == kept.current_files())

    def run_again(self) -> None:
        assert self.kept is not None
        assert self._prefix
        self.kept.draws.repeat(self._randomness)
        self._hold(self.kept.ops.session)
        self.kept.start(self._prefix, self._input)
        trainer.run_again(self._plan, self._plan_model, self.kept.ops)

    def _hold(self, session: Session) -> None:
        """Keeps the end of the call from closing the session."""
        self.holding_session.enter_context(overriding(session, close=lambda: None))
        self._has_session = True

    def plan_model(
        self, plan: Plan, model: ModelGraph, chief_hooks: Sequence[Hook], hooks: Sequence[Hook]
    ) -> ModelPlan:
        kept = None if chief_hooks or hooks else self._to_keep(model)
        planned = self._plan_model(plan, model, chief_hooks, hooks)
        if kept is None:
            return planned

        def on_graph(ops: LoopOps, watcher: HookSession, stack: contextlib.ExitStack) -> OnSession:
            kept.add_ops(ops)
            on_session = planned.on_graph(ops, watcher, stack)

            def hold_and_plan(session: Session) -> LoopPlan:
                self.kept = kept
                self._hold(session)
                return on_session(session)

            return hold_and_plan

        return dataclasses.replace(planned, on_graph=on_graph)

    def _to_keep(self, model: ModelGraph) -> _Kept | None:
        if self.file_use.has_happened:
            return None
        if not (self._causes and _can_run_again(model)) or self._causes != self._find_causes():
            return None
        draws = self._counter.draws()
        kept = draws and _Kept(self._input, self._causes, draws)
        return kept if kept and kept.files is not None else None


def _is_plain(plan: Plan) -> bool:
    """Whether one worker runs stock's own `train`, with no hook that would want a new graph."""
    is_alone = plan.collective.size == 1 and not plan.distribution.cluster_config
    is_simple = is_alone and not (plan.distribution.kind or plan.hooks)
    return is_simple and estimators.has_stock_training(plan.estimator)


def _table_ops() -> set[tf.Operation]:
    return ancestry.ancestors(v1.get_collection(_KEYS.TABLE_INITIALIZERS))


def _can_run_again(model: ModelGraph) -> bool:
    scaffold, graph = model.spec.scaffold, model.spec.loss.graph
    own_start = scaffold.saver, scaffold.local_init_op, scaffold.ready_op
    if model.batch or any(part is not None for part in own_start):
        return False
    if any(map(v1.get_collection, _OWN_START)):
        return False
    variables, table_ops = v1.global_variables() + v1.local_variables(), _table_ops()
    resets = [variable.initializer for variable in v1.local_variables()]
    others = ancestry.ancestors(op for op in (model.summary, *resets) if op is not None)
    ops = ((model.ops | others) - model.input_ops) | table_ops
    # The loop keys these on the step. Without a graph's seed, each call gives them other seeds.
    keyed = {
        op
        for op in random_ops.replaceable(model.ops)
        if graph.seed is not None and seeds.is_unseeded(op.node_def)
    }
    return (
        kept_sessions.repeats(ops - keyed, table_ops, variables)
        # Its seed may be one that Keras has drawn for this call.
        and not any(map(random_ops.is_stateless, ancestry.op_types(ops)))
        and {v.op for v in v1.trainable_variables()} <= {v.op for v in variables}
        and kept_sessions.is_small(graph, variables)
    )
