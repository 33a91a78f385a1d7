"""Runs one of a script's calls of `train` on the loop, on every worker, with stock's meaning."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster import agreement, jobs
from estimator_harness.compat.patches import file_events, script_calls
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators, sessions, strategies
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Coordinator, Hook, Session
from estimator_harness.errors import Interrupted
from estimator_harness.estimator import distribution, seeding, trainer
from estimator_harness.estimator.distribution import Distribution, Rebuild
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import LoopPlan, ModelPlan, OnSession, Plan
from estimator_harness.estimator.reporting.recorder import NullRecorder, Recorder
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.gradients import optimizers
from estimator_harness.loading import importing
from estimator_harness.loop.state import (
    INPUT_ENDED,
    JOINED_BATCHES,
    REPLICAS,
    RunState,
    TrainProgress,
)
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.objects.state import ObjectState
from estimator_harness.parallel.global_batch import DifferentBatches
from estimator_harness.runs import lifecycle
from estimator_harness.scripts import randomness
from estimator_harness.scripts.calls import Chief, OtherCall, TrainArguments, TrainStart
from estimator_harness.scripts.listeners import Listeners
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.python_state import PythonState
from estimator_harness.scripts.reuse.training import TrainingReuse
from estimator_harness.scripts.saving import ScriptLoop
from estimator_harness.signals import StopSignal
from estimator_harness.storage.scripts.model_dir import ModelDir

_CADENCE = (
    *("save_checkpoints_steps", "save_checkpoints_secs"),
    *("save_summary_steps", "log_step_count_steps"),
)


class ScriptTraining:
    def __init__(
        self,
        process: Process,
        arguments: TrainArguments,
        start: TrainStart,
        saved_step: int | None,
        stop: StopSignal,
        chief: Chief | None,
        reuse: TrainingReuse | None = None,
    ) -> None:
        # A listener expects the calls that a new graph brings.
        self._on_the_loop = (
            reuse.on_the_loop if reuse and not arguments.listeners else trainer.on_the_loop
        )
        self._process, self._arguments, self._start, self._chief = process, arguments, start, chief
        self._model_dir = ModelDir(start.model_dir)
        chosen = distribution.choose(
            arguments.estimator.config, process.collective, process.cluster
        )
        self._plan = self._make_plan(saved_step, stop, chosen)
        # The state in which this task's own input has left the global generators.
        self._own_globals: dict[str, Any] | None = None
        # The states that its input starts from, where they are not rank 0's.
        self._first_own_globals: dict[str, Any] = {}
        if process.cluster:
            source, rank = process.randomness, process.collective.rank
            seedings = process.collective.broadcast_object("seedings", source.seedings)
            if rank:
                self._first_own_globals = source.own_globals(
                    seedings, start.identity, "input", rank
                )
        # Until the session is there, Estimator finds the checkpoint that this call goes on from.
        self._pointer_override = contextlib.ExitStack()
        # From the first hook's `begin` to the end of the call.
        self._for_hooks = contextlib.ExitStack()
        self._input_has_drawn: Callable[[], bool] = lambda: False

    def _make_plan(self, saved_step: int | None, stop: StopSignal, chosen: Distribution) -> Plan:
        process, start, chief, run = self._process, self._start, self._chief, self._model_dir.run
        state = RunState(start.first_step, start.first_step, call=TrainProgress())
        if saved_step is not None:
            state = run.checkpoints.state(saved_step)
        # The input will end again, after the same draws as before.
        if state.stop_reason == INPUT_ENDED:
            state.stop_reason = None
        recorder = NullRecorder()
        if chief:
            recorder = Recorder(
                run,
                chief.record,
                process.config,
                model_dir=self._model_dir.path,
                eval_dir=None,
                may_repeat_steps=chief.may_repeat_steps,
            )
        return Plan(
            estimator=self._arguments.estimator,
            input_fn=self._arguments.input_fn,
            hooks=self._arguments.hooks,
            setup=TrialSetup(
                config=process.config,
                collective=process.collective,
                run_path=run.path,
                first_step=state.step,
                opened_checkpoints={},
            ),
            directory=run,
            state=state,
            max_steps=None,
            saved_step=saved_step,
            initial_prefix=start.prefix,
            needs_steps=False,
            distribution=distribution.for_state(chosen, state, process.collective),
            recorder=recorder,
            signal=stop,
            stopwatch=Stopwatch(chief.record.seconds if chief else {}, since=time.monotonic()),
        )

    def run(self) -> None:
        """Raises Interrupted if a signal has come before the call's end."""
        process, plan, estimator = self._process, self._plan, self._plan.estimator
        if process.request.job or process.collective.host_count > 1:
            agreement.check_code(process.collective, _sources())
        run_config = estimators.local_config(estimator.config)
        session_config = trainer.for_this_worker(run_config.session_config)
        run_config = run_config.replace(session_config=session_config)
        if process.cluster:  # A script may set these for its chief alone.
            cadence = {name: getattr(run_config, name) for name in _CADENCE}
            run_config = run_config.replace(**plan.collective.broadcast_object("cadence", cadence))
        fields = estimators.configured_fields(
            run_config, strategies.for_evaluation(estimator.config)
        )
        with contextlib.ExitStack() as stack:
            if process.cluster and not plan.distribution.cluster_config:
                stack.enter_context(jobs.without_cluster())
            stack.enter_context(process.turns.training())
            stack.enter_context(lifecycle.explaining_failures(plan.directory, plan.config))
            stack.enter_context(sessions.op_determinism(plan.config.deterministic))
            stack.enter_context(overriding(estimator, **fields))
            if process.collective.size > 1 and plan.distribution.kind != REPLICAS:
                optimizers.wrap_existing()
                stack.enter_context(optimizers.wrapping_all())
            stack.enter_context(
                estimators.with_final_loss(estimator, lambda: self._plan.state.last_loss)
            )
            plan.directory.check_is_shared(plan.collective)
            plan = self._train()
        if plan.state.signal_number:  # The listeners' `end` is left to the resume.
            raise Interrupted(plan.state.signal_number)
        process.randomness.move_to(self._start.identity, "end")
        if self._input_has_drawn() and plan.state.stop_reason != INPUT_ENDED:
            # How far its threads have read ahead is a matter of timing.
            seeding.seed_globals(process.randomness.seed_for(self._start.identity, "globals"))

    def _train(self) -> Plan:
        """Trains, and starts over if the model or the first step needs another distribution."""
        while True:
            plan = self._plan
            try:
                task = plan.collective.rank if plan.distribution.has_own_inputs else 0
                with (
                    self._process.randomness.as_task(task),
                    self._on_the_loop(plan, self._plan_model, around_input=self._build_input),
                ):
                    self._call_train()
                return plan
            except Rebuild as rebuild:
                kind = rebuild.kind
            except DifferentBatches:
                if not self._process.cluster or plan.state.step > plan.state.first_step:
                    raise
                kind = JOINED_BATCHES
            chosen = plan.distribution.as_kind(kind, plan.collective)
            self._plan = self._make_plan(None, plan.signal, chosen)

    def _call_train(self) -> None:
        process, start, plan = self._process, self._start, self._plan
        process.randomness.load(start.random)
        process.randomness.move_to(start.identity)
        latest = start.prefix
        if plan.saved_step is not None:
            latest = plan.directory.checkpoints.prefix(plan.saved_step)
        listed = script_calls.listed_checkpoints(start.model_dir)
        file = self._model_dir.write_pointer_override(plan.collective.rank, latest, listed)
        with self._for_hooks, self._pointer_override as stack:
            stack.enter_context(process.reading_as_pointer(start.model_dir, file))
            self._arguments.stock_train(plan.input_fn)

    def _show_cluster(self) -> None:
        """Estimator has set its session up as for a lone process. Hooks may ask who is chief."""
        if own := self._plan.distribution.cluster_config:
            self._for_hooks.enter_context(estimators.seeing_cluster(self._plan.estimator, own))

    def _build_input(self, build: Callable[[], ModelInput]) -> ModelInput:
        """The workers take turns, since an input_fn may download or convert its data."""

        def build_and_check() -> tuple[ModelInput, bool]:
            source = self._build_own(build) if self._plan.distribution.has_own_inputs else build()
            return source, self._chief is None or self._chief.accepts_input()

        source, is_accepted = self._process.turns.one_by_one(build_and_check)
        if not self._plan.collective.broadcast_object("same call", is_accepted):
            raise OtherCall
        return source

    def _build_own(self, build: Callable[[], ModelInput]) -> ModelInput:
        """Builds the input with this task's own random numbers, as in stock.

        The shared generators are then restored, so that the model draws the same on all tasks.
        """
        shared = randomness.globals_state()
        randomness.set_globals_state(shared | self._first_own_globals)
        source = build()
        self._own_globals = randomness.globals_state()
        randomness.set_globals_state(shared)
        return source

    def _plan_model(
        self, plan: Plan, model: ModelGraph, chief_hooks: Sequence[Hook], hooks: Sequence[Hook]
    ) -> ModelPlan:
        given = [*chief_hooks, *hooks]
        listeners, run_config = self._arguments.listeners, plan.estimator.config
        own_savers = list(filter(stock_hooks.is_saver, given))
        has_cadence = bool(run_config.save_checkpoints_steps or run_config.save_checkpoints_secs)
        if listeners and not own_savers and not has_cadence:
            raise ValueError(
                "There should be a CheckpointSaverHook to use saving_listeners. Set the "
                "RunConfig's save_checkpoints_steps or save_checkpoints_secs."
            )
        if own_savers:  # As with stock, it does all the saving, and gets the listeners.
            stock_hooks.add_listeners(own_savers[0], listeners)
        objects = self._process.object_state([*given, *listeners], "checkpoint")
        for hook in given:
            stock_hooks.count_from(hook, plan.state.first_step)
        if plan.collective.rank:
            chief_hooks, hooks = [], [hook for hook in hooks if not stock_hooks.is_saver(hook)]
        saver_hook = _InPlaceOfTheSaver(
            [] if own_savers else listeners,
            is_chief=plan.collective.rank == 0,
            on_begin=self._show_cluster,
            on_session=self._pointer_override.close,
        )
        # The tasks of a cluster may differ in these, and rank 0 is the one that saves.
        own = bool(saver_hook.listeners), has_cadence and not own_savers
        has_listeners, saves_as_stock = plan.collective.broadcast_object("saving", own)
        on_graph = functools.partial(
            self._add_ops,
            hooks=[*chief_hooks, *hooks],
            objects=objects,
            saver_hook=saver_hook,
            saves_as_stock=saves_as_stock,
            has_listeners=has_listeners,
        )
        return ModelPlan(
            plan=plan,
            chief_hooks=chief_hooks,
            hooks=hooks,
            first_hooks=[saver_hook],
            listeners=listeners,
            on_graph=on_graph,
        )

    def _add_ops(
        self,
        ops: LoopOps,
        watcher: HookSession,
        cleanup: contextlib.ExitStack,
        *,
        hooks: Sequence[Hook],
        objects: ObjectState,
        saver_hook: "_InPlaceOfTheSaver",
        saves_as_stock: bool,
        has_listeners: bool,
    ) -> OnSession:
        process, plan, global_step = self._process, self._plan, ops.step_value
        watcher.saves_all_hooks = True
        if self._own_globals:
            randomness.set_globals_state(self._own_globals)
        is_own = plan.collective.rank > 0 and plan.distribution.has_own_inputs
        python = PythonState(
            objects,
            plan.state,
            process.randomness,
            calls_python=ops.python.is_called,
            is_own=is_own,
        )
        self._input_has_drawn = python.input_has_drawn

        def on_session(session: Session) -> LoopPlan:
            objects.include_new_objects()  # Those that a hook's `begin` has made.
            read = sessions.fast_callable(session, {"step": global_step}, is_inline=True)
            loop = ScriptLoop(
                plan=plan,
                start=self._start,
                model_dir=self._model_dir,
                chief=self._chief,
                hooks=hooks,
                python=python,
                listeners=Listeners(
                    listeners=saver_hook.listeners,
                    exist=has_listeners,
                    shares_python_state=not is_own,
                    hooks=hooks,
                    step_increment=plan.distribution.step_increment,
                    process=process,
                    call_identity=self._start.identity,
                    session=session,
                    watcher=watcher,
                    python=python,
                    broadcast=ops.broadcast,
                ),
                saver=ops.model.spec.scaffold.saver,
                saves_as_stock=saves_as_stock,
                global_step=lambda: int(read()["step"]),
            )
            if plan.saved_step is None:
                loop.begin(session, self._limit(loop.global_step(), hooks))
            saver_hook.on_end = loop.end_listeners
            return loop.loop_plan()

        return on_session

    def _limit(self, first_step: int, hooks: Sequence[Hook]) -> int | None:
        """The tasks of a cluster may have limits of their own, and train until the last one."""
        own = self._arguments.limit(first_step)
        if not self._plan.distribution.has_own_inputs:
            return own
        # A StopAtStepHook expects the global step to advance by one, and would stop too late.
        own = min(filter(None, [own, *map(stock_hooks.last_step, hooks)]), default=None)
        limits = self._plan.collective.all_gather_object("limit", own)
        return max(filter(None, limits), default=None)


class _InPlaceOfTheSaver(tf.compat.v1.train.SessionRunHook):
    """Calls the listeners' `begin` and `end` at the time when stock's saver hook would."""

    def __init__(
        self,
        listeners: Sequence[Any],
        *,
        is_chief: bool,
        on_begin: Callable[[], None],
        on_session: Callable[[], None],
    ) -> None:
        self.listeners, self._is_chief = listeners, is_chief
        self._on_begin, self._on_session = on_begin, on_session
        # Set once there is a loop.
        self.on_end: Callable[[], None] = lambda: None

    def begin(self) -> None:
        self._on_begin()
        if self._is_chief:
            for listener in self.listeners:
                listener.begin()

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        self._on_session()

    def end(self, session: Session) -> None:
        self.on_end()


def _sources() -> dict[str, str]:
    """The checksums of the script and of the modules that it has imported."""
    with file_events.unobserved():
        script = importing.file_of(sys.modules["__main__"])
        sources = importing.local_sources(script.parent if script else Path.cwd())
        return sources | ({"the script": importing.checksum(script)} if script else {})
