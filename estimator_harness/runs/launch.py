"""Trains a model: in this process, on workers that it starts, or in a job that it has joined."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator

from estimator_harness import logs, signals
from estimator_harness.cluster import agreement, engines, environment, jobs
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.cluster.launch import restarts
from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.compat import missing_names
from estimator_harness.config.schema import Config
from estimator_harness.errors import Interrupted, RunError, UsageError, WorkerLost
from estimator_harness.loading import importing
from estimator_harness.runs import admission, worker
from estimator_harness.runs.request import Request
from estimator_harness.storage.bucket.mirror import location

# Set in a process that the launcher has started, where a call of `train` can only be a mistake.
is_launched_worker = False


@contextlib.contextmanager
def raising_as_python_would() -> Iterator[None]:
    try:
        yield
    except Interrupted as interruption:
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(interruption.exit_status) from None


def refuse_in_a_worker() -> None:
    if is_launched_worker:
        raise UsageError(
            "A worker imported the model's file, which began to train. "
            'Put that call under `if __name__ == "__main__":`.'
        )


def run(request: Request) -> None:
    refuse_in_a_worker()
    with signals.handled() as stop, importing.own_search_path():
        run_with_stop_signal(request, stop)


@missing_names.explained()
def run_with_stop_signal(
    request: Request, stop: signals.StopSignal, ask_search: AskSearch | None = None
) -> None:
    with environment.using_threads(request.config.threads):
        if request.job:
            _join(request, request.job, stop)
            return
        request = admission.check_config(request)
        if request.config.workers > 1 or request.config.hosts:
            _launch(request, stop, ask_search)
            return
        with logs.capture() as log, worker.owning(request.directory):
            request.tell_notes()
            _warn_if_threads_are_settled(request.config.threads)
            worker.work(request, OneWorker(), stop, log, ask_search)


def _warn_if_threads_are_settled(threads: int | None) -> None:
    if threads and "tensorflow" in sys.modules:
        from estimator_harness.compat.private import internals

        if internals.has_thread_pools():
            logs.logger.warning(
                "TensorFlow has already run in this process and keeps its threads, so threads=%d "
                "has no effect. Train in a new process to have it.",
                threads,
            )


def check_can_launch(request: Request) -> None:
    if request.config.workers > 1 or request.config.hosts:
        request.check_can_be_imported("Workers")
        _engine(request)


def _engine(request: Request) -> str:
    file = request.model.file
    packages = engines.PACKAGES.items()
    called = [engine for engine, package in packages if file and importing.imports(file, package)]
    recorded = request.directory.recorded_engine()
    return engines.choose(request.config, request.job, recorded=recorded, called=called)


def _launch(request: Request, stop: signals.StopSignal, ask_search: AskSearch | None) -> None:
    config, directory = request.config, request.directory
    check_can_launch(request)
    with logs.capture() as log, worker.owning(directory), stop.deferred():
        request.tell_notes()
        ticket = directory.ticket
        try:
            restarts.run_job(
                f"{__package__}.worker_main",
                {**request.to_json(), "ticket": ticket and dataclasses.asdict(ticket)},
                config,
                _engine(request),
                stop,
                logs=location(directory.worker_log(0).parent),
                ask_search=ask_search,
            )
        except Exception:  # A killed or frozen worker can't log the cause itself.
            if directory.find_record():
                log.move_to(directory.open_log("launcher"))
            raise


def _join(request: Request, job: jobs.Job, stop: signals.StopSignal) -> None:
    is_chief, timeout_secs = request.is_chief, request.config.worker_timeout_secs
    store = request.directory.secret_store()
    with (
        logs.capture(to_screen=is_chief) as log,
        engines.joined(job, _engine(request), store, timeout_secs) as workers,
        stop.deferred(),
    ):
        try:
            agreement.check_config(workers, request.config, request.unset)
            with worker.owning(request.directory) if is_chief else contextlib.nullcontext():
                if is_chief:
                    request = admission.check_config(request)
                    request.tell_notes()
                settled = workers.broadcast_object("config", request.config.to_mapping())
                request = request.resuming(Config.from_mapping(settled))
                ticket = workers.broadcast_object("claim", request.directory.ticket)
                with request.directory.writing_for(ticket):
                    worker.work(request, workers, stop, log)
                workers.barrier("last write")  # Before rank 0 gives up the claim.
            workers.barrier("done")  # The run's record is final before any worker reads it.
        except Exception as error:
            if engines.is_peer_failure(error):
                cause = f" {error}" if isinstance(error, WorkerLost) else ""
                raise RunError(f"Worker {workers.rank} stops because another has.{cause}") from None
            raise
