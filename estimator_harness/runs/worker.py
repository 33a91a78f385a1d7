"""One worker of a run, as the pipeline hands it to a request, and how its process ends."""

import contextlib
import dataclasses
import os
import sys
from typing import Any, NoReturn

from estimator_harness import scratch, streams
from estimator_harness.cluster import engines
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.launch import supervisor
from estimator_harness.cluster.launch.channel import LauncherChannel
from estimator_harness.cluster.launch.pipe import AskSearch
from estimator_harness.errors import HarnessError, Interrupted, user_traceback
from estimator_harness.signals import StopSignal
from estimator_harness.storage import stores

# A managed script's `os._exit` is patched, and the harness's own exits must not go through that.
_exit = os._exit


class Launcher:
    """The process that has started this worker, and waits to hear once how it has ended."""

    def __init__(self, channel: LauncherChannel) -> None:
        self._channel = channel
        self.has_heard = False

    def report_end(self, **result: Any) -> None:
        """Rank 0's `result` is what `launch.run` returns in the launcher."""
        self._channel.send(outcome=supervisor.outcome_of(None) | result)
        self.has_heard = True

    def report_failure(self, error: BaseException) -> None:
        is_peer_failure = engines.is_peer_failure(error)
        self._channel.send(outcome=supervisor.outcome_of(error, is_peer_failure=is_peer_failure))
        self.has_heard = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Worker:
    collective: Collective
    # None if the request handles signals itself.
    stop: StopSignal | None
    # None for a lone worker, and in another launcher's job.
    launcher: Launcher | None = None
    # For a search's trial.
    ask_search: AskSearch | None = None

    def exit(self, error: BaseException | None) -> NoReturn:
        """Ends this process at once, with an error or with None for success."""
        if self.launcher is None:
            exit_at_once(show_error(error))
        if error is None:
            self.launcher.report_end()
        else:
            self.launcher.report_failure(error)
        exit_at_once(0 if error is None else 1)


def show_error(error: BaseException | None) -> int:
    """Prints what has ended a program, as the command or Python would. Returns its exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        streams.print_to_stderr(str(error.code))
    elif isinstance(error, HarnessError):
        streams.print_to_stderr(f"Error: {error}")
    elif not isinstance(error, Interrupted):
        streams.print_to_stderr(user_traceback(error))
    return error.exit_status if isinstance(error, HarnessError | Interrupted) else 1


def exit_at_once(status: int) -> NoReturn:
    """Runs no `finally` block and no exit handler, where an engine would wait for the others."""
    prepare_to_leave()
    _exit(status)


def prepare_to_leave() -> None:
    """Does the clean-up that a process needs before it exits or is replaced without unwinding."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    stores.release_all()
    engines.finalize_mpi()
    scratch.remove()
