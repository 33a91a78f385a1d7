"""The program that the launcher starts for each worker."""

import contextlib
import os
import sys

from estimator_harness import logs, scratch, signals
from estimator_harness.cluster import engines
from estimator_harness.cluster.launch import supervisor
from estimator_harness.cluster.launch.channel import LauncherChannel
from estimator_harness.compat import missing_names, versions
from estimator_harness.errors import HarnessError, user_traceback
from estimator_harness.loading import importing
from estimator_harness.runs import launch, worker
from estimator_harness.runs.request import Request
from estimator_harness.storage.bucket.claims import Ticket


def main() -> None:
    launch.is_launched_worker = True
    versions.skip_warning()
    with signals.handled() as stop, stop.deferred():
        channel = LauncherChannel(stop)
        with logs.capture(to_screen=channel.rank == 0) as log:
            if channel.rank:
                logs.silence_screen()
            writing = contextlib.ExitStack()
            try:
                request, ticket = Request.from_json(channel.payload), channel.payload["ticket"]
                writing.enter_context(request.directory.writing_for(ticket and Ticket(**ticket)))
                request.directory.work_as(channel.rank)
                # At once, since a crash would take with it what is still held back.
                log.move_to(request.directory.open_worker_log(channel.rank))
                with missing_names.explained(), importing.gc_frozen():
                    workers = channel.join()
                worker.work(request, workers, stop, log, channel.ask_search)
                writing.close()
                workers.barrier("done")  # Leaving would end the job for those still at work.
            except BaseException as error:
                logs.write_to_file(user_traceback(error))
                with contextlib.suppress(HarnessError):  # The error at hand matters more.
                    writing.close()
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
