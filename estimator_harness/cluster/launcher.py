"""Starts a job's workers, on either engine, each as a child of this process or of its ssh.

`horovodrun` and `mpirun` kill workers soon after a signal, and mix their output. So they only
lend the parts through which the workers find each other.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from estimator_harness import logs
from estimator_harness.cluster import engines, forwarding, gloo, mpirun, placement, remote
from estimator_harness.cluster.process import WorkerProcess
from estimator_harness.config.schema import Config


def check_logins(config: Config) -> None:
    remote.check_logins(_remote_hosts_in_use(config), config.worker_timeout_secs)


def _remote_hosts_in_use(config: Config) -> set[str]:
    in_use = {place.hostname for place in placement.configured_places(config)}
    return placement.remote_hosts(config) & in_use


@contextlib.contextmanager
def started(
    module: str, payload: Any, config: Config, engine: str, *, shares_stdout: bool = False
) -> Iterator[list[WorkerProcess]]:
    """Runs `python -m module` on each worker, and ends all of them on leaving."""
    places = placement.configured_places(config)
    remote_hosts = _remote_hosts_in_use(config)
    # An engine's own timeout knows less of the cause, so it must come after the supervisor's.
    timeout_secs = 2 * config.worker_timeout_secs + 600
    if engine == engines.MPI:
        meeting = mpirun.serving(places, remote_hosts, config.worker_timeout_secs)
    else:
        address = placement.address_towards(min(remote_hosts, default=placement.LOOPBACK))
        meeting = gloo.serving(places, address, timeout_secs)
    with meeting as variables, contextlib.ExitStack() as stack:
        workers = []
        for place in places:
            host = place.hostname if place.hostname in remote_hosts else None
            stdout = None
            if shares_stdout and place.rank == 0 and host is None:
                stack.callback(os.close, stdout := os.dup(1))
            process = _start([sys.executable, "-m", module], host, stdout)
            worker = stack.enter_context(contextlib.closing(WorkerProcess(place.rank, process)))
            worker.send(
                payload=payload,
                environment=forwarding.variables_for(payload) | variables[place.rank],
                stdout=stdout,
                log_level=logs.tensorflow_level(),
                engine=engine,
                rank=place.rank,
                local_size=place.local_size,
                timeout_secs=timeout_secs,
            )
            workers.append(worker)
        yield workers


def _start(command: list[str], host: str | None, stdout: int | None) -> subprocess.Popen[bytes]:
    command = command if host is None else remote.command_on(host, command)
    # A session of its own, so that Ctrl-C reaches the launcher alone.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=_screen(),
        start_new_session=True,
        pass_fds=() if stdout is None else (stdout,),
    )


def _screen() -> int | None:
    try:
        return sys.stderr.fileno()
    except (OSError, ValueError):  # A stream with no descriptor, as in a notebook.
        return None
