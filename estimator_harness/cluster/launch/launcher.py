"""Starts a job's workers, each with a pipe to this process, directly or through ssh.

`horovodrun` and `mpirun` kill workers soon after a signal, mix their output, and never name a
stalled rank. So this launcher supervises the workers on every engine.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from estimator_harness import logs
from estimator_harness.cluster import engines, signing
from estimator_harness.cluster.engines import gloo, local_transport
from estimator_harness.cluster.launch import forwarding, mpirun, placement, remote
from estimator_harness.cluster.launch.mpi_relay import STDOUT_VARIABLE
from estimator_harness.cluster.launch.process import WorkerProcess
from estimator_harness.config.schema import Config


def check_logins(config: Config) -> None:
    remote.check_logins(placement.remote_hosts_in_use(config), config.worker_timeout_secs)


@contextlib.contextmanager
def started(
    module: str, payload: Any, config: Config, engine: str, *, shares_stdout: bool = False
) -> Iterator[list[WorkerProcess]]:
    """Runs `python -m module` on each worker, and ends all of them on leaving."""
    places = placement.configured_places(config)
    remote_hosts = placement.remote_hosts_in_use(config)
    # An engine's own timeout knows less of the cause, so it must come after the supervisor's.
    timeout_secs = 2 * config.worker_timeout_secs + 600
    command = [sys.executable, "-m", module]
    variables: list[dict[str, str]] = [{}] * len(places)
    endpoints: Sequence[local_transport.Endpoint | None] = [None] * len(places)
    # The engine's own server outlasts the workers.
    with contextlib.ExitStack() as server, contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as inherited:
            if engine == engines.LOCAL:
                endpoints = inherited.enter_context(local_transport.endpoints(len(places)))
            elif engine == engines.MPI:
                command = mpirun.through_relay(command)
            else:
                address = placement.address_towards(min(remote_hosts, default=placement.LOOPBACK))
                variables = server.enter_context(gloo.serving(places, address, timeout_secs))
            workers = []
            for place, endpoint in zip(places, endpoints, strict=True):
                host = place.hostname if place.hostname in remote_hosts else None
                descriptors = endpoint.descriptors if endpoint else []
                process = _start(command, host, descriptors, shares_stdout and place.rank == 0)
                workers.append(WorkerProcess(place.rank, process))
                stack.callback(workers[-1].close)
        if engine == engines.MPI:
            timeout = config.worker_timeout_secs
            server.enter_context(mpirun.running(workers, places, remote_hosts, timeout))
        secret = signing.new_secret()
        for worker, place, endpoint in zip(workers, places, endpoints, strict=True):
            worker.send(
                payload=payload,
                environment=forwarding.variables_for(payload) | variables[place.rank],
                log_level=logs.tensorflow_level(),
                rank=place.rank,
                local_size=place.local_size,
                invitation=engines.Invitation(
                    engine=engine,
                    size=place.size,
                    secret=secret.hex(),
                    timeout_secs=timeout_secs,
                    endpoint=dataclasses.asdict(endpoint) if endpoint else None,
                ),
            )
        yield workers


def _start(
    command: list[str], host: str | None, descriptors: list[int], shares_stdout: bool
) -> subprocess.Popen[bytes]:
    variables = None
    with contextlib.ExitStack() as stack:
        if shares_stdout and host is None:
            stdout = os.dup(1)
            stack.callback(os.close, stdout)
            descriptors = [*descriptors, stdout]
            variables = {**os.environ, STDOUT_VARIABLE: str(stdout)}
        return subprocess.Popen(
            command if host is None else remote.command_on(host, command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=_stderr_descriptor(),
            env=variables,
            start_new_session=True,  # Ctrl-C reaches the launcher alone.
            pass_fds=descriptors,
        )


def _stderr_descriptor() -> int | None:
    try:
        return sys.stderr.fileno()
    except (OSError, ValueError):  # A stream with no descriptor, as in a notebook.
        return None
