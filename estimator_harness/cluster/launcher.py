"""Starts a job's workers, on either engine, each as a child of this process or of its ssh.

`horovodrun` and `mpirun` kill workers soon after a signal, and mix their output. So they only
lend the parts through which the workers find each other.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from estimator_harness.cluster import engines, gloo, mpirun, placement, remote
from estimator_harness.cluster.process import WorkerProcess
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError

# Of the environment's variables, only these describe the job rather than this machine.
_JOB_PREFIXES = ("HOROVOD_", "NCCL_", "TF_", "OMP_", "XLA_")
_BUCKET_PREFIXES = ("AWS_", "FSSPEC_", "GOOGLE_", "STORAGE_EMULATOR_HOST")


@contextlib.contextmanager
def started(
    module: str, payload: Any, config: Config, engine: str, *, shares_stdout: bool = False
) -> Iterator[list[WorkerProcess]]:
    """Runs `python -m module` on each worker, and ends all of them on leaving."""
    places = placement.configured_places(config)
    remote_hosts = placement.remote_hosts(config) & {each.hostname for each in places}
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
                environment=_passed_on(payload) | variables[place.rank],
                stdout=stdout,
                engine=engine,
                rank=place.rank,
                local_size=place.local_size,
                timeout_secs=timeout_secs,
            )
            workers.append(worker)
        yield workers


def _passed_on(payload: Any) -> dict[str, str]:
    """Credentials go to other hosts only with a job that names a bucket, and on no command line."""
    names_a_bucket = re.search(r"(?i)\b(s3|gs)://", json.dumps(payload))
    prefixes = _JOB_PREFIXES + (_BUCKET_PREFIXES if names_a_bucket else ())
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _start(command: list[str], host: str | None, stdout: int | None) -> subprocess.Popen[bytes]:
    command = command if host is None else remote.command_on(host, command)
    try:
        # A session of its own, so that Ctrl-C reaches the launcher alone.
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=_screen(),
            start_new_session=True,
            pass_fds=() if stdout is None else (stdout,),
        )
    except FileNotFoundError:
        raise UsageError(f"Reaching {host} needs '{command[0]}', which was not found.") from None


def _screen() -> int | None:
    try:
        return sys.stderr.fileno()
    except (OSError, ValueError):  # A stream with no descriptor, as in a notebook.
        return None
