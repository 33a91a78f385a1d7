"""Runs a managed script in this process: alone, as rank 0, or as one of the other ranks."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from estimator_harness import logs, scratch, signals
from estimator_harness.cluster import engines, jobs
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.patches import file_events, script_calls
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.compat.restore import keras2
from estimator_harness.errors import Interrupted, UsageError
from estimator_harness.scripts import script as scripts
from estimator_harness.scripts.bucket_paths import BucketPaths
from estimator_harness.scripts.leader import Leader
from estimator_harness.scripts.process import Process, Restart
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.scripts.turns import Turns
from estimator_harness.storage.bucket import writer
from estimator_harness.storage.journal import ScriptFolder

Exit = Callable[[BaseException | None], NoReturn]
# Told how the script has ended, and which journals must go because it has finished.
OnEnd = Callable[[BaseException | None, list[ScriptFolder]], None]

_HAS_OWN_WORKERS = (
    "The script calls hvd.init, so it shares out the work itself, and managed workers would do so "
    "a second time. Turn its Horovod calls off, or run it without --managed: "
    "horovodrun -np N estimator-harness exec SCRIPT"
)
_exit = os._exit


def prepare(request: ScriptRequest) -> None:
    """Before anything imports TensorFlow."""
    if request.tf1:
        scripts.enable_tf1(request.script)
    else:
        keras2.serve_as_keras()


def process_of(
    request: ScriptRequest, collective: Collective, stop: signals.StopSignal | None, exit: Exit
) -> Process:
    """With no `stop`, signals are handled only while the script trains."""

    def handling_signals() -> contextlib.AbstractContextManager[signals.StopSignal]:
        return contextlib.nullcontext(stop) if stop else signals.handled(yields_to_handlers=True)

    if collective.size > 1:
        engines.on_own_use(lambda: exit(UsageError(_HAS_OWN_WORKERS)))
    return Process(
        request=request,
        collective=collective,
        turns=Turns(collective, stop or signals.StopSignal(), lambda n: exit(Interrupted(n))),
        paths=BucketPaths(is_chief=collective.rank == 0),
        randomness=Randomness(request.config.seed),
        handling_signals=handling_signals,
        exit=exit,
    )


class StartsAgain(BaseException):
    """Unwinds a script that runs inside another program's process, so that it can start again."""

    def __init__(self, request: ScriptRequest) -> None:
        self.request = request


def lead(process: Process, on_end: OnEnd, on_sudden_end: OnEnd, restart: Restart) -> None:
    """Raises what the script raises. `on_sudden_end` is for one that calls `os._exit(0)`."""

    def release_followers() -> None:
        process.turns.pass_on(None)
        process.collective.close()

    def start_again(request: ScriptRequest, reason: str) -> NoReturn:
        release_followers()
        restart(request, reason)

    def end(error: BaseException | None, report: OnEnd) -> None:
        with file_events.unobserved():
            release_followers()
            refusal, finished = leader.finish(error)
            report(refusal or error, finished)
        if refusal:
            raise refusal from None

    leader = Leader(process, start_again)
    with (
        logs.beside_other_output(),
        script_calls.intercepted_by(leader),
        process.randomness.active(),
        file_events.observed_by(leader.watch),
        _before_sudden_exit(lambda: end(None, on_sudden_end)),
    ):
        process.turns.take()
        try:
            leader.start()
            scripts.run(process.request.script)
        except StartsAgain:
            raise
        except BaseException as error:
            end(error, on_end)
            raise
        end(None, on_end)


def follow(process: Process) -> NoReturn:
    from estimator_harness.compat.patches import file_writes
    from estimator_harness.scripts.follower import Follower
    from estimator_harness.scripts.write_guard import WriteGuard

    with logs.capture(to_screen=False) as log:
        logs.silence_screen()
        job = process.request.job
        is_cluster_task = job is not None and job.launcher == jobs.TF_CONFIG
        guard, error = WriteGuard(process.collective.rank, is_cluster_task=is_cluster_task), None
        follower = Follower(process, guard, log)
        try:
            follower.wait_for_turn()
            file_writes.install(guard)
            with script_calls.intercepted_by(follower), process.randomness.active():
                scripts.run(process.request.script)
        except BaseException as raised:
            error = raised
        process.exit(follower.ended_early(error))


def exit_at_once(status: int) -> NoReturn:
    """Runs none of the script's `finally` blocks and exit handlers."""
    before_leaving()
    _exit(status)


def before_leaving() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    writer.close_all()
    engines.before_sudden_exit()
    scratch.remove()


@contextlib.contextmanager
def _before_sudden_exit(call: Callable[[], None]) -> Iterator[None]:
    def exit(status: int) -> NoReturn:
        if status == 0 and script_calls.is_intercepted():  # Which a forked child is not.
            call()
            engines.before_sudden_exit()
        _exit(status)

    with overriding(os, _exit=exit):
        yield
