"""One worker's part in a run, from the model's import to its exports."""

import contextlib
from collections.abc import Callable, Iterator

from estimator_harness import logs
from estimator_harness.compat import missing_names, temporary_files
from estimator_harness.compat.errors import determinism_refusal
from estimator_harness.distributed.collective import Collective
from estimator_harness.errors import HarnessError, RunError, UsageError, user_traceback
from estimator_harness.jobs import admission
from estimator_harness.jobs.referee import Referee
from estimator_harness.jobs.request import Request
from estimator_harness.loop.stopwatch import EXPORTS, Stopwatch
from estimator_harness.runs import files
from estimator_harness.runs import record as states
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.progress import PRUNED, Validation
from estimator_harness.signals import StopSignal


@temporary_files.in_scratch()
@logs.tolerant_stdout()
@missing_names.explained()
def work(request: Request, collective: Collective, stop: StopSignal, log: logs.Log) -> None:
    """The caller holds the run directory's lock."""
    directory, config, is_first = request.directory, request.config, collective.rank == 0
    trial_class = request.model.load()
    request.parse_flags()
    model = admission.describe_model(request.model, trial_class)
    if is_first:
        admission.check_model(directory, model)

    from estimator_harness.serving.exports import Exports
    from estimator_harness.training import rebuild, trainer
    from estimator_harness.training.job import TrainingJob
    from estimator_harness.training.recorder import Recorder, SilentRecorder
    from estimator_harness.trial.wiring import Wiring

    wiring = Wiring(
        config, collective, directory.path, max(directory.checkpoints.steps(), default=0)
    )
    wiring.batches_to_check = request.batches_to_check
    wiring.opened_checkpoints = directory.read_opened_checkpoints()
    model_dir = directory.model_dir(collective.rank)
    with rebuild.built(trial_class, wiring, model_dir, announce=True) as definition:
        max_steps = config.max_steps or definition.train_spec.max_steps
        if max_steps is None and collective.size > 1:
            raise UsageError(
                f"With workers={collective.size}, the run needs a length: the workers' inputs "
                "would end at different steps. Set max_steps, in the config or the TrainSpec."
            )
        wiring.max_steps = max_steps = None if max_steps is None else int(max_steps)
        with (
            files.explaining_full_disk(directory.path),
            _explaining_determinism(config.deterministic),
        ):
            start = admission.admit(request, model, max_steps) if is_first else None
            start = collective.exchange("start", start)[0]
            if start is None:
                return
            wiring.first_step = start.progress.step
            log.move_to(directory.worker_log(collective.rank))
            stopwatch = Stopwatch(start.record.seconds, since=log.started_at)
            exports, state = Exports(definition, config.seed, directory.exports), start.progress

            def export(name: str, validation: Validation, is_final: bool = False) -> None:
                prefix = directory.checkpoints.prefix(validation.step)
                exports.export(name, validation, prefix, is_final=is_final)

            recorder = Recorder(directory, start.record, config) if is_first else SilentRecorder()
            trainer.train(
                TrainingJob(
                    definition=definition,
                    wiring=wiring,
                    directory=directory,
                    state=state,
                    saved_step=start.saved_step,
                    restarts=start.record.restarts,
                    recorder=recorder,
                    export_plan=exports.plan,
                    export=export,
                    should_prune=_pruning(request, collective),
                    signal=stop,
                    stopwatch=stopwatch,
                )
            )
            if is_first:
                record, is_pruned = start.record, state.stop_reason == PRUNED
                with stopwatch.timing(EXPORTS):
                    for name, validation in () if is_pruned else exports.plan.due_at_end(state):
                        export(name, validation, is_final=True)
                        state.exported[name] = state.exported_at_end[name] = validation.step
                        directory.checkpoints.update_progress(state.step, state)
                folders = {} if is_pruned else exports.newest()
                record.exports = {n: str(f.relative_to(directory.path)) for n, f in folders.items()}
                record.state, record.step = states.COMPLETED, start.progress.step
                directory.write_record(record)


def _pruning(request: Request, collective: Collective) -> Callable[[Validation], bool]:
    if request.questions is None:
        return lambda validation: False
    return Referee(request.questions, request.config.metric, collective).stops_at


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
