"""Adds the loop's ops to a graph, and brings Estimator's session to where the run stands."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from estimator_harness.compat.patches import checkpoint_readers
from estimator_harness.compat.private import autotuner, estimators
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import Interrupted
from estimator_harness.estimator import seeding
from estimator_harness.estimator.assembly import build_controller
from estimator_harness.estimator.checkpointing import variables
from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer
from estimator_harness.estimator.checkpointing.snapshot import Snapshot
from estimator_harness.estimator.checks import exactness, mistakes, replicas
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.hooks.hook_runner import HookRunner, watches_steps
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.hooks.hook_state import RunHookState, StockHookState
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.input.position import InputPosition
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.train_graph import ModelGraph, TrainGraph
from estimator_harness.estimator.workflow import GraphParts, Workflow
from estimator_harness.graphs import ancestry, determinism
from estimator_harness.storage.checkpoint_folder import Resumable


class TrainingSession:
    """Made while the graph can still be changed. The control hook calls its methods in order."""

    def __init__(
        self,
        job: TrainingJob,
        workflow: Workflow,
        model: ModelGraph,
        *,
        source: ModelInput,
        tables: TrainingTables,
        chief_hooks: Sequence[Any],
        hooks: Sequence[Any],
        cleanup: contextlib.ExitStack,
    ) -> None:
        config, collective, saved = job.config, job.collective, job.saved_folder
        hooks = [*chief_hooks, *hooks]
        self._job, self._workflow, self._model, self._hooks = job, workflow, model, hooks
        self._cleanup = cleanup
        self._at_end: list[Callable[[], None]] = []
        self._run_hooks = RunHookState([*hooks, *workflow.validation_hooks])
        for hook in reversed(self._run_hooks.hooks):
            cleanup.callback(hook.on_trial_close)
        if saved:  # Before the session, so that a hook has its state when it first sees one.
            self._run_hooks.restore(None, saved)

        self._has_own_hooks = not all(map(stock_hooks.is_stock, hooks))
        own_objects = variables.of_this_worker(
            model, collective.rank, has_hooks=self._has_own_hooks
        )
        omitted = variables.OmittedVariables(model.spec.scaffold)
        self._graph = TrainGraph(
            model,
            input_rank=0 if config.auto_wrap else collective.rank,
            first_step=job.state.step,
            # So that the model's graph is the same on all workers.
            has_hooks=any(collective.all_gather_object("own hooks", self._has_own_hooks)),
        )
        self._saved_state = variables.saved_state(own_objects) | tables.state
        self._examined: tuple[int, list[str]] = 0, []
        self._python = seeding.TrainingPython(
            ancestry.ancestors(filter(None, [self._graph.train_op, source.initializer])),
            model_ops=model.ops - model.input_ops,
        )
        self._position = InputPosition(
            source,
            model.ops,
            config,
            first_step=job.state.first_step,
            repeated=job.max_steps is not None,
            check_signal=self._check_signal,
        )
        self._watcher = HookSession(
            self._graph, model.batch, self._position.extra_reads, source.initializer
        )
        self._watcher.chief_hooks = chief_hooks
        self._watching = cleanup.enter_context(contextlib.ExitStack())
        self._broadcast = replicas.broadcast_op(model.variables, collective)
        self._drift = replicas.DriftCheck(
            model.variables, collective, bit_exact=config.deterministic
        )
        cleanup.enter_context(omitted.restored_with_the_model(saved))
        self._workflow_session = workflow.begin(
            GraphParts(
                model=model,
                tables=tables,
                hooks=hooks,
                python=self._python,
                watcher=self._watcher,
                cleanup=cleanup,
            )
        )
        self._parts: list[Resumable] = [
            omitted,
            tables,
            self._position,
            variables.WorkerVariables(own_objects, saved, collective.size),
            self._watcher,
            StockHookState(hooks),
            *self._workflow_session.parts,
        ]
        if config.deterministic:
            determinism.make_runnable(model.spec.loss.graph)
        self._graph.finish(collective, config, job.state.first_step)
        self._is_watched = any(
            collective.all_gather_object("hooks", any(map(watches_steps, hooks)))
        )
        if parallel := self._graph.parallel:
            self._parts.append(parallel)
            if self._is_watched:
                parallel.expect_hooks()
        collective.prepare_session(
            model.spec.loss.graph, estimators.session_config(workflow.estimator)
        )

    def open(self, session: Any, coordinator: Any) -> None:
        autotuner.close_promptly(session)
        self._cleanup.callback(_close, session, coordinator)
        self._graph.start(session, 0)  # A hook, or an input that is skipped ahead, may draw.
        self._watching.enter_context(self._watcher.watching(session))

    def run(self, session: Any, coordinator: Any) -> None:
        self._watching.close()
        job = self._job
        self._restore(session)
        checkpointer = self._checkpointer(session)
        checkpointer.point_at_latest()
        checkpointer.share_inexact_causes()
        if job.collective.rank == 0:
            job.directory.write_opened_checkpoints(job.setup.opened_checkpoints)
        self._cleanup.callback(job.recorder.close)
        job.recorder.start(job.state, session.graph)
        self._cleanup.enter_context(job.signal.deferred())
        self._at_end.append(checkpointer.point_at_latest)
        hooks = HookRunner(self._hooks, self._watcher, job.setup.stop_request)
        build_controller(
            job,
            self._workflow,
            self._workflow_session,
            session,
            coordinator,
            model=self._model,
            graph=self._graph,
            position=self._position,
            hooks=hooks if self._is_watched else None,
            checkpointer=checkpointer,
            find_warnings=self._warnings,
            cleanup=self._cleanup,
        ).run()

    def _checkpointer(self, session: Any) -> Checkpointer:
        job, workflow, saver = self._job, self._workflow_session, self._model.spec.scaffold.saver
        # On many workers, a hook that looks for the checkpoint could not have all of them commit.
        has_reader = workflow.has_readers or (self._has_own_hooks and job.collective.size > 1)
        may_defer = job.config.async_checkpoints and not has_reader
        may_copy = may_defer and not self._run_hooks.sees_checkpoints
        checkpointer = Checkpointer(
            session,
            directory=job.directory,
            config=job.config,
            collective=job.collective,
            recorder=job.recorder,
            request=job.setup.stop_request,
            saver=saver,
            parts=[self._run_hooks, *self._parts],
            drift=self._drift,
            listeners=workflow.listeners,
            inexact_causes=lambda: list(self._inexact_causes()),
            writes_meta_graph=workflow.writes_meta_graph,
            publisher=workflow.publisher,
            saved_step=job.saved_step,
            may_defer=may_defer,
            snapshot=Snapshot.of(session, saver) if may_copy else None,
        )
        self._cleanup.callback(checkpointer.close)
        self._cleanup.enter_context(
            checkpoint_readers.before_each_search(checkpointer.finish_for_a_reader)
        )
        return checkpointer

    def end(self, session: Any) -> None:
        self._workflow_session.end(session)
        for call in self._at_end:
            call()

    def _restore(self, session: Any) -> None:
        """Estimator has restored the model's variables, and the hooks have seen the session."""
        saved = self._job.saved_folder
        self._workflow_session.restore(session)
        session.run(self._broadcast)
        self._position.probe(session)
        if saved is not None:
            for part in self._parts:
                part.restore(session, saved)
        self._graph.start(session, self._position.step)

    def _inexact_causes(self) -> Iterator[str]:
        graph, watcher = self._graph, self._watcher
        ops = graph.ops | watcher.changing_ops
        if len(ops) != self._examined[0]:  # It takes a moment in a large graph.
            causes = exactness.inexact_causes(
                ops, replaced=graph.replaced_ops, saved=self._saved_state
            )
            self._examined = len(ops), list(causes)
        yield from self._examined[1]
        yield from hook_list.inexact_causes(self._hooks)
        yield from self._position.inexact_causes
        yield from self._workflow_session.inexact_causes()
        yield from watcher.inexact_causes

    def _warnings(self) -> Iterator[str]:
        run_ops = self._graph.ops | self._watcher.ops_run
        yield from mistakes.in_training(self._graph.loss, run_ops, has_hooks=self._has_own_hooks)
        collective = self._job.collective
        if not self._job.config.auto_wrap:
            yield from self._python.warnings(collective.size)

    def _check_signal(self) -> None:
        if self._job.signal.signal_number:
            raise Interrupted(self._job.signal.signal_number)


def _close(session: Any, coordinator: Any) -> None:
    """Estimator leaves a session open if a hook's `after_create_session` raises."""
    coordinator.request_stop()
    with contextlib.suppress(Exception):  # A thread's error has been raised already.
        coordinator.join(stop_grace_period_secs=5, ignore_live_threads=True)
    session.close()
