"""A worker's line to the launcher: JSON lines over its standard input and output.

The same line works through ssh, needs no port, and tells a worker when the launcher has died.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from typing import Any, NoReturn

from estimator_harness.cluster import environment
from estimator_harness.signals import StopSignal

HEARTBEAT_SECS = 0.5


class LauncherChannel:
    def __init__(self, stop: StopSignal) -> None:
        # Taken out of the reach of the user's code, whose prints go with the logs.
        self._incoming = open(os.dup(0), "rb")  # noqa: SIM115
        self._outgoing = open(os.dup(1), "wb")  # noqa: SIM115
        self._lock = threading.Lock()
        self._arrivals = 0
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        opening = json.loads(self._incoming.readline())
        self.payload: Any = opening["payload"]
        os.environ.update(opening["environment"])
        os.environ.setdefault("HOROVOD_GLOO_IFACE", _interface_to_launcher())
        environment.share_cores(int(os.environ["HOROVOD_LOCAL_SIZE"]))
        threading.Thread(target=self._listen, args=[stop], daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def note_arrival(self) -> None:
        """Counts a collective operation that this worker has come to, and may now wait in."""
        with self._lock:
            self._arrivals += 1

    def send(self, **message: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # `_listen` deals with a dead launcher.
            self._outgoing.write(
                json.dumps({**message, "arrivals": self._arrivals}).encode() + b"\n"
            )
            self._outgoing.flush()

    def _beat(self) -> None:
        while True:
            self.send()
            time.sleep(HEARTBEAT_SECS)

    def _listen(self, stop: StopSignal) -> None:
        for line in self._incoming:
            stop.signal_number = json.loads(line)["signal"]
        _die_with_children()


def _die_with_children() -> NoReturn:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(128 + signal.SIGHUP)


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # Sends nothing; it only has the kernel choose a route.
        return probe.getsockname()[0]


def _interface_to_launcher() -> str:
    import psutil

    own = address_towards(os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"])
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, all_own in interfaces if any(own == a.address for a in all_own))
