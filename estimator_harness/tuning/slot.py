"""The search's handle on a process that runs trials in turn. That process runs slot_main.py."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from estimator_harness.cluster import environment
from estimator_harness.cluster.launch.pipe import Pipe
from estimator_harness.errors import RunError
from estimator_harness.storage.search import Draw, SearchDirectory
from estimator_harness.storage.stores import location
from estimator_harness.trials.request import TrialRequest
from estimator_harness.tuning.shares import Share

_EXIT_SECS = 1


class Slot:
    def __init__(self, request: TrialRequest, share: Share, directory: SearchDirectory) -> None:
        self.share = share
        self.draw: Draw | None = None
        # The outcome that the current trial has reported.
        self.outcome: dict[str, Any] | None = None
        ours, theirs = socket.socketpair()
        self._pipe = Pipe(os.dup(ours.fileno()), ours.detach())
        self.send, self.fileno = self._pipe.send, self._pipe.fileno
        self._log = location(directory.log("slots"))
        variables = {**os.environ, **environment.thread_variables(share.threads), **share.variables}
        with contextlib.closing(theirs), directory.open_log("slots") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.slot_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C reaches the search alone.
            )
        self.send(request=request.to_json())

    def receive(self) -> dict[str, Any]:
        if (message := self._pipe.receive()) is None:
            raise RunError(
                f"The process that starts the trials has died. Its log is {self._log}. "
                "Run the same command to resume."
            )
        return message

    def close(self) -> None:
        self._pipe.close_incoming()
        self._pipe.close_outgoing()  # This ends its trial too.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECS)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
