"""Gives the loop its step runner and its list of actions."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from estimator_harness.estimator import validation
from estimator_harness.estimator.checkpointer import Checkpointer
from estimator_harness.estimator.first_steps import FirstSteps
from estimator_harness.estimator.hook_runner import HookRunner
from estimator_harness.estimator.input_position import InputPosition
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.profiling import Profiler
from estimator_harness.estimator.step_runner import StepRunner
from estimator_harness.estimator.train_graph import ModelGraph, TrainGraph
from estimator_harness.loop import actions
from estimator_harness.loop.controller import Controller
from estimator_harness.loop.schedule import Schedule
from estimator_harness.loop.state import RunState, Validation
from estimator_harness.loop.stopwatch import CHECKPOINTS
from estimator_harness.loop.sync import WorkerSync

_DEFAULT_REPORT_EVERY = 100


def build_controller(
    job: TrainingJob,
    session: Any,
    coordinator: Any,
    *,
    model: ModelGraph,
    graph: TrainGraph,
    position: InputPosition,
    hooks: HookRunner | None,
    validator: validation.Validator,
    checkpointer: Checkpointer,
    find_warnings: Callable[[], Iterable[str]],
    cleanup: contextlib.ExitStack,
) -> Controller:
    config, recorder, schedule = job.config, job.recorder, _schedule(job)
    sync = WorkerSync(
        job.collective,
        request=job.setup.stop_request,
        signal=job.signal,
        checkpoint_every_secs=config.checkpoint_every_secs,
        every_step=hooks is not None,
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
    )
    first_steps = FirstSteps(
        job.state.step,
        schedule=schedule,
        watch=job.stopwatch,
        read_global_step=lambda: session.run(graph.global_step),
        find_warnings=find_warnings,
    )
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

    def validate(step: int) -> dict[str, Any] | None:
        with job.stopwatch.timing(CHECKPOINTS):
            prefix = checkpointer.stage_weights(step)
        try:
            values = validator.validate(prefix, lambda: job.signal.signal_number is not None)
        except validation.Aborted:
            return None
        metrics = validation.recorded_metrics(values, config.metric)
        recorder.validation(step, values, metrics)
        return metrics

    def save(state: RunState) -> None:
        checkpointer.save(state)
        sync.note_checkpoint()

    def export(name: str, exported: Validation) -> None:
        if job.collective.rank == 0:
            prefix = job.directory.checkpoints.prefix(exported.step)
            with validator.own_random_state():
                job.exports.export(name, exported, prefix, is_final=False)

    has_listeners = bool(job.definition.train_spec.saving_listeners)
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
            actions.Validate(schedule, config, job.exports.plan, validate),
            actions.Prune(schedule, job.should_prune),
            actions.Checkpoint(schedule, config, job.exports.plan, save, has_listeners),
            actions.Export(job.exports.plan, export),
            actions.Notify(validator.prepare_next),
        ],
        save=save,
        can_save=lambda: not checkpointer.is_broken,
        stopwatch=job.stopwatch,
    )


def _schedule(job: TrainingJob) -> Schedule:
    config, run_config = job.config, job.definition.estimator.config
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
