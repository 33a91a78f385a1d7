"""What mpirun runs for each rank: `python mpi_rank.py RELAY_FOLDER...`.

It starts the worker as its child, on the streams that the rank's mpi_relay.py hands over, and tells
the relay how the worker has ended. It exits only when the launcher ends the relay, since mpirun
kills all ranks when one fails. It is run as a file, and imports nothing of the package.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

_STDOUT_VARIABLE = "ESTIMATOR_HARNESS_STDOUT"
# The relay's values of these win, since mpirun may have brought those of another host.
_RELAY_VARIABLES = ("HOME", "TMPDIR", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED")


def _start(order: dict[str, Any], streams: list[int]) -> subprocess.Popen[bytes]:
    from_relay = order["variables"]
    overrides = {name: from_relay[name] for name in _RELAY_VARIABLES if name in from_relay}
    variables = from_relay | dict(os.environ) | overrides
    for index, stream in enumerate(streams):
        os.set_inheritable(stream, index > 2)
    if len(streams) > 3:
        variables[_STDOUT_VARIABLE] = str(streams[3])
    return subprocess.Popen(
        order["command"],
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        cwd=order["folder"],
        env=variables,
        close_fds=False,  # MPICH's ranks inherit a socket to their mpirun.
        start_new_session=True,  # A signal to mpirun must not cut a worker's save short.
    )


def _report_end(worker: subprocess.Popen[bytes], connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(str(worker.wait()).encode())


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # The worker would inherit SIG_IGN.
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    os.chdir(sys.argv[1 + rank])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("relay")
    connection.set_inheritable(True)  # If mpirun kills this process, the relay awaits the worker.
    streams = socket.recv_fds(connection, 1, 4)[1]
    with connection.makefile("rb") as lines:
        worker = _start(json.loads(lines.readline()), streams)
    for stream in streams:
        os.close(stream)
    threading.Thread(target=_report_end, args=[worker, connection], daemon=True).start()
    with contextlib.suppress(OSError):
        connection.recv(1)
    with contextlib.suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL)
    sys.exit(1 if worker.wait() else 0)


if __name__ == "__main__":
    main()
