"""Runs a request: in this process, on workers that it starts, or in a job that it has joined.

All three do the same: one process owns the run, and each worker prepares its process, joins the
others and works.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from estimator_harness import logs, signals
from estimator_harness.cluster import agreement, engines, environment, jobs, parameter_servers
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.cluster.launch import restarts
from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.compat import missing_names
from estimator_harness.compat.patches import cluster_tasks
from estimator_harness.errors import Interrupted, RunError, UsageError, WorkerLost
from estimator_harness.runs.request import Request
from estimator_harness.runs.worker import Worker
from estimator_harness.signals import StopSignal

# Set in a process that we have started, where a call of `train` can only be a mistake.
is_launched_worker = False


@missing_names.explained()
def run(
    request: Request, stop: StopSignal | None, ask_search: AskSearch | None = None
) -> dict[str, Any]:
    """Returns what rank 0 has reported, if it has run in another process.

    Without `stop`, a lone worker is left to handle signals itself.
    """
    if (cluster := jobs.find_cluster()) and cluster.task_type == jobs.PARAMETER_SERVER:
        with logs.beside_other_output():
            parameter_servers.wait_for_the_job(cluster, request.config.worker_timeout_secs)
        return {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment.using_threads(request.config.threads))
        stack.enter_context(cluster_tasks.without_servers())
        if cluster and cluster.is_first:
            stack.enter_context(parameter_servers.kept_waiting(cluster))
        if not request.shares_screen:
            stack.enter_context(logs.capture(to_screen=request.is_chief))
        if request.job:
            _join(request, request.job, stop or stack.enter_context(signals.handled()))
        elif request.launches_workers:
            return _launch(request, stop or stack.enter_context(signals.handled()), ask_search)
        else:
            with (
                request.owning() as settled,
                _showing_its_cluster(request),
                settled.in_worker(None),
            ):
                settled.work(Worker(collective=OneWorker(), stop=stop, ask_search=ask_search))
    return {}


def _showing_its_cluster(request: Request) -> contextlib.AbstractContextManager[None]:
    """The user's code sees the cluster in TF_CONFIG only if its tasks are the workers."""
    return contextlib.nullcontext() if request.cluster else jobs.without_cluster()


def _launch(request: Request, stop: StopSignal, ask_search: AskSearch | None) -> dict[str, Any]:
    engine, kind = request.engine(), type(request)
    with request.owning() as settled, _showing_its_cluster(request), stop.deferred():
        return restarts.run_job(
            f"{__package__}.worker_main",
            {"kind": f"{kind.__module__}:{kind.__name__}", "request": settled.to_json()},
            settled.config,
            engine,
            stop,
            logs=request.logs_location,
            ask_search=ask_search,
            shares_stdout=request.shares_screen,
        )


def _join(request: Request, job: jobs.Job, stop: StopSignal) -> None:
    engine, secrets = request.engine(), request.secret_store()
    with (
        _showing_its_cluster(request),
        request.in_worker(None),
        engines.joined(job, engine, secrets, request.config.worker_timeout_secs) as workers,
        stop.deferred(),
        _explaining_lost_peers(job.rank),
    ):
        agreement.check_config(workers, request.config, request.unset)
        with request.owning() if request.is_chief else contextlib.nullcontext(request) as settled:
            settled.work(Worker(collective=workers, stop=stop))
        if request.ends_together:
            workers.barrier("done")  # The run's record is final before any worker reads it.


@contextlib.contextmanager
def _explaining_lost_peers(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not engines.is_peer_failure(error):
            raise
        cause = f" {error}" if isinstance(error, WorkerLost) else ""
        raise RunError(f"Worker {rank} stops because another has.{cause}") from None


def refuse_in_a_worker() -> None:
    if is_launched_worker:
        raise UsageError(
            "A worker imported the model's file, which began to train. "
            'Put that call under `if __name__ == "__main__":`.'
        )


@contextlib.contextmanager
def raising_as_python_would() -> Iterator[None]:
    """For the Python interface, where a signal's clean stop ends as the signal itself would."""
    try:
        yield
    except Interrupted as interruption:
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(interruption.exit_status) from None
