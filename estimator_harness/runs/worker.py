"""One worker's part in a run, from the model's import to its exports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from estimator_harness import logs
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.pipe import AskSearch
from estimator_harness.compat import missing_names, temporary_files
from estimator_harness.compat.errors import determinism_refusal
from estimator_harness.compat.tf1 import hints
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
    from estimator_harness.estimator.job import TrainingJob
    from estimator_harness.loading.definition import Definition


@temporary_files.in_scratch()
@logs.tolerant_stdout()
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
    trial_class = request.model.load()
    request.parse_flags()
    model = admission.describe_model(request.model, trial_class)
    if is_chief:
        admission.check_model(directory, model)
    saved_step = directory.step_to_resume() if is_chief else None
    saved_step = collective.exchange("step to resume", saved_step)[0]

    from estimator_harness.estimator import rebuild, trainer

    setup = TrialSetup(
        config=request.config,
        collective=collective,
        run_path=directory.path,
        first_step=saved_step or 0,
        opened_checkpoints=directory.read_opened_checkpoints(),
    )
    model_dir = directory.model_dir(collective.rank)
    with rebuild.built(trial_class, setup, model_dir, announce=True) as definition:
        max_steps = _step_limit(definition, setup)
        with (
            files.explaining_full_disk(directory.path),
            _explaining_determinism(setup.config.deterministic),
        ):
            start = admission.admit(request, model, saved_step, max_steps) if is_chief else None
            start = collective.exchange("start", start)[0]
            if start is None:
                return
            log.move_to(directory.open_worker_log(collective.rank))
            pruning = _pruning(request, collective, ask_search)
            job = _training_job(request, definition, setup, start, stop, pruning, log.started_at)
            trainer.train(job)
            if is_chief:
                _complete(job, start.record)


def _step_limit(definition: Definition, setup: TrialSetup) -> int | None:
    max_steps, workers = setup.config.max_steps or definition.train_spec.max_steps, setup.collective
    if max_steps is None and workers.size > 1:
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
    should_prune: Callable[[Validation], bool],
    started_at: float,
) -> TrainingJob:
    from estimator_harness.estimator.exports import Exports
    from estimator_harness.estimator.job import TrainingJob
    from estimator_harness.estimator.recorder import NullRecorder, Recorder

    directory, config, record = request.directory, request.config, start.record
    return TrainingJob(
        definition=definition,
        setup=setup,
        directory=directory,
        state=start.state,
        max_steps=record.max_steps,
        saved_step=start.saved_step,
        restarts=record.restarts,
        max_validation_batches=request.batches_to_check,
        recorder=NullRecorder() if setup.collective.rank else Recorder(directory, record, config),
        exports=Exports(definition, config.seed, directory.exports),
        should_prune=should_prune,
        signal=stop,
        stopwatch=Stopwatch(record.seconds, since=started_at),
    )


def _complete(job: TrainingJob, record: states.RunRecord) -> None:
    """Makes the last exports, once the training session has given its memory back."""
    directory, state, is_pruned = job.directory, job.state, job.state.stop_reason == PRUNED
    with job.stopwatch.timing(EXPORTS):
        for name, validation in () if is_pruned else job.exports.plan.due_at_end(state):
            prefix = directory.checkpoints.prefix(validation.step)
            job.exports.export(name, validation, prefix, is_final=True)
            state.exported[name] = state.exported_at_end[name] = validation.step
            directory.checkpoints.update_state(state.step, state)
    folders = {} if is_pruned else job.exports.newest()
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
        return collective.exchange("pruning", verdict)[0]

    return should_prune


@contextlib.contextmanager
def _explaining_determinism(is_enabled: bool) -> Iterator[None]:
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
