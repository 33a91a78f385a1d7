"""Gives the loop its step runner and its list of actions."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from estimator_harness.estimator.checkpointing.checkpointer import Checkpointer
from estimator_harness.estimator.checks.first_steps import FirstSteps
from estimator_harness.estimator.hooks.hook_runner import HookRunner
from estimator_harness.estimator.input.position import InputPosition
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.reporting.profiling import Profiler
from estimator_harness.estimator.step_runner import StepRunner
from estimator_harness.estimator.train_graph import ModelGraph, TrainGraph
from estimator_harness.estimator.workflow import LoopParts, Workflow, WorkflowSession
from estimator_harness.loop import actions
from estimator_harness.loop.controller import Controller
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState
from estimator_harness.loop.sync import WorkerSync

_DEFAULT_REPORT_EVERY = 100


def build_controller(
    job: TrainingJob,
    workflow: Workflow,
    workflow_session: WorkflowSession,
    session: Any,
    coordinator: Any,
    *,
    model: ModelGraph,
    graph: TrainGraph,
    position: InputPosition,
    hooks: HookRunner | None,
    checkpointer: Checkpointer,
    find_warnings: Callable[[], Iterable[str]],
    cleanup: contextlib.ExitStack,
) -> Controller:
    config, recorder, schedule = job.config, job.recorder, _schedule(job, workflow.estimator.config)
    sync = WorkerSync(
        job.collective,
        request=job.setup.stop_request,
        signal=job.signal,
        checkpoint_every_secs=workflow_session.checkpoint_every_secs,
        every_step=hooks is not None,
        is_written=checkpointer.is_written,
    )
    runner = StepRunner(
        session,
        coordinator,
        graph=graph,
        position=position,
        hooks=hooks,
        schedule=schedule,
        collective=job.collective,
        request=job.setup.stop_request,
        on_summary=recorder.summary,
        needs_steps=workflow.needs_steps,
        inputs_end_together=config.auto_wrap,
    )
    first_steps = FirstSteps(job.state.step, watch=job.stopwatch, find_warnings=find_warnings)
    profiler = Profiler(
        config.profile_steps if job.collective.rank == 0 else None, job.directory.path
    )
    cleanup.callback(first_steps.close)
    cleanup.callback(profiler.close)

    def report(step: int, loss: float) -> None:
        metrics = {"loss": loss}
        if graph.loss_scale is not None:
            metrics["loss_scale"] = float(session.run(graph.loss_scale))
        recorder.training(step, metrics, model.summary_tags)

    def save(state: RunState) -> None:
        checkpointer.save(state)
        sync.note_checkpoint()

    if schedule.checkpoints_between_validations():
        checkpointer.expect_snapshots()
    loop = LoopParts(session=session, schedule=schedule, checkpointer=checkpointer, save=save)
    return Controller(
        state=job.state,
        schedule=schedule,
        runner=runner,
        sync=sync,
        actions=[
            actions.Notify(first_steps.check),
            actions.Notify(lambda state: profiler.before_step(state.step + 1)),
            actions.Notify(recorder.advance),
            actions.Report(schedule, report),
            actions.Commit(checkpointer.is_pending, checkpointer.finish),
            *workflow_session.actions(loop),
        ],
        save=save,
        can_save=lambda: not checkpointer.is_broken,
        finish_saving=checkpointer.finish_after_failure,
        stopwatch=job.stopwatch,
        has_event=workflow_session.has_event,
    )


def _schedule(job: TrainingJob, run_config: Any) -> Schedule:
    config = job.config
    first, last = config.profile_steps or (0, 0)
    return Schedule(
        max_steps=job.max_steps,
        report_every=run_config.log_step_count_steps or _DEFAULT_REPORT_EVERY,
        validate_every=config.validate_every,
        checkpoint_every=config.checkpoint_every,
        summarize_every=run_config.save_summary_steps or None,
        patience=config.early_stopping.patience,
        pauses=(first - 1, last),
    )
