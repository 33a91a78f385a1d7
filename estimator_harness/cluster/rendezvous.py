"""How the tasks of a job first meet, when all that they know is an address of rank 0.

Rank 0 greets a connection with the name of the job's secret, and with a challenge. It gives a rank
only to a task that signs its report with both, and signs its own answer. All messages are JSON.
"""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from typing import Any

from estimator_harness.cluster import signing
from estimator_harness.cluster.jobs import Address, Job
from estimator_harness.cluster.launch.placement import LOOPBACK, is_loopback
from estimator_harness.errors import RunError

_RETRY_SECS = 0.2
# For one connection, so that a stranger's silent one does not hold the tasks up.
_CONNECTION_SECS = 5
_MAX_BYTES = 2**24
_ADVICE = "Check that all tasks have started, or raise worker_timeout_secs."

# Takes every task's report, by rank, and an address of rank 0 that all of them can reach.
Reply = Callable[[list[Any], str], Any]


def join(
    job: Job, store: signing.SecretStore, report: Any, reply: Reply, timeout_secs: float
) -> Any:
    """Returns, on every task, what `reply` has returned on rank 0. All values must be JSON."""
    deadline = time.monotonic() + timeout_secs
    if job.rank:
        return _report(job, store, report, deadline)
    return _gather(job, store, report, reply, deadline)


def _gather(
    job: Job, store: signing.SecretStore, own_report: Any, reply: Reply, deadline: float
) -> Any:
    assert job.chief is not None
    reports = {0: own_report}
    tasks = {}
    own_addresses = []
    name = signing.new_name()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(listen(job.chief, "Worker 0", backlog=job.size))
        secret = stack.enter_context(store.offering(name))
        while len(reports) < job.size:
            if (connection := _accept(server, deadline)) is None:
                missing = ", ".join(str(rank) for rank in range(job.size) if rank not in reports)
                raise RunError(f"Worker {missing} has not joined the job. {_ADVICE}")
            challenge = signing.new_name()
            message = {}
            with contextlib.suppress(OSError):
                _send(connection, {"job": job.name, "secret": name, "challenge": challenge})
                message = _receive_signed(connection, secret, challenge)
            if message.get("rank") not in range(1, job.size):
                connection.close()
                continue
            stack.enter_context(connection)
            reports[message["rank"]] = message["report"]
            tasks[message["rank"]] = connection, message["challenge"]
            own_addresses.append(connection.getsockname()[0])
        answer = reply(
            [reports[rank] for rank in range(job.size)], min(own_addresses, key=is_loopback)
        )
        for connection, challenge in tasks.values():
            _send_signed(connection, secret, challenge, {"answer": answer})
        return answer


def _accept(server: socket.socket, deadline: float) -> socket.socket | None:
    if (remaining := deadline - time.monotonic()) <= 0:
        return None
    server.settimeout(remaining)
    try:
        connection = server.accept()[0]
    except TimeoutError:
        return None
    connection.settimeout(_CONNECTION_SECS)
    return connection


def listen(own: Address, who: str, backlog: int | None = None) -> socket.socket:
    """Listens on a task's own address, as its job's description gives it."""
    host, port = own
    if host == "localhost":
        address = LOOPBACK
    elif host.replace(".", "").isdecimal():
        address = host
    else:
        # A name may stand for a service in front of this host, or here alone for its loopback.
        address = ""
    try:
        return socket.create_server((address, port), backlog=backlog)
    except OSError as error:
        raise RunError(
            f"{who} can't wait for the others at {host}:{port}: {error.strerror}. Start the "
            "job again, or give it another address."
        ) from None


def _report(job: Job, store: signing.SecretStore, report: Any, deadline: float) -> Any:
    assert job.chief is not None
    host, port = job.chief
    cause = "it does not answer"
    while time.monotonic() < deadline:
        try:  # Rank 0's host name may not resolve until it has started.
            address = socket.gethostbyname(host), port
            with socket.create_connection(address, _CONNECTION_SECS) as connection:
                connection.settimeout(max(deadline - time.monotonic(), _RETRY_SECS))
                if (greeting := _receive(connection)).get("job") == job.name:
                    if (secret := store.find(str(greeting.get("secret")))) is None:
                        raise store.not_shared(job.rank)
                    challenge = signing.new_name()
                    message = {"rank": job.rank, "report": report, "challenge": challenge}
                    _send_signed(connection, secret, str(greeting.get("challenge")), message)
                    if "answer" in (message := _receive_signed(connection, secret, challenge)):
                        return message["answer"]
                    cause = "it has not accepted this task"
                elif greeting:
                    cause = "it belongs to another job, or to one with another number of workers"
        except OSError as error:
            cause = error.strerror or cause
        time.sleep(_RETRY_SECS)
    raise RunError(f"Worker {job.rank} can't join worker 0 at {host}:{port} ({cause}). {_ADVICE}")


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _send_signed(
    connection: socket.socket, secret: bytes, challenge: str, message: dict[str, Any]
) -> None:
    signed = signing.sign(secret, challenge, json.dumps(message).encode())
    _send(connection, {"signed": signed.hex()})


def _receive(connection: socket.socket) -> dict[str, Any]:
    """Returns the next message, or an empty one unless it arrives whole."""
    with (
        contextlib.suppress(OSError, ValueError, RecursionError),
        connection.makefile("rb") as file,
    ):
        if isinstance(message := json.loads(file.readline(_MAX_BYTES)), dict):
            return message
    return {}


def _receive_signed(connection: socket.socket, secret: bytes, challenge: str) -> dict[str, Any]:
    """Returns the next message, or an empty one unless its signature is right."""
    with contextlib.suppress(ValueError):
        signed = bytes.fromhex(str(_receive(connection).get("signed")))
        if (data := signing.verified(secret, challenge, signed)) is not None:
            return json.loads(data)
    return {}
