"""Starts a job's workers with the parts of Horovod's launcher.

`horovodrun` as a whole listens on every interface, kills workers five seconds after a signal,
and mixes their output. So its rendezvous server, its placement of ranks and its ssh command are
used here without its supervisor.
"""

import contextlib
import math
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from estimator_harness.cluster import channel, horovod_build
from estimator_harness.cluster.process import WorkerProcess
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError

_LOOPBACK = "127.0.0.1"
# Read before Python starts, so they can't be sent with the rest.
_EARLY_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED")
# Of the other variables, only these describe the job rather than this machine.
_REMOTE_PREFIXES = ("HOROVOD_", "NCCL_", "TF_", "OMP_", "XLA_")


def check_can_launch(config: Config) -> None:
    if problem := horovod_build.problem():
        raise UsageError(f"workers={config.workers} needs Horovod. {problem}")
    _remote_hosts(config)


@contextlib.contextmanager
def started(
    module: str, payload: Any, config: Config, *, shares_stdout: bool = False
) -> Iterator[list[WorkerProcess]]:
    """Runs `python -m module` on each worker, and ends all of them on leaving."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http import http_server

    slots = hosts.get_host_assignments(
        hosts.parse_hosts(config.hosts or f"localhost:{config.workers}"),
        config.workers,
        config.workers,
    )
    remote = _remote_hosts(config) & {slot.hostname for slot in slots}
    address = channel.address_towards(min(remote)) if remote else _LOOPBACK
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            http_server.RendezvousHTTPServer((address, 0), http_server.RendezvousHandler, 0)
        )
        server.daemon_threads = True
        server.handle_error = lambda *_: None  # A worker that dies in mid-request.
        server.init(slots)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(server.shutdown)
        job = _job_variables(config, *server.server_address)
        workers = []
        for slot in slots:
            variables = {**job, **gloo_run.create_slot_env_vars(slot)}
            host = slot.hostname if slot.hostname in remote else None
            stdout = None
            if shares_stdout and slot.rank == 0 and host is None:
                stack.callback(os.close, stdout := os.dup(1))
            process = _start([sys.executable, "-m", module], host, stdout)
            worker = stack.enter_context(contextlib.closing(WorkerProcess(slot.rank, process)))
            worker.send(payload=payload, environment=variables, stdout=stdout)
            workers.append(worker)
        yield workers


def _remote_hosts(config: Config) -> set[str]:
    from horovod.runner.util import network

    remote = set()
    for name in (entry.partition(":")[0] for entry in (config.hosts or "").split(",") if entry):
        try:
            if socket.gethostbyname(name) not in network.get_local_host_addresses():
                remote.add(name)
        except OSError:
            raise UsageError(
                f"Config key 'hosts' names '{name}', which has no address. Check its spelling."
            ) from None
    return remote


def _job_variables(config: Config, address: str, port: int) -> dict[str, str]:
    timeout = math.ceil(config.worker_timeout_secs)
    return {
        **{name: value for name, value in os.environ.items() if name.startswith(_REMOTE_PREFIXES)},
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
        # Gloo's own timeout names no rank, so it must come after ours.
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(min(2 * timeout + 600, 2**20)),
    }


def _start(command: list[str], host: str | None, stdout: int | None) -> subprocess.Popen[bytes]:
    if host is not None:
        from horovod.runner.util import remote

        early = [f"{name}={os.environ[name]}" for name in _EARLY_VARIABLES if name in os.environ]
        line = f"cd {shlex.quote(os.getcwd())}; {shlex.join(['exec', 'env', *early, *command])}"
        command = shlex.split(remote.get_remote_command(shlex.quote(line), host=host))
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
