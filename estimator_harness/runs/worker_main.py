"""The program that the launcher starts for each worker."""

import contextlib
import os
import sys

from estimator_harness import logs, scratch, signals
from estimator_harness.cluster import engines, supervisor
from estimator_harness.cluster.channel import LauncherChannel
from estimator_harness.compat import missing_names, versions
from estimator_harness.errors import user_traceback
from estimator_harness.runs import launch, worker
from estimator_harness.runs.request import Request


def main() -> None:
    launch.is_launched_worker = True
    versions.skip_warning()
    with signals.handled() as stop, stop.deferred():
        channel = LauncherChannel(stop)
        with logs.capture(to_screen=channel.rank == 0) as log:
            if channel.rank:
                logs.silence_screen()
            try:
                request = Request.from_json(channel.payload)
                # At once, since a crash would take with it what is still held back.
                log.move_to(request.directory.open_worker_log(channel.rank))
                with missing_names.explained():
                    workers = channel.join()
                worker.work(request, workers, stop, log, channel.ask_search)
                workers.exchange("done", None)  # Leaving would end the job for those still at work.
            except BaseException as error:
                logs.write_to_file(user_traceback(error))
                channel.send(
                    outcome=supervisor.outcome_of(
                        error, is_peer_failure=engines.is_peer_failure(error)
                    )
                )
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                scratch.remove()
                os._exit(1)  # An engine's own exit would wait for the others.
            channel.send(outcome=supervisor.outcome_of(None))
            workers.close()


if __name__ == "__main__":
    main()
