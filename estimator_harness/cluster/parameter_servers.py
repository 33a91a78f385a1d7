"""Keeps a cluster's `ps` tasks alive for as long as the job runs, and then lets them exit.

The workers hold the variables themselves, so a `ps` task has no work. It listens on its own
address. Rank 0 connects, names the job, and at its end says whether the job is done. Nothing that
arrives there is run or stored.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator

from estimator_harness.cluster import rendezvous
from estimator_harness.cluster.jobs import Address, Cluster
from estimator_harness.errors import RunError, UsageError
from estimator_harness.logs import logger

# How long a rank 0 that has gone without a word may take to start again.
RESTART_SECS = 30.0
# How long rank 0 waits at its end for a task that it has not yet reached.
_FAREWELL_SECS = 10.0
_RETRY_SECS = 0.5
_MAX_LINE_BYTES = 1024
_STARTED, _DONE, _STOPPED, _GONE = b"started\n", b"done\n", b"stopped\n", b""


def wait_for_the_job(cluster: Cluster, timeout_secs: float) -> None:
    """Returns once the job is done, and raises if it fails, is stopped or never starts."""
    if cluster.own_address is None:
        raise UsageError(
            "TF_CONFIG gives this ps task no address of the form HOST:PORT. Correct it."
        )
    logger.info("The workers keep the variables themselves, so this ps task waits for their end.")
    events: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    with rendezvous.listen(cluster.own_address, "This ps task") as server:
        threading.Thread(target=_accept, args=[server, cluster, events], daemon=True).start()
        patience: float | None = timeout_secs
        problem = "has not reached this ps task. Check that it has started"
        while True:
            try:
                event = events.get(timeout=patience)
            except queue.Empty:
                raise RunError(f"Worker 0 {problem}.") from None
            if event == _DONE:
                return
            if event == _STOPPED:
                raise RunError("The job has stopped before its end. Worker 0 says why.")
            patience = None if event == _STARTED else RESTART_SECS
            problem = "has gone. Start the job again to resume it"


def _accept(server: socket.socket, cluster: Cluster, events: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(OSError):  # The server has been closed.
        while True:
            connection, _ = server.accept()
            threading.Thread(target=_hear, args=[connection, cluster, events], daemon=True).start()


def _hear(connection: socket.socket, cluster: Cluster, events: queue.SimpleQueue[bytes]) -> None:
    """Ignores a connection that does not name the job, such as a readiness probe's."""
    with connection, connection.makefile("rb") as lines:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with contextlib.suppress(OSError):
            if lines.readline(_MAX_LINE_BYTES) != _greeting(cluster):
                return
            events.put(_STARTED)
        last = _GONE
        with contextlib.suppress(OSError):
            last = lines.readline(_MAX_LINE_BYTES)
        events.put(last if last in (_DONE, _STOPPED) else _GONE)


@contextlib.contextmanager
def kept_waiting(cluster: Cluster) -> Iterator[None]:
    """For rank 0. The job is done if the block ends without an error, or exits with status 0."""
    links = [_Link(address, _greeting(cluster)) for address in cluster.servers]
    last = _STOPPED
    try:
        yield
        last = _DONE
    except SystemExit as exit:
        last = _DONE if exit.code in (0, None) else _STOPPED
        raise
    finally:
        deadline = time.monotonic() + _FAREWELL_SECS
        for link in links:
            link.close(last, deadline)


class _Link:
    """Connects in the background, so that training waits for no `ps` task."""

    def __init__(self, address: Address, greeting: bytes) -> None:
        self._connection: socket.socket | None = None
        self._is_connected, self._is_closed = threading.Event(), threading.Event()
        threading.Thread(target=self._stay_connected, args=[address, greeting], daemon=True).start()

    def _stay_connected(self, address: Address, greeting: bytes) -> None:
        """A task that has been restarted must be greeted again."""
        while not self._is_closed.is_set():
            with (
                contextlib.suppress(OSError),
                socket.create_connection(address, timeout=_FAREWELL_SECS) as self._connection,
            ):
                self._connection.sendall(greeting)
                self._connection.settimeout(None)
                self._is_connected.set()
                self._connection.recv(1)  # It returns when either side has closed.
            self._is_connected.clear()
            self._is_closed.wait(_RETRY_SECS)

    def close(self, last: bytes, deadline: float) -> None:
        is_connected = self._is_connected.wait(max(0, deadline - time.monotonic()))
        self._is_closed.set()
        if is_connected and self._connection:
            with contextlib.suppress(OSError):
                self._connection.sendall(last)
                self._connection.shutdown(socket.SHUT_RDWR)


def _greeting(cluster: Cluster) -> bytes:
    return f"estimator-harness {cluster.name}".encode()[: _MAX_LINE_BYTES - 1] + b"\n"
