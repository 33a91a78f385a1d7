"""The program that the launcher starts for each worker of a managed script."""

import sys
from typing import NoReturn

from estimator_harness import logs, signals, streams
from estimator_harness.cluster import engines
from estimator_harness.cluster.launch import supervisor
from estimator_harness.cluster.launch.channel import LauncherChannel
from estimator_harness.compat import missing_names, versions
from estimator_harness.errors import HarnessError, user_traceback
from estimator_harness.loading import importing
from estimator_harness.scripts import worker
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.storage.journal import ScriptFolder


def main() -> None:
    with signals.handled() as stop, stop.deferred():
        channel = LauncherChannel(stop)
        if channel.rank:
            versions.skip_warning()

        def exit(error: BaseException | None) -> NoReturn:
            is_peer_failure = error is not None and engines.is_peer_failure(error)
            if error is not None and channel.rank:
                logs.write_to_file(user_traceback(error))
            channel.send(outcome=supervisor.outcome_of(error, is_peer_failure=is_peer_failure))
            worker.exit_at_once(0 if error is None else 1)

        def report(error: BaseException | None, finished: list[ScriptFolder]) -> None:
            result = {"status": _status(error), "finished": [each.location for each in finished]}
            channel.send(outcome=supervisor.outcome_of(None) | result)
            ended.append(error)

        def restart(request: ScriptRequest, reason: str) -> NoReturn:
            channel.send(
                outcome=supervisor.outcome_of(None) | {"again": [request.to_json(), reason]}
            )
            worker.exit_at_once(0)

        ended: list[BaseException | None] = []
        try:
            request = ScriptRequest.from_json(channel.payload)
            with missing_names.explained():
                worker.prepare(request)
                with importing.gc_frozen():
                    process = worker.process_of(request, channel.join(), stop, exit)
                if process.collective.rank:
                    worker.follow(process)
                worker.lead(process, report, report, restart)
        except BaseException as error:
            if not ended:
                exit(error)


def _status(error: BaseException | None) -> int:
    """Shows how the script has ended, as Python would, and returns its exit status."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        return (error.code or 0) if isinstance(error.code, int | None) else 1
    if isinstance(error, HarnessError):
        streams.print_to_stderr(f"Error: {error}")
        return error.exit_status
    if error is not None:
        streams.print_to_stderr(user_traceback(error))
    return 0 if error is None else 1


if __name__ == "__main__":
    main()
