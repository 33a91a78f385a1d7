"""Puts the loop's parts together around the one call of `Estimator.train`."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.compat import autotuner, estimators
from estimator_harness.compat.errors import gist, is_own_check
from estimator_harness.distributed.gradients import GradientPath
from estimator_harness.distributed.replicas import BroadcastHook
from estimator_harness.embedding.tables import TrainingTables
from estimator_harness.errors import Interrupted, RunError, UsageError
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger
from estimator_harness.precision import policy
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import Progress, Validation
from estimator_harness.signals import StopSignal
from estimator_harness.training import seeding, state, train_graph, warm_start
from estimator_harness.training.agreement import Agreement
from estimator_harness.training.checkpointer import Checkpointer
from estimator_harness.training.control import ControlHook, StopRequestHook
from estimator_harness.training.duties import Duties, Exporting
from estimator_harness.training.input_position import InputPosition
from estimator_harness.training.inputs import ModelInput
from estimator_harness.training.profiling import Profiler
from estimator_harness.training.recorder import SilentRecorder
from estimator_harness.training.schedule import Schedule
from estimator_harness.training.stepper import Stepper, nan_loss
from estimator_harness.training.stopwatch import Stopwatch
from estimator_harness.training.validation import Validator
from estimator_harness.trial.definition import Definition
from estimator_harness.trial.wiring import Wiring

_DEFAULT_REPORT_EVERY = 100


@dataclasses.dataclass(kw_only=True)
class Trainer:
    definition: Definition
    wiring: Wiring
    directory: RunDirectory
    recorder: SilentRecorder
    exporting: Exporting
    is_pruned: Callable[[Validation], bool]
    stop: StopSignal
    stopwatch: Stopwatch
    progress: Progress
    # The checkpoint that `progress` is from, if the run has one.
    saved_step: int | None

    def run(self) -> None:
        """Trains until `progress` has a stop reason. A signal raises Interrupted, after a save."""
        config, collective = self.wiring.config, self.wiring.collective
        self._warm_prefix = None
        model_dir = self.directory.model_dir(collective.rank)
        model_dir.mkdir(parents=True, exist_ok=True)
        self.directory.checkpoints.point_at(self.saved_step, model_dir)
        self._path = GradientPath(
            collective,
            accumulate_steps=config.accumulate_steps,
            compress=config.gradient_compression,
            scale_setting=policy.scale_setting,
        )
        with contextlib.ExitStack() as self._cleanup, contextlib.ExitStack() as self._in_model_fn:
            self._cleanup.callback(tf.compat.v1.summary.FileWriterCache.clear)
            self._warm_pin = self._cleanup.enter_context(contextlib.ExitStack())
            if config.warm_start and self.saved_step is None:
                found = warm_start.find_checkpoint(config.warm_start, collective)
                self._warm_prefix = self._warm_pin.enter_context(found)
            seeding.seed_globals(config.seed)
            try:
                estimators.train(
                    self.definition.estimator,
                    self.definition.train_spec.input_fn,
                    build_input=self._build_input,
                    complete_spec=self._complete_spec,
                )
            except tf.compat.v1.train.NanLossDuringTrainingError:
                raise nan_loss(self._stepper.step + 1) from None
            except tf.errors.InvalidArgumentError as error:
                if is_own_check(error):
                    raise RunError(f"{gist(error)}.") from None
                raise
        is_whole = self.progress.stop_reason and self.progress.is_validated
        if self._duties.signal_number and not is_whole:
            raise Interrupted(self._duties.signal_number)

    def _build_input(self) -> tuple[Any, Any, list[Any]]:
        estimator, input_fn = self.definition.estimator, self.definition.train_spec.input_fn
        self._input = ModelInput(estimator, input_fn, tf.estimator.ModeKeys.TRAIN, self.wiring)
        self._cleanup.callback(self._input.caches.close)
        size = self.wiring.collective.size
        if size > 1 and not (self._input.wrap_calls or self.wiring.wrapped_datasets):
            raise UsageError(
                f"With workers={size}, each would train on the same records. In the TrainSpec's "
                "input_fn, call context.wrap_dataset(dataset) after shuffle and repeat and before "
                "batch; pass shard_dataset=False if you shard it yourself."
            )
        self._in_model_fn.enter_context(self._path.active())
        self._tables = TrainingTables(self.wiring.collective, self.wiring.config.seed)
        return self._input.features, self._input.labels, [self._input]

    def _complete_spec(self, spec: Any) -> Any:
        self._in_model_fn.close()
        config, collective = self.wiring.config, self.wiring.collective
        if self.wiring.max_steps is not None:
            self._input.repeat()
        self._tables.finish(spec)
        self.recorder.check_variables(train_graph.variable_signature() | self._tables.signature())
        self._graph = train_graph.TrainGraph(spec, self._path, config, collective.rank)
        chief_hooks = self._usable(spec.training_chief_hooks if collective.rank == 0 else ())
        user_hooks = self._usable([*self.definition.train_spec.hooks, *spec.training_hooks])
        if not user_hooks:  # One of them might advance it.
            self._graph.check_advances_global_step()
        exporters = self.definition.eval_spec.exporters
        if any(isinstance(each, tf.estimator.BestExporter) for each in exporters):
            self._warn_if_never_validated("A BestExporter")
        hooks = [*chief_hooks, *user_hooks]
        control = self._build_control(spec.scaffold, hooks)
        broadcast = [BroadcastHook(collective)] if collective.size > 1 else []
        return spec._replace(
            train_op=self._graph.idle_op,
            loss=self._graph.loss_for_estimator,
            training_chief_hooks=[*self._warm_start_hooks(), *chief_hooks],
            training_hooks=[*user_hooks, StopRequestHook(self.wiring), *broadcast, control],
        )

    def _usable(self, hooks: Any) -> list[Any]:
        kept = []
        for hook in hooks:
            if isinstance(hook, tf.data.experimental.CheckpointInputPipelineHook):
                logger.info("CheckpointInputPipelineHook is left out: checkpoints hold the input.")
                continue
            estimators.count_from_step_zero(hook)
            if estimators.redirect_early_stopping(hook, str(self._eval_dir())):
                self._warn_if_never_validated("A stop_if_* hook")
            kept.append(hook)
        return kept

    def _warn_if_never_validated(self, reader: str) -> None:
        if not self.wiring.config.validate_every:
            logger.warning(
                "%s acts on validations, and only the last step has one. Set validate_every.",
                reader,
            )

    def _eval_dir(self) -> Path:
        name = self.definition.eval_spec.name
        return self.directory.path / (f"eval_{name}" if name else "eval")

    def _warm_start_hooks(self) -> list[Any]:
        has_own = estimators.warm_start_settings(self.definition.estimator) is not None
        if self.saved_step is not None or not (has_own or self._warm_prefix):
            return []
        source = self.wiring.config.warm_start
        return [warm_start.WarmStart(self._warm_prefix, source=source, has_own_settings=has_own)]

    def _schedule(self) -> Schedule:
        config, run_config = self.wiring.config, self.definition.estimator.config
        return Schedule(
            max_steps=self.wiring.max_steps,
            report_every=run_config.log_step_count_steps or _DEFAULT_REPORT_EVERY,
            validate_every=config.validate_every,
            checkpoint_every=config.checkpoint_every,
            summarize_every=run_config.save_summary_steps or None,
            pauses=(config.profile_steps[0] - 1, config.profile_steps[1])
            if config.profile_steps
            else (),
        )

    def _build_control(self, scaffold: Any, user_hooks: list[Any]) -> ControlHook:
        config, collective, graph = self.wiring.config, self.wiring.collective, self._graph
        hook_state = state.HookState([*user_hooks, *self.definition.eval_spec.hooks])
        for hook in reversed(hook_state.hooks):
            self._cleanup.callback(hook.on_trial_close)
        roots = filter(None, [graph.train_op, self._input.initializer])
        calls_python = ancestry.calls_python(roots)
        validator = Validator(
            self.definition, self.wiring, self._tables, training_calls_python=calls_python
        )
        self._cleanup.callback(validator.close)
        validator.check_can_rank()
        self._position = InputPosition(
            self._input,
            graph.ops,
            config,
            repeated=self.wiring.max_steps is not None,
            check_signal=self._check_signal,
        )
        variables = state.WorkerVariables(graph.worker_variables(collective.rank), collective.size)
        checkpointer = Checkpointer(
            self.directory,
            config,
            collective,
            self.recorder,
            scaffold=scaffold,
            hooks=hook_state,
            parts=[self._tables, self._position, variables],
            listeners=self.definition.train_spec.saving_listeners,
            saved_step=self.saved_step,
        )
        schedule = self._schedule()
        self._stepper = Stepper(graph, self._position, schedule, self.recorder.summary)
        self._duties = Duties(
            config=config,
            schedule=schedule,
            progress=self.progress,
            stop=self.stop,
            agreement=Agreement(self.wiring, self.stop),
            validator=validator,
            checkpointer=checkpointer,
            recorder=self.recorder,
            exporting=self.exporting,
            is_pruned=self.is_pruned,
            graph=graph,
            stopwatch=self.stopwatch,
            profiler=Profiler(
                config.profile_steps if collective.rank == 0 else None, self.directory.path
            ),
        )
        self._cleanup.callback(self._duties.profiler.close)
        control = ControlHook(
            graph=graph,
            stepper=self._stepper,
            duties=self._duties,
            wiring=self.wiring,
            user_hooks=user_hooks,
            start=self._start,
        )
        self._cleanup.callback(control.slow_start_timer.cancel)
        # For the input's own Python, which then draws the same numbers in every process.
        seeding.seed_globals(config.seed)
        return control

    def _start(self, session: Any) -> None:
        """Brings a new session to where the run stands."""
        autotuner.close_promptly(session)
        self._graph.start(session, 0)  # An input that is skipped ahead may have random ops.
        self._position.probe(session)
        if self.saved_step is None:
            self._tables.start(session, self._warm_prefix)
            self._warm_pin.close()
        self._duties.checkpointer.restore(session)
        self._graph.start(session, self._position.batches)
        parts = self._graph, self._position, self._duties.validator
        own = [cause for part in parts for cause in part.inexact_causes]
        causes = [cause for each in self.wiring.collective.exchange(own) for cause in each]
        self.recorder.inexact(list(dict.fromkeys(causes)))
        self._cleanup.callback(self.recorder.close)
        self.recorder.start(self.progress, self._eval_dir())
        self._cleanup.enter_context(self.stop.deferred())

    def _check_signal(self) -> None:
        if self.stop.signal_number:
            raise Interrupted(self.stop.signal_number)
