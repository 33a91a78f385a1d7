"""A managed script's part in the loop: one call of `train`, with stock's meaning."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import script_calls
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.estimator.workflow import GraphParts
from estimator_harness.scripts.calls import TrainArguments, TrainStart
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.session import Chief, ScriptSession, TrainingCall
from estimator_harness.storage.model_dir import ModelDir


class OtherCall(BaseException):
    """The input is not that of the call which was to be resumed. Every worker raises it."""


class ScriptWorkflow:
    needs_steps = False
    validation_hooks: Sequence[Any] = ()

    def __init__(
        self,
        process: Process,
        job: TrainingJob,
        arguments: TrainArguments,
        start: TrainStart,
        chief: Chief | None,
    ) -> None:
        self.estimator = arguments.estimator
        self.hooks: Sequence[Any] = arguments.hooks
        self.session: ScriptSession | None = None
        self._process, self._job, self._arguments, self._start = process, job, arguments, start
        self._model_dir, self._chief = ModelDir(start.model_dir), chief
        self._stand_in = contextlib.ExitStack()

    def scale_setting(self) -> None:
        return None

    def call_train(self) -> None:
        process, start, job = self._process, self._start, self._job
        process.randomness.load(start.random)
        process.randomness.move_to(start.identity)
        latest = start.prefix
        if job.saved_step is not None:
            latest = job.directory.checkpoints.prefix(job.saved_step)
        listed = script_calls.listed_checkpoints(start.model_dir)
        file = self._model_dir.write_stand_in(job.collective.rank, latest, listed)
        with self._stand_in:
            self._stand_in.enter_context(process.reading_as_pointer(start.model_dir, file))
            self._arguments.stock_train(self._arguments.input_fn)

    def build_input(self, build: Callable[[Callable[..., Any]], ModelInput]) -> ModelInput:
        """In turns, since an input_fn may download or convert its data."""

        def build_and_check() -> tuple[ModelInput, bool]:
            source = build(self._arguments.input_fn)
            return source, self._chief is None or self._chief.accepts_input()

        source, is_accepted = self._process.turns.one_by_one(build_and_check)
        if not self._job.collective.broadcast_object("same call", is_accepted):
            raise OtherCall
        return source

    def check(self, model: ModelGraph, hooks: Sequence[Any]) -> None:
        listeners, run_config = self._arguments.listeners, self.estimator.config
        own_savers = [*filter(stock_hooks.is_saver, hooks)]
        has_cadence = run_config.save_checkpoints_steps or run_config.save_checkpoints_secs
        if own_savers:  # As with stock, it does all the saving, and gets the listeners.
            stock_hooks.add_listeners(own_savers[0], listeners)
        elif listeners and not has_cadence:
            raise ValueError(
                "There should be a CheckpointSaverHook to use saving_listeners. Set the "
                "RunConfig's save_checkpoints_steps or save_checkpoints_secs."
            )
        self._call = TrainingCall(
            arguments=dataclasses.replace(
                self._arguments, listeners=[] if own_savers else listeners
            ),
            start=self._start,
            model_dir=self._model_dir,
            saves_as_stock=bool(has_cadence and not own_savers),
            objects=self._process.object_state([*hooks, *listeners], "checkpoint"),
            chief=self._chief,
        )

    def adapt_hooks(self, hooks: Sequence[Any]) -> list[Any]:
        for hook in hooks:
            stock_hooks.count_from(hook, self._job.state.first_step)
        is_chief = self._job.collective.rank == 0
        return [hook for hook in hooks if is_chief or not stock_hooks.is_saver(hook)]

    def first_hooks(self, cleanup: contextlib.ExitStack) -> list[Any]:
        listeners = () if self._job.collective.rank else self._call.arguments.listeners
        return [_InPlaceOfTheSaver(listeners, self._stand_in.close, self._end_listeners)]

    def begin(self, graph: GraphParts) -> ScriptSession:
        self.session = ScriptSession(self._process, self._job, self._call, graph)
        return self.session

    def is_finished(self) -> bool:
        return False  # After a signal, the listeners' `end` is left to the resume.

    def _end_listeners(self) -> None:
        assert self.session is not None
        self.session.end_listeners()


class _InPlaceOfTheSaver(tf.compat.v1.train.SessionRunHook):
    """Calls the listeners' `begin` and `end` at the time when stock's saver hook would."""

    def __init__(
        self, listeners: Sequence[Any], on_session: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._listeners, self._on_session, self._on_end = listeners, on_session, on_end

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._on_session()

    def end(self, session: Any) -> None:
        self._on_end()
