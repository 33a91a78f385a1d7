"""A trial's call of `Estimator.train`: its first weights, its validations and its exports."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.api.hooks import RunHook
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.jobs import Cluster
from estimator_harness.compat.private import estimators
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, Session
from estimator_harness.errors import Interrupted, RunError, UsageError
from estimator_harness.estimator import distribution, seeding, trainer
from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer, SavePolicy
from estimator_harness.estimator.checkpointing.warm_start import Source, find_checkpoint
from estimator_harness.estimator.checks.first_steps import NEVER_ADVANCES, GlobalStepCheck
from estimator_harness.estimator.distribution import Distribution, Rebuild
from estimator_harness.estimator.hooks import hook_list
from estimator_harness.estimator.hooks.hook_session import HookSession
from estimator_harness.estimator.hooks.hook_state import RunHookState
from estimator_harness.estimator.loop_ops import LoopOps
from estimator_harness.estimator.plan import LoopPlan, ModelPlan, OnSession, Plan, Save
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.estimator.validation import validator
from estimator_harness.estimator.validation.sets import ValidationSets
from estimator_harness.graphs import ancestry
from estimator_harness.loading.definition import Definition
from estimator_harness.logs import logger
from estimator_harness.loop import action_lists
from estimator_harness.loop.actions import Action, Notify
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import JOINED_BATCHES, REPLICAS, RunState, Validation
from estimator_harness.loop.stopwatch import CHECKPOINTS
from estimator_harness.precision import policy
from estimator_harness.storage import checkpoints, stock_names
from estimator_harness.trials import first_weights, stock_defaults
from estimator_harness.trials.exports import Exports


def eval_dir(run_path: Path, definition: Definition) -> Path:
    name = definition.eval_spec.name
    return run_path / (f"eval_{name}" if name else "eval")


def choose_distribution(
    definition: Definition, setup: TrialSetup, state: RunState, cluster: Cluster | None
) -> Distribution:
    """Where the config says how to share out a step, that takes the place of a strategy."""
    config, collective, own = setup.config, setup.collective, definition.own_run_config
    has_other_workers = collective.size > 1 and cluster is None
    if has_other_workers or config.auto_wrap or config.accumulate_steps > 1:
        if own.train_distribute:
            logger.warning("The Estimator's distribution strategy is overridden by the config.")
        return distribution.for_state(Distribution(), state, collective)
    chosen = distribution.choose(own, collective, cluster)
    if chosen.kind is None and collective.size > 1:
        chosen = chosen.as_kind(JOINED_BATCHES, collective)
    chosen = distribution.for_state(chosen, state, collective)
    if chosen.kind == REPLICAS and policy.scale_setting():
        raise UsageError(
            "The harness can't scale a float16 loss under a distribution strategy. Use bfloat16, "
            "or remove the strategy and set `workers`."
        )
    return chosen


class TrialTraining:
    def __init__(
        self,
        definition: Definition,
        plan: Plan,
        *,
        continued: Source | None,
        restarts: Sequence[int],
        max_validation_batches: int | None,
        should_prune: Callable[[Validation], bool],
        on_built: Callable[[], None],
    ) -> None:
        """
        Args:
            continued: The checkpoint behind `continue_from`, until the run has one of its own.
            restarts: The steps at which the run has been resumed.
            max_validation_batches: For `check`, which only tries a validation.
            should_prune: A search's verdict. Every worker asks for it.
            on_built: Called once the training and validation graphs have been built.
        """
        eval_specs = [definition.eval_spec, *definition.extra_eval_specs.values()]
        self.plan = dataclasses.replace(
            plan,
            validation_hooks=[hook for spec in eval_specs for hook in spec.hooks],
            scale_setting=policy.scale_setting,
        )
        self.exports = Exports(definition, plan.config.seed, plan.directory.exports)
        self._definition, self._source = definition, continued
        self._restarts = restarts
        self._max_validation_batches = max_validation_batches
        self._should_prune = should_prune
        self._on_built = on_built
        # Keeps the checkpoint behind `warm_start` readable until the session has loaded it.
        self._warm_start_pin = contextlib.ExitStack()

    def run(self) -> None:
        """Raises Interrupted if a signal has left anything for a resume to do in the loop."""
        plan, state = self.plan, self.plan.state
        plan.directory.check_is_shared(plan.collective)
        plan.directory.prepare_model_dir(plan.collective.rank, plan.saved_step)
        with self._warm_start_pin as pin:
            if plan.config.warm_start and plan.saved_step is None:  # Before the slow build.
                found = find_checkpoint(plan.config.warm_start, plan.collective)
                self._source = pin.enter_context(found)
            if self._source:
                self.plan = dataclasses.replace(plan, initial_prefix=self._source.prefix)
            try:
                self._train()
            except Rebuild as rebuild:
                chosen = plan.distribution.as_kind(rebuild.kind, plan.collective)
                self.plan = dataclasses.replace(self.plan, distribution=chosen)
                self._train()
        if state.signal_number and not (state.stop_reason and state.is_validated):
            raise Interrupted(state.signal_number)

    def _train(self) -> None:
        plan = self.plan
        if self._source and plan.config.continue_from:
            model_dir = plan.directory.model_dir(plan.collective.rank)
            checkpoints.point_tensorflow_at(self._source.prefix, model_dir)
        with trainer.on_the_loop(plan, self._plan_model):
            try:
                seeding.seed_globals(plan.config.seed)
                plan.estimator.train(plan.input_fn)
            finally:
                estimators.close_summary_writers(plan.estimator.model_dir)

    def _plan_model(
        self, plan: Plan, model: ModelGraph, chief_hooks: Sequence[Hook], hooks: Sequence[Hook]
    ) -> ModelPlan:
        all_hooks = [*chief_hooks, *hooks]
        global_step = tf.compat.v1.train.get_global_step()
        if not all_hooks and global_step.op not in ancestry.writers(model.ops):  # A hook might.
            raise RunError(NEVER_ADVANCES)
        is_new = plan.saved_step is None
        first_hooks = first_weights.hooks_for(plan, model, self._source) if is_new else []
        config = stock_defaults.for_checkpoints(
            plan.config, plan.estimator.config, model.spec.scaffold
        )
        config = stock_defaults.for_validation(
            config, self._definition, self.exports.plan, all_hooks
        )
        self.plan = plan.with_config(config)
        chief_hooks, hooks = self._adapted(chief_hooks), self._adapted(hooks)
        if plan.collective.rank:
            chief_hooks = []
        return ModelPlan(
            plan=self.plan,
            chief_hooks=chief_hooks,
            hooks=hooks,
            first_hooks=first_hooks,
            listeners=self._definition.train_spec.saving_listeners,
            on_graph=functools.partial(self._add_validation, [*chief_hooks, *hooks]),
        )

    def _adapted(self, hooks: Sequence[Hook]) -> list[Hook]:
        period, increment = self.plan.config.validate_every, self.plan.state.step_increment
        for hook in hooks:
            stock_hooks.count_from(hook, self.plan.state.first_step)
        return hook_list.adapt_hooks(
            hooks,
            eval_dir=str(eval_dir(self.plan.directory.path, self._definition)),
            ignored_steps=[
                step for step in self._restarts if not period or step % period >= increment
            ],
        )

    def _add_validation(
        self,
        hooks: Sequence[Hook],
        ops: LoopOps,
        watcher: HookSession,
        cleanup: contextlib.ExitStack,
    ) -> OnSession:
        plan, exports, python = self.plan, self.exports.plan, ops.python
        listeners = self._definition.train_spec.saving_listeners
        if plan.collective.rank == 0:
            for listener in listeners:
                listener.begin()
        validation = ValidationSets(
            self._definition,
            plan.setup,
            ops.model.tables,
            max_batches=self._max_validation_batches,
            training_calls_python=python.is_called,
            has_exports=bool(exports.after_each_validation or exports.when_better),
        )
        cleanup.callback(validation.close)
        validation.check_can_rank()
        rank = 0 if plan.config.auto_wrap else plan.collective.rank
        python.seed(plan.config.seed, rank, has_own_input=plan.distribution.has_own_inputs)
        self._on_built()

        def on_session(session: Session) -> LoopPlan:
            self._warm_start_pin.close()
            run_hooks = RunHookState([*hooks, *plan.validation_hooks])
            return _TrialLoop(
                plan=plan,
                session=session,
                validation=validation,
                exports=self.exports,
                listeners=listeners,
                trackers=run_hooks.overriding(RunHook.on_validation),
                should_prune=self._should_prune,
            ).loop_plan()

        return on_session


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrialLoop:
    """The work behind a trial's actions."""

    plan: Plan
    session: Session
    validation: ValidationSets
    exports: Exports
    # The TrainSpec's saving listeners, which rank 0 alone calls.
    listeners: Sequence[Any]
    # The hooks that want to hear of each validation.
    trackers: Sequence[RunHook]
    should_prune: Callable[[Validation], bool]

    @property
    def _is_chief(self) -> bool:
        return self.plan.collective.rank == 0

    @property
    def _own_listeners(self) -> Sequence[Any]:
        return self.listeners if self._is_chief else ()

    @property
    def _needs_stock_files(self) -> bool:
        """Exporters and listeners look for the files that stock Estimator writes."""
        return bool(self._own_listeners or self.exports.plan.after_each_validation)

    def loop_plan(self) -> LoopPlan:
        saving = SavePolicy(
            every_secs=self.plan.config.checkpoint_every_secs,
            listeners=self._own_listeners,
            has_readers=bool(self.listeners),
            writes_meta_graph=self._needs_stock_files,
            publisher=lambda step: functools.partial(self._publish, step),
            inexact_causes=lambda: self.validation.inexact_causes,
        )
        return LoopPlan(saving=saving, actions=self._actions, on_end=self._end_listeners)

    def _actions(self, schedule: Schedule, checkpointer: Checkpointer, save: Save) -> list[Action]:
        plan, collective = self.plan, self.plan.collective
        global_step = tf.compat.v1.train.get_global_step()
        check = GlobalStepCheck(plan.state.step, schedule, lambda: self.session.run(global_step))
        # A chief's hook is on rank 0 alone.
        is_tracked = any(collective.all_gather_object("trackers", bool(self.trackers)))
        actions = action_lists.for_a_trial(
            schedule,
            plan.config,
            self.exports.plan,
            validate=functools.partial(self._validate, checkpointer),
            should_prune=self.should_prune,
            save=save,
            export=functools.partial(self._export, checkpointer),
            saves_each_validation=bool(self.listeners) or is_tracked,
            hours=lambda: collective.broadcast_object("hours", plan.stopwatch.hours),
        )
        return [Notify(check.run), *actions, Notify(self.validation.prepare_next)]

    def _validate(self, checkpointer: Checkpointer, step: int) -> dict[str, Any] | None:
        plan = self.plan
        if plan.state.stop_reason and step == plan.state.first_step:
            raise UsageError(
                f"The run was asked to stop at step {step}, before it had trained a step, so its "
                "result would be the weights that it began with. Look for a hook that stops it, "
                "or for a call of context.set_stop_requested."
            )
        with plan.stopwatch.timing(CHECKPOINTS):
            prefix = checkpointer.stage_weights(step)
        try:
            values = self.validation.validate(prefix, lambda: plan.signal.signal_number is not None)
        except validator.Aborted:
            return None
        metrics = validator.recorded_metrics(values, plan.config.metric)
        plan.recorder.validation(step, values, metrics)
        # Before the checkpoint, so that a kill in between repeats the call and can't lose it.
        if self._is_chief:
            for hook in self.trackers:
                hook.on_validation(step, copy.deepcopy(metrics))
        return metrics

    def _export(self, checkpointer: Checkpointer, name: str, exported: Validation) -> None:
        with self.plan.stopwatch.timing(CHECKPOINTS):
            checkpointer.finish()
        if self._is_chief:
            prefix = self.plan.directory.checkpoints.fetched_prefix(exported.step)
            with self.validation.own_random_state():
                self.exports.export(name, exported, prefix, is_final=False)

    def _publish(self, step: int) -> None:
        directory = self.plan.directory
        model_dir = directory.model_dir(self.plan.collective.rank)
        if self._needs_stock_files and self._is_chief:
            stock_names.point_at_all(directory.checkpoints, model_dir)
        else:
            directory.checkpoints.point_at(step, model_dir)

    def _end_listeners(self) -> None:
        for listener in self._own_listeners:
            listener.end(self.session, self.plan.state.step)
