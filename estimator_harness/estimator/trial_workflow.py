"""A trial's part in the loop: its first weights, its validations and its exports."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.api.hooks import RunHook
from estimator_harness.compat.private import estimators
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.private.optimizers import ScaleSetting
from estimator_harness.errors import RunError, UsageError
from estimator_harness.estimator import seeding, stock_defaults
from estimator_harness.estimator.checkpointing import continuation
from estimator_harness.estimator.checkpointing.warm_start import WarmStart, find_checkpoint
from estimator_harness.estimator.checks.first_steps import NEVER_ADVANCES, GlobalStepCheck
from estimator_harness.estimator.exports import Exports
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.hooks.hook_state import RunHookState
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.estimator.validation import validator
from estimator_harness.estimator.validation.sets import ValidationSets
from estimator_harness.estimator.workflow import GraphParts, LoopParts
from estimator_harness.graphs import ancestry
from estimator_harness.loading.definition import Definition
from estimator_harness.logs import logger
from estimator_harness.loop import actions
from estimator_harness.loop.state import Validation
from estimator_harness.loop.stopwatch import CHECKPOINTS
from estimator_harness.precision import policy
from estimator_harness.storage import checkpoints, stock_names
from estimator_harness.storage.checkpoint_folder import Resumable


def eval_dir(run_path: Path, definition: Definition) -> Path:
    name = definition.eval_spec.name
    return run_path / (f"eval_{name}" if name else "eval")


class TrialWorkflow:
    needs_steps = True

    def __init__(
        self,
        job: TrainingJob,
        definition: Definition,
        *,
        restarts: Sequence[int],
        continued: str | None,
        max_validation_batches: int | None,
        should_prune: Callable[[Validation], bool],
        on_built: Callable[[], None],
    ) -> None:
        """
        Args:
            restarts: The steps at which the run has been resumed.
            continued: The prefix behind `continue_from`, until the run has saved.
            max_validation_batches: For `check`, which only tries a validation.
            should_prune: A search's verdict. Every worker asks for it.
            on_built: Called once the training and validation graphs have been built.
        """
        self.job, self.definition = job, definition
        self.estimator, self.hooks = definition.estimator, definition.train_spec.hooks
        eval_specs = [definition.eval_spec, *definition.extra_eval_specs.values()]
        self.validation_hooks: Sequence[Any] = [hook for spec in eval_specs for hook in spec.hooks]
        self.exports = Exports(definition, job.config.seed, job.directory.exports)
        self.continued = continued
        self.max_validation_batches = max_validation_batches
        self.should_prune = should_prune
        self._on_built = on_built
        self.warm_start: WarmStart | None = None
        self.warm_start_pin = contextlib.ExitStack()
        self._warm_prefix: str | None = None
        self._restarts = restarts

    def scale_setting(self) -> ScaleSetting | None:
        return policy.scale_setting()

    def call_train(self) -> None:
        directory, rank = self.job.directory, self.job.collective.rank
        directory.prepare_model_dir(rank, self.job.saved_step)
        if self.continued:
            checkpoints.point_tensorflow_at(self.continued, directory.model_dir(rank))
        source = self.job.config.warm_start if self.job.saved_step is None else None
        with self.warm_start_pin as pin, contextlib.ExitStack() as stack:
            stack.callback(estimators.close_summary_writers, self.estimator.model_dir)
            if source:  # Before the model is built, which may be slow.
                self._warm_prefix = pin.enter_context(find_checkpoint(source, self.job.collective))
            seeding.seed_globals(self.job.config.seed)
            self.estimator.train(self.definition.train_spec.input_fn)

    def build_input(self, build: Callable[[Callable[..., Any]], ModelInput]) -> ModelInput:
        return build(self.definition.train_spec.input_fn)

    def adapt_hooks(self, hooks: Sequence[Any]) -> list[Any]:
        period = self.job.config.validate_every
        for hook in hooks:
            stock_hooks.count_from(hook, self.job.state.first_step)
        return hook_list.adapted(
            hooks,
            eval_dir=str(eval_dir(self.job.directory.path, self.definition)),
            ignored_steps=[step for step in self._restarts if not period or step % period],
        )

    def check(self, model: ModelGraph, hooks: Sequence[Any]) -> None:
        global_step = tf.compat.v1.train.get_global_step()
        if not hooks and global_step.op not in ancestry.writers(model.ops):  # A hook might.
            raise RunError(NEVER_ADVANCES)
        if self.continued:
            continuation.check_variables(self.continued, str(self.job.config.continue_from), model)
        run_config, scaffold = self.estimator.config, model.spec.scaffold
        config = stock_defaults.for_checkpoints(self.job.config, run_config, scaffold)
        config = stock_defaults.for_validation(config, self.definition, self.exports.plan, hooks)
        self.job.use_config(config)

    def first_hooks(self, cleanup: contextlib.ExitStack) -> list[Any]:
        job, has_own = self.job, estimators.warm_start_settings(self.estimator) is not None
        if job.saved_step is not None or self.continued or not (has_own or job.config.warm_start):
            return []
        self.warm_start = WarmStart(
            job.config.warm_start, self._warm_prefix, has_own_settings=has_own
        )
        return [self.warm_start]

    def begin(self, graph: GraphParts) -> "TrialSession":
        session = TrialSession(self, graph)
        self._on_built()
        return session

    def is_finished(self) -> bool:
        return bool(self.job.state.stop_reason and self.job.state.is_validated)


class TrialSession:
    def __init__(self, workflow: TrialWorkflow, graph: GraphParts) -> None:
        job, definition, plan = workflow.job, workflow.definition, workflow.exports.plan
        self._workflow, self._job, self._graph = workflow, job, graph
        listeners = definition.train_spec.saving_listeners
        self.listeners: Sequence[Any] = () if job.collective.rank else listeners
        self.has_readers = bool(listeners)
        # Exporters and listeners look for Estimator's files.
        self.writes_meta_graph = bool(self.listeners or plan.after_each_validation)
        self.checkpoint_every_secs: float | None = job.config.checkpoint_every_secs
        self.parts: Sequence[Resumable] = ()
        self._trackers = RunHookState([*graph.hooks, *workflow.validation_hooks]).overriding(
            RunHook.on_validation
        )
        for listener in self.listeners:
            listener.begin()
        self._validator = ValidationSets(
            definition,
            job.setup,
            graph.tables,
            max_batches=workflow.max_validation_batches,
            training_calls_python=graph.python.is_called,
            has_exports=bool(plan.after_each_validation or plan.when_better),
        )
        graph.cleanup.callback(self._validator.close)
        self._validator.check_can_rank()
        graph.python.seed(job.config.seed, 0 if job.config.auto_wrap else job.collective.rank)

    def inexact_causes(self) -> Iterable[str]:
        return self._validator.inexact_causes

    def restore(self, session: Any) -> None:
        saved, warm_start = self._job.saved_folder, self._workflow.warm_start
        if saved is None:
            prefix = warm_start.prefix if warm_start else self._workflow.continued
            self._graph.tables.start(session, prefix)
            self._workflow.warm_start_pin.close()
        elif self._graph.watcher.changes:
            # Such as a hook that loads pretrained weights at every start.
            logger.info("A hook has changed variables at the start, so they are restored again.")
            self._graph.model.spec.scaffold.saver.restore(session, saved.prefix)

    def publisher(self, step: int) -> Callable[[], None]:
        return functools.partial(self._publish, step)

    def _publish(self, step: int) -> None:
        directory, rank = self._job.directory, self._job.collective.rank
        if self.writes_meta_graph and rank == 0:
            stock_names.point_at_all(directory.checkpoints, directory.model_dir(rank))
        else:
            directory.checkpoints.point_at(step, directory.model_dir(rank))

    def actions(self, loop: LoopParts) -> list[actions.Action]:
        job, workflow, schedule = self._job, self._workflow, loop.schedule
        plan, global_step = workflow.exports.plan, tf.compat.v1.train.get_global_step()
        check = GlobalStepCheck(job.state.step, schedule, lambda: loop.session.run(global_step))
        # A chief's hook is on rank 0 alone.
        is_tracked = any(job.collective.all_gather_object("trackers", bool(self._trackers)))
        saves_each_validation = self.has_readers or is_tracked
        return [
            actions.Notify(check.run),
            actions.Validate(schedule, job.config, plan, lambda step: self._validate(loop, step)),
            actions.Prune(schedule, workflow.should_prune),
            actions.Checkpoint(
                schedule, job.config, plan, loop.save, saves_each_validation, self._hours
            ),
            actions.Export(plan, functools.partial(self._export, loop)),
            actions.Notify(self._validator.prepare_next),
        ]

    def _hours(self) -> float:
        return self._job.collective.broadcast_object("hours", self._job.stopwatch.hours)

    def _validate(self, loop: LoopParts, step: int) -> dict[str, Any] | None:
        job = self._job
        if job.state.stop_reason and step == job.state.first_step:
            raise UsageError(
                f"The run was asked to stop at step {step}, before it had trained a step, so its "
                "result would be the weights that it began with. Look for a hook that stops it, "
                "or for a call of context.set_stop_requested."
            )
        with job.stopwatch.timing(CHECKPOINTS):
            prefix = loop.checkpointer.stage_weights(step)
        try:
            values = self._validator.validate(prefix, lambda: job.signal.signal_number is not None)
        except validator.Aborted:
            return None
        metrics = validator.recorded_metrics(values, job.config.metric)
        job.recorder.validation(step, values, metrics)
        # Before the checkpoint, so that a kill in between repeats the call and can't lose it.
        for hook in self._trackers if job.collective.rank == 0 else ():
            hook.on_validation(step, copy.deepcopy(metrics))
        return metrics

    def _export(self, loop: LoopParts, name: str, exported: Validation) -> None:
        with self._job.stopwatch.timing(CHECKPOINTS):
            loop.checkpointer.finish()
        if self._job.collective.rank == 0:
            prefix = self._job.directory.checkpoints.whole_prefix(exported.step)
            with self._validator.own_random_state():
                self._workflow.exports.export(name, exported, prefix, is_final=False)

    def has_event(self) -> bool:
        return False

    def end(self, session: Any) -> None:
        for listener in self.listeners:
            listener.end(session, self._job.state.step)
