"""A managed call of `train`, once its graph is built: its actions, its saves and its listeners."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from estimator_harness.compat.patches import script_calls
from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.private import internals
from estimator_harness.estimator.checks import replicas
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.workflow import GraphParts, LoopParts
from estimator_harness.loop import actions
from estimator_harness.loop.exports import ExportPlan
from estimator_harness.loop.state import STOP_REQUESTED
from estimator_harness.objects.state import ObjectState
from estimator_harness.scripts import saving
from estimator_harness.scripts.calls import TrainArguments, TrainStart
from estimator_harness.scripts.loss_lines import LossLines
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.python_state import PythonState
from estimator_harness.storage.checkpoint_folder import CheckpointFolder, Resumable
from estimator_harness.storage.model_dir import ModelDir, Rotation
from estimator_harness.storage.record import RunRecord


class Chief(Protocol):
    """What rank 0 alone does in a call of `train`."""

    record: RunRecord
    may_repeat_steps: bool

    def accepts_input(self) -> bool: ...

    def mark_checkpoint(self) -> int | None: ...

    def publishing(self) -> contextlib.AbstractContextManager[None]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingCall:
    arguments: TrainArguments
    start: TrainStart
    model_dir: ModelDir
    # False if the RunConfig has no cadence, or if the script has a saver hook of its own.
    saves_as_stock: bool
    objects: ObjectState
    chief: Chief | None


class ScriptSession:
    # The script's listeners hear of stock's saves alone, and not of every checkpoint.
    listeners: Sequence[Any] = ()

    def __init__(
        self, process: Process, job: TrainingJob, call: TrainingCall, graph: GraphParts
    ) -> None:
        assert job.state.call is not None
        self._process, self._job, self._call, self._graph = process, job, call, graph
        self._progress, self._listeners = job.state.call, call.arguments.listeners
        self._run_config = call.arguments.estimator.config
        self._stock_secs = (call.saves_as_stock and self._run_config.save_checkpoints_secs) or None
        self._global_step = tf.compat.v1.train.get_global_step().read_value()
        variables = graph.model.variables if self._listeners else []
        self._broadcast = replicas.broadcast_op(variables, job.collective)
        self._triggers: list[Callable[[], bool]] = []
        graph.watcher.saves_all_hooks = True
        self.python = PythonState(
            call.objects, job.state, process.randomness, calls_python=graph.python.is_called
        )
        self.parts: Sequence[Resumable] = [self.python, _AtEachCheckpoint(self._mark_files)]
        # Stock has saved by the time that a hook runs again, and it may look for `model.ckpt-N`.
        self.has_readers = bool(self._listeners) or not all(map(stock_hooks.is_stock, graph.hooks))
        self.writes_meta_graph = call.saves_as_stock
        self.checkpoint_every_secs = _period(job.config.checkpoint_every_secs, self._stock_secs)

    def inexact_causes(self) -> Iterator[str]:
        yield from self.python.inexact_causes()
        input_saver = tf.data.experimental.CheckpointInputPipelineHook
        if any(isinstance(hook, input_saver) for hook in self._graph.hooks):
            yield "a CheckpointInputPipelineHook moves the input to a place of its own"

    def restore(self, session: Any) -> None:
        saved, saver = self._job.saved_folder, self._graph.model.spec.scaffold.saver
        read = internals.fast_callable(session, {"step": self._global_step}, is_inline=True)
        self._session, self._read_step = session, lambda: int(read()["step"])
        hours = saver.saver_def.keep_checkpoint_every_n_hours
        self._rotation = Rotation(saver.saver_def.max_to_keep, hours * 3600)
        self._call.objects.include_new_objects()  # Those that a hook's `begin` has made.
        if saved is None:
            self._start(session)
        elif self._graph.watcher.changes:  # As by a hook that loads weights at every start.
            saver.restore(session, saved.prefix)

    def _start(self, session: Any) -> None:
        call, progress, global_step = self._call, self._progress, self._read_step()
        self._graph.tables.start(session, call.start.prefix)
        progress.limit = call.arguments.limit(global_step)
        if call.start.prefix and not self._listeners:  # Stock would save what is there already.
            progress.stock_step, progress.stock_global_step = self._job.state.step, global_step
        writes_graph = call.saves_as_stock and self._run_config.checkpoint_save_graph_def
        if writes_graph and self._job.collective.rank == 0:
            graph_def = session.graph.as_graph_def(add_shapes=True)
            tf.io.write_graph(graph_def, call.start.model_dir, "graph.pbtxt")

    def actions(self, loop: LoopParts) -> list[actions.Action]:
        job, progress, self._checkpointer = self._job, self._progress, loop.checkpointer
        limit = saving.Limit(progress, self._read_step)
        checkpoint = actions.Checkpoint(loop.schedule, job.config, ExportPlan(), loop.save, False)
        self._triggers.append(limit.is_reached)
        first_actions: list[actions.Action] = []
        if every := self._run_config.log_step_count_steps:
            lines = LossLines(self._read_step, self._call.start.first_step, every)
            self._triggers.append(lines.is_on_cadence)
            first_actions.append(lines)
        if not self._call.saves_as_stock:
            return [*first_actions, limit, checkpoint]
        clock = saving.Clock(
            self._stock_secs,
            loop.schedule,
            lambda own: job.collective.broadcast_object("clock", own),
        )
        every_steps = self._run_config.save_checkpoints_steps
        stock_save = saving.StockSave(
            progress, self._read_step, every_steps, clock, self._before_save, loop.save
        )
        self._triggers.append(stock_save.is_on_cadence)
        after_save = saving.AfterSave(progress, self._after_save)
        return [*first_actions, after_save, limit, clock, stock_save, checkpoint]

    def has_event(self) -> bool:
        return any(trigger() for trigger in self._triggers)

    def publisher(self, step: int) -> Callable[[], None]:
        """A stock save goes to the model_dir, and so does the one that a signal brings about."""
        call, progress, state = self._call, self._progress, self._job.state
        is_stock = progress.stock_step == step
        is_due = progress.after_save_is_due if is_stock else state.signal_number
        if not (is_due and call.saves_as_stock and self._job.collective.rank == 0):
            return lambda: None
        name = f"model.ckpt-{progress.stock_global_step if is_stock else self._read_step()}"
        return functools.partial(self._publish, step, name, is_temporary=not is_stock)

    def _publish(self, step: int, name: str, *, is_temporary: bool) -> None:
        call = self._call
        if call.chief is None or name == call.model_dir.name_of(call.start.prefix or os.devnull):
            return
        with call.chief.publishing():
            call.model_dir.publish(
                self._job.directory.checkpoints.prefix(step),
                name,
                listed=script_calls.listed_checkpoints(call.start.model_dir),
                rotation=self._rotation,
                is_temporary=is_temporary,
            )

    def _mark_files(self) -> None:
        if self._call.chief:
            self._progress.files_mark = self._call.chief.mark_checkpoint()

    def _before_save(self, global_step: int) -> None:
        prefix = os.path.join(self._call.start.model_dir, "model.ckpt")
        tf.get_logger().info("Saving checkpoints for %d into %s.", global_step, prefix)
        with self._checkpointer.writing():  # A listener may be halfway through swapping weights.
            self._tell_listeners("before_save", global_step)

    def _after_save(self, global_step: int) -> None:
        state = self._job.state
        if self._tell_listeners("after_save", global_step) and state.step > state.first_step:
            state.stop(STOP_REQUESTED, None)
        if self._listeners:  # What they have written goes with the state that is saved next.
            self._mark_files()

    def end_listeners(self) -> None:
        if not self._job.state.signal_number:
            with self._job.stopwatch.timing(saving.AfterSave.phase):
                self._tell_listeners("end", self._read_step())

    def _tell_listeners(self, method: str, global_step: int) -> bool:
        """Rank 0 calls them, and all workers take over what that has changed."""
        if not self._listeners:
            return False
        work = functools.partial(self._call_listeners, method, global_step)
        wants_to_stop, has_written, python_state = self._process.turns.on_rank_0(work)
        if self._job.collective.rank:
            self.python.load(python_state)
        self._progress.python_state = python_state
        if has_written and method != "end":
            self._session.run(self._broadcast)
            self._checkpointer.note_change()
        return wants_to_stop

    def _call_listeners(self, method: str, global_step: int) -> tuple[bool, bool, str]:
        identity, watcher = (self._call.start.identity, method, global_step), self._graph.watcher
        self._process.randomness.move_to(identity)
        changes = watcher.changes
        with (
            self.python.apart_from_the_input(self._process.randomness.seed_for(identity)),
            watcher.watching(self._session),
        ):
            answers = [
                getattr(each, method)(self._session, global_step) for each in self._listeners
            ]
        if method == "after_save":
            answers += [
                stock_hooks.would_stop_after_save(h, global_step) for h in self._graph.hooks
            ]
        return any(answers), watcher.changes != changes, self.python.dump()

    def end(self, session: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _AtEachCheckpoint:
    call: Callable[[], None]

    def save(self, session: Any, folder: CheckpointFolder) -> None:
        self.call()

    def restore(self, session: Any, folder: CheckpointFolder) -> None:
        pass


def _period(own_secs: float | None, stock_secs: float | None) -> float | None:
    """One that is no longer than the config's, and that stock's is a multiple of."""
    if own_secs and stock_secs:
        return stock_secs / math.ceil(stock_secs / own_secs)
    return own_secs or stock_secs
