"""Runs a managed script: in this process, on workers that it starts, or in a job that it joins."""

import os
import sys
from typing import NoReturn

from estimator_harness import logs, signals
from estimator_harness.cluster import engines, environment, jobs, restarts
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.errors import HarnessError, Interrupted, user_traceback
from estimator_harness.scripts import worker
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.storage.model_dir import RUN_FOLDER, ModelDir


def restart_with_fixed_hashes() -> None:
    """Python orders a set of strings anew in each process, and scripts build vocabularies so."""
    if os.environ.get("PYTHONHASHSEED", "random") in ("random", ""):
        variables = {**os.environ, "PYTHONHASHSEED": "0"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def run(request: ScriptRequest, *, ends_the_process: bool) -> int:
    """Returns the script's exit status, unless the script raises it."""
    config = request.config

    def forget(_: BaseException | None, finished: list[ModelDir]) -> None:
        for each in finished:
            each.calls.remove_at_exit() if ends_the_process else each.calls.remove()

    with logs.beside_other_output():
        for note in request.notes:
            logs.logger.warning("%s", note)
    with environment.using_threads(config.threads), jobs.without_cluster():
        if request.job:
            engine = engines.choose(config.engine, request.job)
            worker.prepare(request)
            with (
                signals.handled() as stop,
                engines.joined(request.job, engine, config.worker_timeout_secs) as workers,
                stop.deferred(),
            ):
                process = worker.process_of(request, workers, stop, _exit)
                if workers.rank:
                    worker.follow(process)
                worker.lead(process, forget, _forget_now)
        elif config.workers > 1 or config.hosts:
            return _launch(request)
        else:
            worker.prepare(request)
            worker.lead(worker.process_of(request, OneWorker(), None, _exit), forget, _forget_now)
    return 0


def _launch(request: ScriptRequest) -> int:
    engine = engines.choose(request.config.engine, None)
    with signals.handled() as stop, stop.deferred(), logs.beside_other_output():
        try:
            outcome = restarts.run_job(
                f"{__package__}.worker_main",
                request.to_json(),
                request.config,
                engine,
                stop,
                logs=f"MODEL_DIR/{RUN_FOLDER}/logs",
                shares_stdout=True,
            )
        except Interrupted:
            logs.logger.info("Stopped. Run the same command again to resume.")
            raise
    _forget_now(None, [*map(ModelDir, outcome["finished"])])
    return outcome["status"]


def _forget_now(_: BaseException | None, finished: list[ModelDir]) -> None:
    for each in finished:
        each.calls.remove()


def _exit(error: BaseException | None) -> NoReturn:
    if isinstance(error, HarnessError):
        logs.print_to_stderr(f"Error: {error}")
    elif error is not None and not isinstance(error, Interrupted):
        logs.print_to_stderr(user_traceback(error))
    worker.exit_at_once(0 if error is None else getattr(error, "exit_status", 1))
