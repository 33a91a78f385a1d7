"""One worker, as the launcher sees it."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from typing import Any


class WorkerProcess:
    def __init__(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self.rank = rank
        self.last_heard = self.last_arrived = time.monotonic()
        # How many collective operations it has come to.
        self.arrivals = 0
        # The worker's last word: how its part of the job ended.
        self.outcome: dict[str, Any] | None = None
        self._process = process
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, **message: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # Its death is seen in `exit_status`.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def exit_status(self) -> int | None:
        status = self._process.poll()
        if status is not None:
            self._reader.join(0.5)  # For its last word. A child of its own may hold the pipe.
        return status

    def close(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()  # Which is what ends a worker on another host.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self.last_heard = time.monotonic()
                with contextlib.suppress(ValueError, TypeError, KeyError):  # A login's banner.
                    message = json.loads(line)
                    if message["arrivals"] != self.arrivals:
                        self.arrivals, self.last_arrived = message["arrivals"], self.last_heard
                    self.outcome = message.get("outcome", self.outcome)
