"""Adds the loop's ops to a graph, and brings Estimator's session to where the run stands."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat import autotuner
from estimator_harness.compat import hooks as stock_hooks
from estimator_harness.embedding.graph_tables import TrainingTables
from estimator_harness.errors import Interrupted
from estimator_harness.estimator import exactness, hook_list, mistakes, replicas, seeding, variables
from estimator_harness.estimator.assembly import build_controller
from estimator_harness.estimator.checkpointer import Checkpointer
from estimator_harness.estimator.hook_runner import HookRunner, watches_steps
from estimator_harness.estimator.hook_session import HookSession
from estimator_harness.estimator.hook_state import RunHookState, StockHookState
from estimator_harness.estimator.input_position import InputPosition
from estimator_harness.estimator.inputs import ModelInput
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.train_graph import ModelGraph, TrainGraph
from estimator_harness.estimator.validation import Validator
from estimator_harness.estimator.warm_start import WarmStart
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger
from estimator_harness.storage.checkpoint_folder import Resumable


class TrainingSession:
    """Made while the graph can still be changed. The control hook calls its methods in order."""

    def __init__(
        self,
        job: TrainingJob,
        model: ModelGraph,
        *,
        source: ModelInput,
        tables: TrainingTables,
        hooks: Sequence[Any],
        worker_state: set[tf.Operation],
        warm_start: WarmStart | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        config, collective, saved = job.config, job.collective, job.saved_folder
        self._job, self._model, self._tables, self._hooks = job, model, tables, hooks
        self._warm_start = warm_start
        self._cleanup = cleanup
        self._at_end: list[Callable[[], None]] = []
        self._listeners = job.definition.train_spec.saving_listeners if not collective.rank else ()
        self._run_hooks = RunHookState([*hooks, *job.definition.eval_spec.hooks])
        for hook in reversed(self._run_hooks.hooks):
            cleanup.callback(hook.on_trial_close)
        if saved:  # Before the session, so that a hook has its state when it first sees one.
            self._run_hooks.restore(None, saved)
        for listener in self._listeners:
            listener.begin()

        self._has_own_hooks = not all(map(stock_hooks.is_stock, hooks))
        own_objects = variables.of_this_worker(
            model, collective.rank, has_hooks=self._has_own_hooks
        )
        omitted = variables.OmittedVariables(model.spec.scaffold)
        self._graph = TrainGraph(
            model,
            accumulate_steps=config.accumulate_steps,
            rank=collective.rank,
            first_step=job.state.step,
            has_hooks=self._has_own_hooks,
        )
        self._saved_state = variables.saved_state(own_objects) | tables.state
        self._examined: tuple[int, list[str]] = 0, []
        self._python = seeding.TrainingPython(
            ancestry.ancestors(filter(None, [self._graph.train_op, source.initializer]))
        )
        self._validator = Validator(
            job.definition,
            job.setup,
            tables,
            max_batches=job.max_validation_batches,
            training_calls_python=self._python.is_called,
            has_exports=bool(
                job.exports.plan.after_each_validation or job.exports.plan.when_better
            ),
        )
        cleanup.callback(self._validator.close)
        self._validator.check_can_rank()
        self._position = InputPosition(
            source,
            model.ops,
            config,
            repeated=job.max_steps is not None,
            check_signal=self._check_signal,
        )
        self._watcher = HookSession(self._graph, self._position.extra_reads, source.initializer)
        self._watching = cleanup.enter_context(contextlib.ExitStack())
        self._broadcast = replicas.broadcast_op(model.variables, collective)
        self._drift = replicas.DriftCheck(
            [each for each in model.variables if each.op not in worker_state],
            collective,
            bit_exact=config.deterministic,
        )
        self._parts: list[Resumable] = [
            omitted,
            tables,
            self._position,
            variables.WorkerVariables(own_objects, saved, collective.size),
            self._watcher,
            StockHookState(hooks),
        ]
        cleanup.enter_context(omitted.restored_with_the_model(saved))
        self._python.seed(config.seed, collective.rank)

    def open(self, session: Any, coordinator: Any) -> None:
        autotuner.close_promptly(session)
        self._cleanup.callback(_close, session, coordinator)
        self._graph.start(session, 0)  # A hook, or an input that is skipped ahead, may draw.
        self._watching.enter_context(self._watcher.watching(session))

    def run(self, session: Any, coordinator: Any) -> None:
        self._watching.close()
        job = self._job
        self._restore(session)
        checkpointer = Checkpointer(
            session,
            directory=job.directory,
            config=job.config,
            collective=job.collective,
            recorder=job.recorder,
            request=job.setup.stop_request,
            saver=self._model.spec.scaffold.saver,
            parts=[self._run_hooks, *self._parts],
            drift=self._drift,
            listeners=self._listeners,
            inexact_causes=lambda: list(self._inexact_causes()),
            has_stock_readers=bool(self._listeners or job.exports.plan.after_each_validation),
            saved_step=job.saved_step,
        )
        checkpointer.point_at_latest()
        checkpointer.share_inexact_causes()
        if job.collective.rank == 0:
            job.directory.write_opened_checkpoints(job.setup.opened_checkpoints)
        self._cleanup.callback(job.recorder.close)
        job.recorder.start(job.state, job.eval_dir, session.graph)
        self._cleanup.enter_context(job.signal.deferred())
        self._at_end.append(checkpointer.point_at_latest)
        is_watched = any(map(watches_steps, self._hooks))
        hooks = HookRunner(self._hooks, self._watcher, job.setup.stop_request)
        build_controller(
            job,
            session,
            coordinator,
            model=self._model,
            graph=self._graph,
            position=self._position,
            hooks=hooks if is_watched else None,
            validator=self._validator,
            checkpointer=checkpointer,
            find_warnings=self._warnings,
            cleanup=self._cleanup,
        ).run()

    def end(self, session: Any) -> None:
        for listener in self._listeners:
            listener.end(session, self._job.state.step)
        for call in self._at_end:
            call()

    def _restore(self, session: Any) -> None:
        """Estimator has restored the model's variables, and the hooks have seen the session."""
        saved = self._job.saved_folder
        if saved and self._watcher.changes:
            # Such as a hook that loads pretrained weights at every start.
            logger.info("A hook has changed variables at the start, so they are restored again.")
            self._model.spec.scaffold.saver.restore(session, saved.prefix)
        session.run(self._broadcast)
        self._position.probe(session)
        if saved is None:
            self._tables.start(session, self._warm_start and self._warm_start.prefix)
            if self._warm_start:
                self._warm_start.release()
        else:
            for part in self._parts:
                part.restore(session, saved)
        self._graph.start(session, self._position.batches)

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
        for part in (self._position, self._validator, watcher):
            yield from part.inexact_causes

    def _warnings(self) -> Iterator[str]:
        run_ops = self._graph.ops | self._watcher.ops_run
        yield from mistakes.in_training(self._graph.loss, run_ops, has_hooks=self._has_own_hooks)
        yield from self._python.warnings(self._job.collective.size)

    def _check_signal(self) -> None:
        if self._job.signal.signal_number:
            raise Interrupted(self._job.signal.signal_number)


def _close(session: Any, coordinator: Any) -> None:
    """Estimator leaves a session open if a hook's `after_create_session` raises."""
    coordinator.request_stop()
    with contextlib.suppress(Exception):  # A thread's error has been raised already.
        coordinator.join(stop_grace_period_secs=5, ignore_live_threads=True)
    session.close()
