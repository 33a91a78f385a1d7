"""Brings a training session to the run's state, and runs the loop on it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from estimator_harness.compat.patches import checkpoint_readers
from estimator_harness.compat.private import autotuner, estimators, strategies
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.errors import Interrupted
from estimator_harness.estimator import kernel_choice
from estimator_harness.estimator.checkpointing.checkpointer import (
    Checkpointer,
    Deferral,
    SavePolicy,
)
from estimator_harness.estimator.checks import exactness, mistakes
from estimator_harness.estimator.checks.first_steps import FirstSteps
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.hooks.chief_writes import ChiefWrites
from estimator_harness.estimator.hooks.hook_runner import HookRunner, watches_steps
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.hooks.hook_state import RunHookState, StockHookState
from estimator_harness.estimator.input.position import InputPosition
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import LoopPlan, ModelPlan, Plan
from estimator_harness.estimator.reporting.profiling import Profiler
from estimator_harness.estimator.step_runner import StepRunner
from estimator_harness.kernels import session as native_kernels
from estimator_harness.logs import logger
from estimator_harness.loop import action_lists
from estimator_harness.loop.actions import Notify
from estimator_harness.loop.controller import Controller
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import INPUT_ENDED, RunState
from estimator_harness.loop.sync import WorkerSync
from estimator_harness.storage.checkpoint_folder import Resumable
from estimator_harness.storage.record import COMPLETED, FAILED, INTERRUPTED

_DEFAULT_REPORT_EVERY = 100


class TrainingSession:
    """One call of `train`. The control hook calls its methods in order."""

    def __init__(
        self, planned: ModelPlan, get_ops: Callable[[], LoopOps], cleanup: contextlib.ExitStack
    ) -> None:
        """`get_ops` adds the loop's ops to a new graph, or returns those of one that has run."""
        plan, hooks = planned.plan, planned.all_hooks
        collective, saved = plan.collective, plan.saved_folder
        self._plan, self._hooks, self._cleanup = plan, hooks, cleanup
        self._at_end: list[Callable[[], None]] = []
        self._run_hooks = RunHookState([*hooks, *plan.validation_hooks])
        for hook in reversed(self._run_hooks.hooks):
            cleanup.callback(hook.on_trial_close)
        cleanup.push(self._tell_hooks_of_end)
        if saved:  # Before the session, so that a hook has its state when it first sees one.
            self._run_hooks.restore(None, saved)

        self._ops = ops = get_ops()
        self._model, self._graph, model, source = ops.model, ops.graph, ops.model, ops.source
        self._uses_native_kernels = kernel_choice.settle(plan, self._graph.ops)
        self._position = InputPosition(
            source,
            ops.iterator_state,
            model.ops,
            plan.config,
            first_step=plan.state.first_step,
            step_increment=plan.state.step_increment,
            repeated=plan.max_steps is not None,
            check_signal=self._check_signal,
        )
        self._watcher = HookSession(
            self._graph, model.batch, self._position.extra_reads, source.initializer
        )
        self._watcher.chief_hooks = planned.chief_hooks
        self._watching = cleanup.enter_context(contextlib.ExitStack())
        cleanup.enter_context(ops.omitted.restored_with_the_model(saved))
        self._on_session = planned.on_graph(ops, self._watcher, cleanup)
        if ops.session is None:
            ops.finish(planned)
        self._parts: list[Resumable] = [
            ops.omitted,
            model.tables,
            self._position,
            ops.worker_variables,
            self._watcher,
            StockHookState(hooks),
        ]
        self._is_watched = any(
            collective.all_gather_object("hooks", any(map(watches_steps, hooks)))
        )
        self._step_hooks = self._with_chief_writes(planned)
        if self._graph.parallel and self._is_watched:
            self._graph.parallel.expect_hooks()
        if plan.distribution.cluster_config:
            strategies.place_on_this_task(model.spec.loss.graph)
        collective.prepare_session(model.spec.loss.graph, estimators.session_config(plan.estimator))

    def _tell_hooks_of_end(self, _: object, error: BaseException | None, __: object) -> None:
        state = self._plan.state
        is_stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        is_stopped |= error is None and bool(state.signal_number)
        for hook in self._run_hooks.hooks:
            hook.on_training_end(INTERRUPTED if is_stopped else FAILED if error else COMPLETED)

    def _with_chief_writes(self, planned: ModelPlan) -> list[Hook]:
        """In a cluster, any hook may be rank 0's alone."""
        collective, hooks = self._plan.collective, self._hooks
        count = len(hooks if self._plan.distribution.cluster_config else planned.chief_hooks)
        may_write = any(watches_steps(h) and not stock_hooks.is_stock(h) for h in hooks[:count])
        if collective.size == 1 or not collective.broadcast_object("chief's hooks", may_write):
            return hooks
        sharing = ChiefWrites(hooks[:count], self._model.variables, self._watcher, collective)
        return [*hooks[:count], sharing, *hooks[count:]]

    def open(self, session: Session, coordinator: Any) -> None:
        if self._ops.session is None:
            self._ops.session = session
            autotuner.close_promptly(session)
            if self._uses_native_kernels:
                native_kernels.use_in(session)
        self._cleanup.callback(_close, session, coordinator)
        self._graph.start(session, 0)  # A hook, or an input that is skipped ahead, may draw.
        self._watching.enter_context(self._watcher.watching(session))

    def run(self, session: Session, coordinator: Any) -> None:
        self._watching.close()
        plan = self._plan
        self._load_weights(session)
        loop = self._on_session(session)
        parts = [*self._parts, *loop.saving.parts, *filter(None, [self._graph.parallel])]
        self._restore(session, parts)
        checkpointer = self._checkpointer(session, loop.saving, parts)
        checkpointer.point_at_latest()
        checkpointer.share_inexact_causes()
        if plan.collective.rank == 0:
            plan.directory.write_opened_checkpoints(plan.setup.opened_checkpoints)
        self._cleanup.callback(plan.recorder.close)
        plan.recorder.start(plan.state, session.graph)
        self._cleanup.enter_context(plan.signal.deferred())
        self._at_end = [loop.on_end, checkpointer.point_at_latest]
        self._controller(session, coordinator, loop, checkpointer).run()

    def end(self, session: Session) -> None:
        for call in self._at_end:
            call()
        if not self._plan.state.signal_number:
            self._plan.recorder.passes(lambda: self._passes(session))

    def _passes(self, session: Session) -> float | None:
        plan, position = self._plan, self._position
        if self._ops.pass_counter is None:
            return plan.config.epochs if plan.state.stop_reason == INPUT_ENDED else None
        batches = (position.batches - position.origin) // plan.state.step_increment
        batches *= plan.distribution.local_replicas
        return self._ops.pass_counter.passes(session, batches, plan.stopwatch.step_seconds)

    def _load_weights(self, session: Session) -> None:
        """Completes what Estimator has loaded, now that the hooks have seen the session."""
        if (saved := self._plan.saved_folder) is None:
            self._model.tables.start(session, self._plan.initial_prefix)
        elif self._watcher.changes:
            # Such as a hook that loads pretrained weights at every start.
            logger.info("A hook has changed variables at the start, so they are restored again.")
            self._model.spec.scaffold.saver.restore(session, saved.prefix)

    def _restore(self, session: Session, parts: Sequence[Resumable]) -> None:
        session.run(self._ops.broadcast)
        self._position.probe(session)
        if (saved := self._plan.saved_folder) is not None:
            for part in parts:
                part.restore(session, saved)
        self._graph.start(session, self._position.step)

    def _checkpointer(
        self, session: Session, own: SavePolicy, parts: Sequence[Resumable]
    ) -> Checkpointer:
        plan, saver = self._plan, self._model.spec.scaffold.saver
        # On many workers, a hook that looks for the checkpoint could not have all of them commit.
        has_reader = own.has_readers or (self._ops.has_own_hooks and plan.collective.size > 1)
        may_defer = plan.config.async_checkpoints and not has_reader
        may_copy = may_defer and not self._run_hooks.sees_checkpoints
        snapshot = self._ops.snapshot if may_copy else None
        policy = dataclasses.replace(
            own,
            parts=[self._run_hooks, *parts],
            inexact_causes=lambda: self._inexact_causes(own),
        )
        deferral = Deferral.agreed(plan.collective, may_defer, snapshot)
        checkpointer = Checkpointer(
            session,
            plan,
            policy,
            deferral,
            saver=saver,
            meta_graph=self._ops.meta_graph,
            drift=self._ops.drift,
        )
        self._cleanup.callback(checkpointer.close)
        self._cleanup.enter_context(
            checkpoint_readers.before_each_search(checkpointer.finish_for_a_reader)
        )
        return checkpointer

    def _controller(
        self, session: Session, coordinator: Any, loop: LoopPlan, checkpointer: Checkpointer
    ) -> Controller:
        plan, graph, recorder = self._plan, self._graph, self._plan.recorder
        schedule = _schedule(plan)
        hooks = HookRunner(self._step_hooks, self._watcher, plan.setup.stop_request)
        sync = WorkerSync(
            plan.collective,
            request=plan.setup.stop_request,
            signal=plan.signal,
            checkpoint_every_secs=loop.saving.every_secs,
            every_step=self._is_watched,
            is_written=checkpointer.is_written,
        )
        runner = StepRunner(
            session,
            coordinator,
            plan,
            ops=self._ops,
            position=self._position,
            hooks=hooks if self._is_watched else None,
            schedule=schedule,
        )
        first_steps = FirstSteps(
            plan.state.step, watch=plan.stopwatch, find_warnings=self._warnings
        )
        profiled_steps = plan.config.profile_steps if plan.collective.rank == 0 else None
        profiler = Profiler(profiled_steps, plan.directory.path)
        self._cleanup.callback(first_steps.close)
        self._cleanup.callback(profiler.close)

        def report(step: int, loss: float) -> None:
            metrics = {"loss": loss}
            if graph.loss_scale is not None:
                metrics["loss_scale"] = float(session.run(graph.loss_scale))
            recorder.training(step, metrics, self._model.summary_tags)

        def save(state: RunState) -> None:
            checkpointer.save(state)
            sync.note_checkpoint()

        if schedule.checkpoints_between_validations():
            checkpointer.expect_snapshots()
        actions = [
            Notify(first_steps.check),
            Notify(lambda state: profiler.before_step(state.step + 1)),
            Notify(recorder.advance),
            *action_lists.for_any_run(
                schedule,
                report=report,
                is_pending=checkpointer.is_pending,
                commit=checkpointer.finish,
            ),
            *loop.actions(schedule, checkpointer, save),
        ]
        return Controller(
            state=plan.state,
            schedule=schedule,
            runner=runner,
            sync=sync,
            actions=actions,
            save=save,
            can_save=lambda: not checkpointer.is_broken,
            finish_saving=checkpointer.finish_after_failure,
            stopwatch=plan.stopwatch,
        )

    def _inexact_causes(self, own: SavePolicy) -> Iterator[str]:
        graph, watcher = self._graph, self._watcher
        ops = graph.ops | watcher.changing_ops
        if len(ops) != self._ops.examined[0]:  # It takes a moment in a large graph.
            causes = exactness.inexact_causes(
                ops, replaced=graph.replaced_ops, saved=self._ops.saved_state
            )
            self._ops.examined = len(ops), list(causes)
        yield from self._ops.examined[1]
        if graph.raced_for:
            yield (
                f"ops of a step race for '{graph.raced_for[0]}' (make one of them wait for the "
                "other with tf.control_dependencies)"
            )
        yield from hook_list.inexact_causes(self._hooks)
        yield from self._position.inexact_causes
        yield from own.inexact_causes()
        yield from watcher.inexact_causes

    def _warnings(self) -> Iterator[str]:
        if self._ops.has_had_steps:
            return
        self._ops.has_had_steps = True
        run_ops = self._graph.ops | self._watcher.ops_run
        yield from mistakes.in_training(
            self._graph.loss, run_ops, has_hooks=self._ops.has_own_hooks
        )
        collective = self._plan.collective
        if not (self._plan.config.auto_wrap or self._plan.distribution.has_own_inputs):
            yield from self._ops.python.warnings(collective.size)

    def _check_signal(self) -> None:
        if self._plan.signal.signal_number:
            raise Interrupted(self._plan.signal.signal_number)


def _schedule(plan: Plan) -> Schedule:
    config, run_config = plan.config, plan.estimator.config
    first, last = config.profile_steps or (0, 0)
    return Schedule(
        max_steps=plan.max_steps,
        report_every=run_config.log_step_count_steps or _DEFAULT_REPORT_EVERY,
        validate_every=config.validate_every,
        checkpoint_every=config.checkpoint_every,
        summarize_every=run_config.save_summary_steps or None,
        patience=config.early_stopping.patience,
        pauses=(first - 1, last),
        increment=plan.state.step_increment,
    )


def _close(session: Session, coordinator: Any) -> None:
    """Estimator leaves a session open if a hook's `after_create_session` raises."""
    coordinator.request_stop()
    with contextlib.suppress(Exception):  # A thread's error has been raised already.
        coordinator.join(stop_grace_period_secs=5, ignore_live_threads=True)
    session.close()
