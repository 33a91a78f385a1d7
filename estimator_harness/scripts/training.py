"""Runs one of a script's calls of `train` on the loop. Every worker does."""

import contextlib
import sys
import time
from pathlib import Path

from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster import agreement
from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.private import estimators, internals
from estimator_harness.estimator import rebuild, seeding, trainer
from estimator_harness.estimator.job import TrainingJob
from estimator_harness.estimator.reporting.recorder import NullRecorder, Recorder
from estimator_harness.gradients import optimizers
from estimator_harness.loading import importing
from estimator_harness.loop.state import INPUT_ENDED, RunState, TrainCall
from estimator_harness.loop.stopwatch import Stopwatch
from estimator_harness.runs.worker import explaining_determinism
from estimator_harness.scripts.calls import TrainArguments, TrainStart
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.session import Chief
from estimator_harness.scripts.workflow import ScriptWorkflow
from estimator_harness.signals import StopSignal
from estimator_harness.storage import files
from estimator_harness.storage.model_dir import ModelDir


def train(
    process: Process,
    arguments: TrainArguments,
    start: TrainStart,
    saved_step: int | None,
    stop: StopSignal,
    chief: Chief | None,
) -> None:
    """Raises Interrupted if a signal has come before the call's end."""
    config, estimator = process.request.config, arguments.estimator
    if process.request.job or process.collective.host_count > 1:
        agreement.check_code(process.collective, _sources())
    job = _job(process, start, saved_step, stop, chief)
    workflow = ScriptWorkflow(process, job, arguments, start, chief)
    run_config = estimators.local_config(estimator.config)
    run_config = run_config.replace(session_config=rebuild.on_own_gpus(run_config.session_config))
    with contextlib.ExitStack() as stack:
        stack.enter_context(process.turns.training())
        stack.enter_context(files.explaining_full_disk(job.directory.path))
        stack.enter_context(explaining_determinism(config.deterministic))
        stack.enter_context(internals.op_determinism(config.deterministic))
        stack.enter_context(overriding(estimator, **estimators.configured_fields(run_config)))
        if process.collective.size > 1:
            optimizers.wrap_existing()
            stack.enter_context(optimizers.wrapping_all())
        stack.enter_context(estimators.with_final_loss(estimator, lambda: job.state.last_loss))
        trainer.train(job, workflow)

    process.randomness.move_to(start.identity, "end")
    has_drawn = workflow.session and workflow.session.python.input_has_drawn()
    if has_drawn and job.state.stop_reason != INPUT_ENDED:
        # How far its threads have read ahead is a matter of timing.
        seeding.seed_globals(process.randomness.seed_for(start.identity, "globals"))


def _sources() -> dict[str, str]:
    """The checksums of the script and of the modules that it has imported."""
    with file_events.unobserved():
        script = importing.file_of(sys.modules["__main__"])
        sources = importing.local_sources(script.parent if script else Path.cwd())
        return sources | ({"the script": importing.checksum(script)} if script else {})


def _job(
    process: Process,
    start: TrainStart,
    saved_step: int | None,
    stop: StopSignal,
    chief: Chief | None,
) -> TrainingJob:
    config, model_dir = process.request.config, ModelDir(start.model_dir)
    state = RunState(start.first_step, start.first_step, call=TrainCall())
    if saved_step is not None:
        state = model_dir.run.checkpoints.state(saved_step)
    if state.stop_reason == INPUT_ENDED:  # It ends again, and draws on the way what it drew before.
        state.stop_reason = None
    recorder, record = NullRecorder(), chief and chief.record
    if chief and record:
        recorder = Recorder(
            *(model_dir.run, record, config),
            model_dir=model_dir.path,
            eval_dir=None,
            may_repeat_steps=chief.may_repeat_steps,
        )
    return TrainingJob(
        setup=TrialSetup(
            config=config,
            collective=process.collective,
            run_path=model_dir.run.path,
            first_step=state.step,
            opened_checkpoints={},
        ),
        directory=model_dir.run,
        state=state,
        max_steps=None,
        saved_step=saved_step,
        recorder=recorder,
        signal=stop,
        stopwatch=Stopwatch(record.seconds if record else {}, since=time.monotonic()),
    )
