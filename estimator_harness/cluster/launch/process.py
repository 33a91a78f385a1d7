"""One worker, as the launcher sees it."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any

from estimator_harness import logs
from estimator_harness.cluster.launch.pipe import Pipe


class WorkerProcess:
    def __init__(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self.rank = rank
        self.last_heard = self.last_arrived = time.monotonic()
        # How many collective operations the worker has reached.
        self.arrivals = 0
        # The worker's last message, which says how its part of the job ended.
        self.outcome: dict[str, Any] | None = None
        # The step and the metric on which the worker awaits a search's verdict.
        self.question: list[Any] | None = None
        # Under mpirun, the relay reports its socket's folder, the rank's start and its exit.
        self.relay_folder: str | None = None
        self.is_started = False
        self._relayed_status: int | None = None
        self._process = process
        assert process.stdin is not None and process.stdout is not None
        with process.stdin, process.stdout:
            self._pipe = Pipe(os.dup(process.stdout.fileno()), os.dup(process.stdin.fileno()))
        self.send = self._pipe.send
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def exit_status(self) -> int | None:
        if self._relayed_status is not None:
            return self._relayed_status
        status = self._process.poll()
        if status is not None:
            # Waits for its last message, but not for ever: a child of the worker may hold the pipe.
            self._reader.join(0.5)
        return status

    def close(self) -> None:
        self._pipe.close_outgoing()  # This ends a worker on another host.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self) -> None:
        for message in self._pipe:
            self.last_heard = time.monotonic()
            if message.get("arrivals", self.arrivals) != self.arrivals:
                self.arrivals = message["arrivals"]
                self.last_arrived = self.last_heard
            for fields in message.get("records", ()):
                logs.handle_forwarded(fields)
            if "question" in message:
                self.question = message["question"]
            self.relay_folder = message.get("relay_folder", self.relay_folder)
            self.is_started = message.get("is_started", self.is_started)
            self._relayed_status = message.get("exit_status", self._relayed_status)
            self.outcome = message.get("outcome", self.outcome)
        self._pipe.close_incoming()
