"""One worker's part in a trial's run, from the model's import to its exports."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from estimator_harness import logs, streams
from estimator_harness.api.setup import TrialSetup
from estimator_harness.cluster import agreement
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import missing_names, versions
from estimator_harness.compat.patches import temporary_files
from estimator_harness.compat.tf1 import hints
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.loop.state import PRUNED, Validation
from estimator_harness.loop.stopwatch import EXPORTS, Stopwatch
from estimator_harness.runs import lifecycle, resume
from estimator_harness.runs.worker import Worker
from estimator_harness.storage.record import ModelRecord, RunRecord
from estimator_harness.trials import admission

if TYPE_CHECKING:
    from estimator_harness.estimator.checkpointing.warm_start import Source
    from estimator_harness.estimator.plan import Plan
    from estimator_harness.loading.definition import Definition
    from estimator_harness.trials.exports import Exports
    from estimator_harness.trials.request import TrialRequest


@temporary_files.in_scratch()
@streams.tolerant_stdout()
@missing_names.explained()
@hints.suggesting(hints.FOR_A_TRIAL)
def train(request: TrialRequest, worker: Worker) -> None:
    """The run directory's lock is held, by this process or on its behalf."""
    directory, collective = request.directory, worker.collective
    is_chief = collective.rank == 0
    if collective.size == 1:
        _warn_if_threads_are_settled(request.config.threads)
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

    from estimator_harness.trials import rebuild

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
            lifecycle.explaining_failures(directory, request.config),
        ):
            began_at = first_step
            if saved_step is not None:
                began_at = directory.checkpoints.state(saved_step).first_step
            max_steps, start = _step_limit(definition, setup, began_at), None
            if saved_step is None:
                admission.check_has_steps(request.config, first_step, max_steps)
            if is_chief:
                start = admission.prepare_start(
                    request, model, saved_step, first_step, max_steps, collective
                )
            if start := collective.broadcast_object("start", start):
                _train_from(start, request, worker, definition, setup, continued)


def _train_from(
    start: admission.Start,
    request: TrialRequest,
    worker: Worker,
    definition: Definition,
    setup: TrialSetup,
    continued: Source | None,
) -> None:
    from estimator_harness.estimator.plan import Plan
    from estimator_harness.estimator.reporting.recorder import NullRecorder, Recorder
    from estimator_harness.trials import training

    directory, record, rank = request.directory, start.record, worker.collective.rank
    with logs.capture() as log:
        log.move_to(directory.open_worker_log(rank))
    recorder = NullRecorder()
    if rank == 0:
        events = training.eval_dir(directory.path, definition)
        recorder = Recorder(
            directory, record, request.config, model_dir=directory.path, eval_dir=events
        )
    assert worker.stop is not None
    plan = Plan(
        estimator=definition.estimator,
        input_fn=definition.train_spec.input_fn,
        hooks=definition.train_spec.hooks,
        setup=setup,
        directory=directory,
        state=start.state,
        max_steps=record.max_steps,
        saved_step=start.saved_step,
        initial_prefix=None,
        distribution=training.choose_distribution(definition, setup, start.state, request.cluster),
        recorder=recorder,
        signal=worker.stop,
        stopwatch=Stopwatch(record.seconds, since=log.started_at),
    )
    trial = training.TrialTraining(
        definition,
        plan,
        continued=continued,
        restarts=record.restarts,
        max_validation_batches=request.batches_to_check,
        should_prune=functools.partial(_should_prune, request, worker),
        on_built=functools.partial(_note_late_imports, request, worker.collective, record),
    )
    trial.run()
    if rank == 0:
        _complete(trial.plan, trial.exports, record)


def _warn_if_threads_are_settled(threads: int | None) -> None:
    if threads and "tensorflow" in sys.modules:
        from estimator_harness.compat.private import sessions

        if sessions.has_thread_pools():
            logs.logger.warning(
                "TensorFlow has already run in this process and keeps its threads, so threads=%d "
                "has no effect. Train in a new process to have it.",
                threads,
            )


@contextlib.contextmanager
def continuing(
    config: Config, collective: Collective, saved_step: int | None
) -> Iterator[tuple[Source | None, int]]:
    """The checkpoint behind `continue_from` and its step, until the run has one of its own."""
    from estimator_harness.estimator.checkpointing import continuation, warm_start

    if saved_step is not None or not config.continue_from:
        yield None, 0
        return
    with warm_start.find_checkpoint(config.continue_from, collective, "continue_from") as source:
        step = continuation.first_step(source.prefix, config.continue_from)
        continuation.announce(config.continue_from, step)
        yield source, step


def _check_same_model(request: TrialRequest, collective: Collective, model: ModelRecord) -> None:
    if collective.size > 1:
        values = {"class": model.class_name, **{f"--{k}": v for k, v in model.flags.items()}}
        agreement.check(collective, "another model", values, "Run the same command in every task.")
        sources = {"the model's file": model.source_sha256, **admission.imported_sources(request)}
        agreement.check_code(collective, sources)


def _note_late_imports(request: TrialRequest, collective: Collective, record: RunRecord) -> None:
    """A model_fn or an input_fn may import modules of its own."""
    if collective.size > 1:
        agreement.check_code(collective, admission.imported_sources(request))
    if collective.rank == 0:
        resume.note_changes(record, versions.in_use(), admission.imported_sources(request))


def _step_limit(definition: Definition, setup: TrialSetup, began_at: int) -> int | None:
    config, workers = setup.config, setup.collective.size
    if config.steps:
        return began_at + config.steps
    max_steps = None if config.epochs else config.max_steps or definition.train_spec.max_steps
    if max_steps is None and workers > 1 and not config.auto_wrap:
        raise UsageError(
            f"With workers={workers}, the run needs a length in steps: the workers' inputs would "
            "end at different steps. Set steps or max_steps, or set auto_wrap, with which they "
            "read one input."
        )
    return None if max_steps is None else int(max_steps)


def _complete(plan: Plan, exports: Exports, record: RunRecord) -> None:
    """Makes the last exports, once the training session has given its memory back."""
    directory, state = plan.directory, plan.state
    directory.checkpoints.retain(state, plan.config)  # A kill may have come right after a save.
    folders = {}
    if state.stop_reason != PRUNED:
        with plan.stopwatch.timing(EXPORTS):
            for name, validation in exports.plan.due_at_end(state):
                prefix = directory.checkpoints.fetched_prefix(validation.step)
                exports.export(name, validation, prefix, is_final=True)
                state.exported[name] = state.exported_at_end[name] = validation.step
                directory.checkpoints.update_state(state.step, state)
        folders = exports.newest()
    record.exports = {name: str(path.relative_to(directory.path)) for name, path in folders.items()}
    record.step = state.step
    lifecycle.end(directory, record, None)


def _should_prune(request: TrialRequest, worker: Worker, validation: Validation) -> bool:
    if worker.ask_search is None or not request.can_be_pruned:
        return False
    metric = validation.metrics[request.config.metric]
    verdict = worker.collective.rank == 0 and worker.ask_search(validation.step, metric)
    return worker.collective.broadcast_object("pruning", verdict)
