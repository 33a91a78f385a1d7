"""Runs a job of workers to its end, and starts it again when a worker is killed."""

from typing import Any

from estimator_harness.cluster.launch import launcher, supervisor
from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.config.schema import Config
from estimator_harness.errors import Interrupted, RunError
from estimator_harness.logs import logger
from estimator_harness.signals import StopSignal


def run_job(
    module: str,
    payload: Any,
    config: Config,
    engine: str,
    stop: StopSignal,
    *,
    logs: str,
    ask_search: AskSearch | None = None,
    shares_stdout: bool = False,
) -> dict[str, Any]:
    """Returns rank 0's outcome. With `shares_stdout`, that worker prints to our stdout."""
    launcher.check_logins(config)
    restarts = 0
    while True:
        try:
            with launcher.started(
                module, payload, config, engine, shares_stdout=shares_stdout
            ) as job:
                timeout = config.worker_timeout_secs
                supervisor.supervise(
                    job, stop, timeout_secs=timeout, logs=logs, ask_search=ask_search
                )
            return job[0].outcome or {}
        except supervisor.WorkerKilled as killed:
            if stop.signal_number:
                raise Interrupted(stop.signal_number) from None
            if restarts == config.max_restarts:
                raise RunError(
                    f"{killed} The job has used up its max_restarts={restarts}. The workers' "
                    f"logs are in {logs}."
                ) from None
            restarts += 1
            logger.warning(
                "%s Restarting from the last checkpoint (%d of %d).",
                *(killed, restarts, config.max_restarts),
            )
