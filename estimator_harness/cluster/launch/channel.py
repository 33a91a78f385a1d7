"""A worker's pipe to the launcher, which is its standard input and output."""

import contextlib
import os
import queue
import signal
import threading
import time
from typing import Any, NoReturn

import psutil

from estimator_harness import logs
from estimator_harness.cluster import engines, environment
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.launch.mpi_relay import STDOUT_VARIABLE
from estimator_harness.cluster.launch.pipe import Parent, Pipe
from estimator_harness.signals import StopSignal

HEARTBEAT_SECS = 0.5


class LauncherChannel:
    def __init__(self, stop: StopSignal) -> None:
        # Taken out of the reach of the user's code, whose prints go with the logs.
        self._pipe = Pipe(os.dup(0), os.dup(1))
        self._lock = threading.Lock()
        self._arrivals = 0
        # Log records for the user's handlers in the launcher. They go with the next message.
        self._records: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        opening = self._pipe.receive() or _die_with_children()
        if stdout := os.environ.pop(STDOUT_VARIABLE, None):
            os.dup2(int(stdout), 1)
            os.close(int(stdout))
        self.payload: Any = opening["payload"]
        os.environ.update(opening["environment"])
        self.rank: int = opening["rank"]
        self._invitation: engines.Invitation = opening["invitation"]
        environment.share_cores(opening["local_size"])
        self.ask_search = Parent(self._pipe, stop, _die_with_children).ask_search
        if self.rank == 0:
            logs.forward_records(self._records.put, opening["log_level"])
        threading.Thread(target=self._beat, daemon=True).start()

    def join(self) -> Collective:
        """Returns once all workers have joined."""
        return engines.join_launched(self._invitation, self._note_arrival)

    def _note_arrival(self) -> None:
        """Counts a collective operation that this worker has come to, and may now wait in."""
        with self._lock:
            self._arrivals += 1

    def send(self, **message: Any) -> None:
        with self._lock:
            records = [self._records.get() for _ in range(self._records.qsize())]
            self._pipe.send(**message, arrivals=self._arrivals, records=records)

    def _beat(self) -> None:
        while True:
            self.send()
            time.sleep(HEARTBEAT_SECS)


def _die_with_children() -> NoReturn:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(128 + signal.SIGHUP)
