"""How the tasks of a job first meet, when all that they know is an address of rank 0."""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from typing import Any

from estimator_harness.cluster.jobs import Job
from estimator_harness.cluster.placement import LOOPBACK, is_loopback
from estimator_harness.errors import RunError

_RETRY_SECS = 0.2
# For one connection, so that a stranger's silent one does not hold the tasks up.
_CONNECTION_SECS = 5
_MAX_BYTES = 2**24
_ADVICE = "Check that all tasks have started, or raise worker_timeout_secs."

# Takes every task's report, by rank, and an address of rank 0 that all of them can reach.
Reply = Callable[[list[Any], str], Any]


def meet(job: Job, report: Any, reply: Reply, timeout_secs: float) -> Any:
    """Returns, on every task, what `reply` has returned on rank 0. All values must be JSON."""
    deadline = time.monotonic() + timeout_secs
    return _report(job, report, deadline) if job.rank else _gather(job, report, reply, deadline)


def _gather(job: Job, own_report: Any, reply: Reply, deadline: float) -> Any:
    reports, streams, own_addresses = {0: own_report}, {}, []
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_listen(job))
        while len(reports) < job.size:
            server.settimeout(max(deadline - time.monotonic(), _RETRY_SECS))
            try:
                connection = stack.enter_context(server.accept()[0])
            except TimeoutError:
                missing = ", ".join(str(each) for each in range(job.size) if each not in reports)
                raise RunError(f"Worker {missing} has not joined the job. {_ADVICE}") from None
            connection.settimeout(_CONNECTION_SECS)
            message = _receive(connection)
            if message.get("job") == job.name and message.get("rank") in range(1, job.size):
                reports[message["rank"]], streams[message["rank"]] = message["report"], connection
                own_addresses.append(connection.getsockname()[0])
            else:
                connection.close()
        answer = reply(
            [reports[rank] for rank in range(job.size)], min(own_addresses, key=is_loopback)
        )
        for connection in streams.values():
            _send(connection, answer=answer)
        return answer


def _listen(job: Job) -> socket.socket:
    assert job.chief is not None
    host, port = job.chief
    # A name may stand for a service in front of this host, or here alone for its loopback.
    is_literal = host.replace(".", "").isdecimal()
    address = LOOPBACK if host == "localhost" else host if is_literal else ""
    try:
        return socket.create_server((address, port), backlog=job.size)
    except OSError as error:
        raise RunError(
            f"Worker 0 can't wait for the others at {host}:{port}: {error.strerror}. Start the "
            "job again, or give it another address."
        ) from None


def _report(job: Job, report: Any, deadline: float) -> Any:
    assert job.chief is not None
    host, port = job.chief
    cause = "it does not answer"
    while time.monotonic() < deadline:
        try:  # Its name, too, may not exist before it has started.
            address = socket.gethostbyname(host), port
            with socket.create_connection(address, _CONNECTION_SECS) as connection:
                _send(connection, job=job.name, rank=job.rank, report=report)
                connection.settimeout(max(deadline - time.monotonic(), _RETRY_SECS))
                if "answer" in (message := _receive(connection)):
                    return message["answer"]
        except OSError as error:
            cause = error.strerror or cause
        time.sleep(_RETRY_SECS)
    raise RunError(f"Worker {job.rank} can't join worker 0 at {host}:{port} ({cause}). {_ADVICE}")


def _send(connection: socket.socket, **message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> dict[str, Any]:
    """Empty unless a whole message comes."""
    with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as stream:
        if isinstance(message := json.loads(stream.readline(_MAX_BYTES)), dict):
            return message
    return {}
