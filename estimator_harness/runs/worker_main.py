"""The program that the launcher starts for each worker."""

import contextlib
import pkgutil

from estimator_harness import logs, signals
from estimator_harness.cluster.launch.channel import LauncherChannel
from estimator_harness.compat import missing_names, versions
from estimator_harness.loading import importing
from estimator_harness.runs import launch
from estimator_harness.runs.request import Request
from estimator_harness.runs.worker import Launcher, Worker, exit_at_once


def main() -> None:
    launch.is_launched_worker = True
    with signals.handled() as stop, stop.deferred(), contextlib.ExitStack() as stack:
        channel = LauncherChannel(stop)
        kind: type[Request] = pkgutil.resolve_name(channel.payload["kind"])
        launcher = Launcher(channel)
        if channel.rank or not kind.shares_screen:
            versions.skip_warning()  # The launcher or rank 0 gives it.
        if not kind.shares_screen:
            stack.enter_context(logs.capture(to_screen=channel.rank == 0))
            if channel.rank:
                logs.silence_screen()
        try:
            request = kind.from_json(channel.payload["request"])
            with request.in_worker(channel.rank), missing_names.explained():
                with importing.gc_frozen():
                    workers = channel.join()
                worker = Worker(
                    collective=workers, stop=stop, launcher=launcher, ask_search=channel.ask_search
                )
                request.work(worker)
            if request.ends_together:
                workers.barrier("done")  # Leaving would end the job for those still at work.
                launcher.report_end()
                workers.close()
        except BaseException as error:
            if not launcher.has_heard:
                launcher.report_failure(error)
                exit_at_once(1)


if __name__ == "__main__":
    main()
