"""One worker's part in a run, from the model's import to its exports."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from estimator_harness import logs, streams
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster import agreement
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.compat import missing_names
from estimator_harness.compat.patches import temporary_files
from estimator_harness.compat.private.errors import determinism_refusal
from estimator_harness.compat.tf1 import hints
from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError, RunError, UsageError, user_traceback
from estimator_harness.loop.state import PRUNED, Validation
from estimator_harness.loop.stopwatch import EXPORTS, Stopwatch
from estimator_harness.runs import admission
from estimator_harness.runs.request import Request
from estimator_harness.signals import StopSignal
from estimator_harness.storage import files
from estimator_harness.storage import record as states
from estimator_harness.storage.directory import RunDirectory

if TYPE_CHECKING:
    from estimator_harness.estimator.exports import Exports
    from estimator_harness.estimator.job import TrainingJob
    from estimator_harness.loading.definition import Definition


@temporary_files.in_scratch()
@streams.tolerant_stdout()
@missing_names.explained()
@hints.suggesting(hints.FOR_A_TRIAL)
def work(
    request: Request,
    collective: Collective,
    stop: StopSignal,
    log: logs.Log,
    ask_search: AskSearch | None = None,
) -> None:
    """The caller holds the run directory's lock."""
    directory, is_chief = request.directory, collective.rank == 0
    directory.work_as(collective.rank)
    trial_class = request.model.load()
    request.parse_flags()
    model = admission.describe_model(request.model, trial_class)
    _check_same_model(request, collective, model)
    if is_chief:
        admission.check_model(directory, model)
    saved_step = directory.step_to_resume() if is_chief else None
    saved_step = collective.broadcast_object("step to resume", saved_step)
    if saved_step is not None:
        directory.checkpoints.fetch(saved_step, collective)

    from estimator_harness.estimator import rebuild, trainer
    from estimator_harness.estimator.trial_workflow import TrialWorkflow

    with continuing(request.config, collective, saved_step) as (continued, first_step):
        setup = TrialSetup(
            config=request.config,
            collective=collective,
            run_path=directory.path,
            run_location=directory.location,
            first_step=saved_step or first_step,
            opened_checkpoints=directory.read_opened_checkpoints(),
        )
        model_dir = directory.model_dir(collective.rank)
        with (
            rebuild.built(trial_class, setup, model_dir, announce=True) as definition,
            files.explaining_full_disk(directory.path),
            explaining_determinism(setup.config.deterministic),
        ):
            max_steps, start = _step_limit(definition, setup), None
            if saved_step is None:
                admission.check_has_steps(request.config, first_step, max_steps)
            if is_chief:
                start = admission.admit(
                    request, model, saved_step, first_step, max_steps, collective.engine
                )
            start = collective.broadcast_object("start", start)
            if start is None:
                return
            log.move_to(directory.open_worker_log(collective.rank))
            job = _training_job(request, definition, setup, start, stop, log.started_at)
            workflow = TrialWorkflow(
                job,
                definition,
                restarts=start.record.restarts,
                continued=continued,
                max_validation_batches=request.batches_to_check,
                should_prune=_pruning(request, collective, ask_search),
                on_built=functools.partial(_note_late_imports, request, collective, start.record),
            )
            trainer.train(job, workflow)
            if is_chief:
                _complete(job, workflow.exports, start.record)


@contextlib.contextmanager
def continuing(
    config: Config, collective: Collective, saved_step: int | None
) -> Iterator[tuple[str | None, int]]:
    """The checkpoint behind `continue_from` and its step, until the run has one of its own."""
    from estimator_harness.estimator.checkpointing import continuation, warm_start

    if saved_step is not None or not config.continue_from:
        yield None, 0
        return
    with warm_start.find_checkpoint(config.continue_from, collective, "continue_from") as prefix:
        step = continuation.first_step(prefix, config.continue_from)
        continuation.announce(config.continue_from, step)
        yield prefix, step


def _check_same_model(request: Request, collective: Collective, model: states.ModelRecord) -> None:
    if collective.size > 1:
        values = {"class": model.class_name, **{f"--{k}": v for k, v in model.flags.items()}}
        agreement.check(collective, "another model", values, "Run the same command in every task.")
        sources = {"the model's file": model.source_sha256, **admission.imported_sources(request)}
        agreement.check_code(collective, sources)


def _note_late_imports(request: Request, collective: Collective, record: states.RunRecord) -> None:
    """A model_fn or an input_fn may import modules of its own."""
    if collective.size > 1:
        agreement.check_code(collective, admission.imported_sources(request))
    if collective.rank == 0:
        admission.note_changes(request, record)


def _step_limit(definition: Definition, setup: TrialSetup) -> int | None:
    max_steps, workers = setup.config.max_steps or definition.train_spec.max_steps, setup.collective
    if max_steps is None and workers.size > 1 and not setup.config.auto_wrap:
        raise UsageError(
            f"With workers={workers.size}, the run needs a length: the workers' inputs "
            "would end at different steps. Set max_steps, in the config or the TrainSpec."
        )
    return None if max_steps is None else int(max_steps)


def _training_job(
    request: Request,
    definition: Definition,
    setup: TrialSetup,
    start: admission.Start,
    stop: StopSignal,
    started_at: float,
) -> TrainingJob:
    from estimator_harness.estimator.job import TrainingJob
    from estimator_harness.estimator.reporting.recorder import NullRecorder, Recorder
    from estimator_harness.estimator.trial_workflow import eval_dir

    directory, config, record = request.directory, request.config, start.record
    folders: dict[str, Any] = {
        "model_dir": directory.path,
        "eval_dir": eval_dir(directory.path, definition),
    }
    is_chief = setup.collective.rank == 0
    return TrainingJob(
        setup=setup,
        directory=directory,
        state=start.state,
        max_steps=record.max_steps,
        saved_step=start.saved_step,
        recorder=Recorder(directory, record, config, **folders) if is_chief else NullRecorder(),
        signal=stop,
        stopwatch=Stopwatch(record.seconds, since=started_at),
    )


def _complete(job: TrainingJob, exports: Exports, record: states.RunRecord) -> None:
    """Makes the last exports, once the training session has given its memory back."""
    directory, state, is_pruned = job.directory, job.state, job.state.stop_reason == PRUNED
    directory.checkpoints.retain(state, job.config)  # A kill may have come right after a save.
    with job.stopwatch.timing(EXPORTS):
        for name, validation in () if is_pruned else exports.plan.due_at_end(state):
            prefix = directory.checkpoints.whole_prefix(validation.step)
            exports.export(name, validation, prefix, is_final=True)
            state.exported[name] = state.exported_at_end[name] = validation.step
            directory.checkpoints.update_state(state.step, state)
    folders = {} if is_pruned else exports.newest()
    record.exports = {name: str(each.relative_to(directory.path)) for name, each in folders.items()}
    record.state, record.step = states.COMPLETED, state.step
    directory.write_record(record)


def _pruning(
    request: Request, collective: Collective, ask_search: AskSearch | None
) -> Callable[[Validation], bool]:
    def should_prune(validation: Validation) -> bool:
        if ask_search is None or not request.can_be_pruned:
            return False
        metric = validation.metrics[request.config.metric]
        verdict = collective.rank == 0 and ask_search(validation.step, metric)
        return collective.broadcast_object("pruning", verdict)

    return should_prune


@contextlib.contextmanager
def explaining_determinism(is_enabled: bool) -> Iterator[None]:
    """TensorFlow refuses some ops under a setting that the user may not know is on."""
    try:
        yield
    except Exception as error:
        if not is_enabled or (cause := determinism_refusal(error)) is None:
            raise
        raise RunError(
            f"{cause}\nThe config's `deterministic`, which is on by default, enables "
            f"it. Set it to false, or change this op:\n{user_traceback(error)}"
        ) from None


@contextlib.contextmanager
def owning(directory: RunDirectory) -> Iterator[None]:
    """Holds the run directory, and records in it how a job that began there has ended."""
    with directory.claim():
        try:
            yield
        except BaseException as error:
            _record_end(directory, error)
            raise
        finally:
            if directory.find_record():
                directory.checkpoints.clear_staging()


def _record_end(directory: RunDirectory, error: BaseException) -> None:
    with contextlib.suppress(OSError, HarnessError):  # The error at hand matters more.
        record = directory.find_record()
        if record is None or record.state != states.RUNNING:
            return
        directory.checkpoints.clear_staging()  # Which makes room on a full disk.
        record.state, record.error = states.ending(error)
        directory.write_record(record)
