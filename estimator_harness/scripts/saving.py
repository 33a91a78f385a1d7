"""The work behind a managed script's actions: it saves and logs where stock Estimator would."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from estimator_harness.compat.patches import script_calls
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook, RunConfig, Saver, Session
from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer, SavePolicy
from estimator_harness.estimator.plan import LoopPlan, Plan, Save
from estimator_harness.loop import action_lists, stopwatch
from estimator_harness.loop.actions import Action
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.script_actions import LossLines, StockSaving
from estimator_harness.loop.state import STOP_REQUESTED, TrainProgress
from estimator_harness.scripts.calls import Chief, TrainStart
from estimator_harness.scripts.listeners import Listeners
from estimator_harness.scripts.python_state import PythonState
from estimator_harness.storage.checkpoint_folder import CheckpointFolder
from estimator_harness.storage.scripts import graph_text
from estimator_harness.storage.scripts.model_dir import ModelDir, Rotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptLoop:
    plan: Plan
    start: TrainStart
    model_dir: ModelDir
    chief: Chief | None
    hooks: Sequence[Hook]
    python: PythonState
    listeners: Listeners
    saver: Saver
    # False if the RunConfig has no cadence, or if the script has a saver hook of its own.
    saves_as_stock: bool
    global_step: Callable[[], int]

    @property
    def _progress(self) -> TrainProgress:
        assert self.plan.state.call is not None
        return self.plan.state.call

    @property
    def _run_config(self) -> RunConfig:
        return self.plan.estimator.config

    @property
    def _stock_secs(self) -> float | None:
        return (self.saves_as_stock and self._run_config.save_checkpoints_secs) or None

    def begin(self, session: Session, limit: int | None) -> None:
        """Starts a call that has no checkpoint of its own yet."""
        progress = self._progress
        progress.limit = limit
        if self.start.prefix and not self.listeners:  # Stock would save what is there already.
            progress.stock_step = self.plan.state.step
            progress.stock_global_step = self.global_step()
        writes_graph = self.saves_as_stock and self._run_config.checkpoint_save_graph_def
        if writes_graph and self.plan.collective.rank == 0:
            graph_text.write(session.graph, os.path.join(self.start.model_dir, "graph.pbtxt"))

    def loop_plan(self) -> LoopPlan:
        settings = self.saver.saver_def
        rotation = Rotation(settings.max_to_keep, settings.keep_checkpoint_every_n_hours * 3600)
        # The policy has no listeners, since they are told only of stock's saves.
        saving = SavePolicy(
            every_secs=_period(self.plan.config.checkpoint_every_secs, self._stock_secs),
            parts=[self.python, _AtEachCheckpoint(self._mark_files)],
            # Stock finishes a save before any hook runs again, so a hook may look for the files.
            has_readers=bool(self.listeners) or not all(map(stock_hooks.is_stock, self.hooks)),
            writes_meta_graph=self.saves_as_stock,
            publisher=functools.partial(self._publisher, rotation),
            inexact_causes=self._inexact_causes,
        )
        return LoopPlan(saving=saving, actions=self._actions)

    def _inexact_causes(self) -> Iterator[str]:
        yield from self.python.inexact_causes()
        input_saver = tf.data.experimental.CheckpointInputPipelineHook
        if any(isinstance(hook, input_saver) for hook in self.hooks):
            yield "a CheckpointInputPipelineHook moves the input to a place of its own"

    def _actions(self, schedule: Schedule, checkpointer: Checkpointer, save: Save) -> list[Action]:
        loss_lines = stock = None
        if every := self._run_config.log_step_count_steps:
            log = tf.get_logger().info
            loss_lines = LossLines(self.global_step, self.start.first_step, every, log)
        if self.saves_as_stock:
            stock = StockSaving(
                every_steps=self._run_config.save_checkpoints_steps,
                every_secs=self._stock_secs,
                agree=functools.partial(self.plan.collective.broadcast_object, "clock"),
                before_save=functools.partial(self._before_save, checkpointer),
                after_save=functools.partial(self._after_save, checkpointer),
            )
        return action_lists.for_a_script(
            schedule,
            self.plan.config,
            self._progress,
            global_step=self.global_step,
            save=save,
            loss_lines=loss_lines,
            stock=stock,
        )

    def _publisher(self, rotation: Rotation, step: int) -> Callable[[], None]:
        """Returns a function that publishes a stock save, or a signal's save, in the model_dir."""
        progress = self._progress
        is_stock = progress.stock_step == step
        is_due = progress.after_save_is_due if is_stock else self.plan.state.signal_number
        if not (is_due and self.saves_as_stock and self.chief):
            return lambda: None
        name = f"model.ckpt-{progress.stock_global_step if is_stock else self.global_step()}"
        return functools.partial(self._publish, rotation, step, name, is_temporary=not is_stock)

    def _publish(self, rotation: Rotation, step: int, name: str, *, is_temporary: bool) -> None:
        assert self.chief is not None
        if name == self.model_dir.name_of(self.start.prefix or os.devnull):
            return
        with self.chief.publishing():
            self.model_dir.publish(
                self.plan.directory.checkpoints.prefix(step),
                name,
                listed=script_calls.listed_checkpoints(self.start.model_dir),
                rotation=rotation,
                is_temporary=is_temporary,
            )

    def _mark_files(self) -> None:
        if self.chief:
            self._progress.files_mark = self.chief.mark_checkpoint()

    def _before_save(self, checkpointer: Checkpointer, global_step: int) -> None:
        prefix = os.path.join(self.start.model_dir, "model.ckpt")
        tf.get_logger().info("Saving checkpoints for %d into %s.", global_step, prefix)
        with checkpointer.writing():  # A listener may be halfway through swapping weights.
            self._tell_listeners("before_save", global_step, checkpointer.note_change)

    def _after_save(self, checkpointer: Checkpointer, global_step: int) -> None:
        state = self.plan.state
        wants_to_stop = self._tell_listeners("after_save", global_step, checkpointer.note_change)
        if wants_to_stop and state.step > state.first_step:
            state.stop(STOP_REQUESTED, None)
        if self.listeners:  # The files that they wrote belong to the next saved state.
            self._mark_files()

    def end_listeners(self) -> None:
        if not self.plan.state.signal_number:
            with self.plan.stopwatch.timing(stopwatch.VALIDATION):
                self._tell_listeners("end", self.global_step(), on_change=lambda: None)

    def _tell_listeners(self, method: str, global_step: int, on_change: Callable[[], None]) -> bool:
        """Returns whether they want the training to stop."""
        if not self.listeners:
            return False
        answer = self.listeners.call(method, global_step)
        self._progress.python_state = answer.python_state
        if answer.has_changed_variables:
            on_change()
        return answer.wants_to_stop


@dataclasses.dataclass(frozen=True)
class _AtEachCheckpoint:
    call: Callable[[], None]

    def save(self, session: Session, folder: CheckpointFolder) -> None:
        self.call()

    def restore(self, session: Session, folder: CheckpointFolder) -> None:
        pass


def _period(own_secs: float | None, stock_secs: float | None) -> float | None:
    """Returns the longest period that divides stock's evenly and is at most the config's."""
    if own_secs and stock_secs:
        return stock_secs / math.ceil(stock_secs / own_secs)
    return own_secs or stock_secs
