"""The launcher's child for a worker that mpirun starts: `python mpi_relay.py COMMAND...`.

It hands its command, its environment and its standard streams to mpi_rank.py on the same host, and
tells the launcher how the worker ends. So the launcher supervises that worker like any other, and
nothing but ssh carries their messages. It is run as a file, and imports nothing of the package.
"""

import json
import os
import select
import signal
import socket
import sys
import tempfile

STDOUT_VARIABLE = "ESTIMATOR_HARNESS_STDOUT"


def _tell_launcher(**message: object) -> None:
    os.write(1, f"\n{json.dumps(message)}\n".encode())  # A killed worker may leave half a line.


def _wait_for(readable: socket.socket | None) -> None:
    """Exits if the launcher closes the worker's input first."""
    events = select.poll()
    events.register(0, getattr(select, "POLLRDHUP", select.POLLHUP))
    if readable:
        events.register(readable, select.POLLIN)
    if 0 in dict(events.poll()):
        sys.exit()


def _accept() -> socket.socket:
    """Waits for the rank to connect, on a socket in a folder that only this user can enter."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        os.chdir(folder)  # A socket's whole path may have only 107 bytes.
        server.bind("relay")
        server.listen()
        _tell_launcher(relay_folder=folder)
        _wait_for(server)
        return server.accept()[0]


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # The workers handle these.
        signal.signal(number, signal.SIG_IGN)
    order = {"command": sys.argv[1:], "folder": os.getcwd(), "variables": dict(os.environ)}
    stdout = os.environ.get(STDOUT_VARIABLE)
    streams = [0, 1, 2, int(stdout)] if stdout else [0, 1, 2]
    with _accept() as connection:
        _tell_launcher(is_started=True)
        socket.send_fds(connection, [b"\n"], streams)
        connection.sendall(json.dumps(order).encode() + b"\n")
        _wait_for(connection)
        _tell_launcher(exit_status=int(connection.recv(16) or 1))
        _wait_for(None)


if __name__ == "__main__":
    main()
