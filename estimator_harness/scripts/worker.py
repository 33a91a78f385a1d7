"""One worker's part in a managed script: rank 0 leads, and the other ranks follow it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from estimator_harness import logs, signals
from estimator_harness.cluster import agreement, engines, jobs
from estimator_harness.compat.patches import file_events, script_calls
from estimator_harness.compat.patches.patching import overriding
from estimator_harness.errors import Interrupted, RunError, UsageError, user_traceback
from estimator_harness.loading import importing
from estimator_harness.runs.worker import Worker, exit_at_once, prepare_to_leave, show_error
from estimator_harness.scripts import script as scripts
from estimator_harness.scripts.leader import Leader
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.turns import Turns
from estimator_harness.storage.scripts.bucket_paths import BucketPaths
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER

if TYPE_CHECKING:
    from estimator_harness.scripts.request import ScriptRequest

# Carries the request through `os.execve`, since the config may have come from a pipe.
REQUEST_VARIABLE = "ESTIMATOR_HARNESS_REQUEST"
_HAS_OWN_WORKERS = (
    "The script calls hvd.init, so it shares out the work itself, and managed workers would do so "
    "a second time. Turn its Horovod calls off, or run it without --managed: "
    "horovodrun -np N estimator-harness exec SCRIPT"
)


@dataclasses.dataclass(frozen=True)
class OwnProcess:
    """The first environment and folder of a process that only runs the script, for `os.execve`."""

    variables: dict[str, str]
    folder: str


class StartsAgain(BaseException):
    """Unwinds a script whose process is not replaced, so that it can start again."""

    def __init__(self, request: ScriptRequest) -> None:
        self.request = request


def run(request: ScriptRequest, worker: Worker) -> None:
    """Only rank 0 returns, or raises what the script has raised."""
    collective, stop = worker.collective, worker.stop
    if request.job:
        fix = "Run the same command in every task."
        agreement.check(collective, "another command", request.shared_command, fix)

    def exit(error: BaseException | None) -> NoReturn:
        if error is not None and worker.launcher and collective.rank:
            logs.write_to_file(user_traceback(error))
        worker.exit(error)

    def handling_signals() -> contextlib.AbstractContextManager[signals.StopSignal]:
        """A lone worker handles signals only while the script trains."""
        return contextlib.nullcontext(stop) if stop else signals.handled(yields_to_handlers=True)

    if collective.size > 1:
        engines.on_user_horovod_init(lambda: exit(UsageError(_HAS_OWN_WORKERS)))
    cluster = request.cluster
    process = Process(
        request=request,
        collective=collective,
        cluster=cluster,
        turns=Turns(collective, stop or signals.StopSignal(), lambda n: exit(Interrupted(n))),
        paths=BucketPaths(is_chief=collective.rank == 0),
        randomness=Randomness(
            request.config.seed, collective.rank if cluster and cluster.servers else 0
        ),
        handling_signals=handling_signals,
        exit=exit,
    )
    if collective.rank:
        _follow(process)
    _lead(process, worker)


def _lead(process: Process, worker: Worker) -> None:
    def release_followers() -> None:
        process.turns.pass_on(None)
        process.collective.close()

    def start_again(request: ScriptRequest, reason: str) -> NoReturn:
        release_followers()
        _start_again(request, reason, worker)

    def end(error: BaseException | None, *, is_sudden: bool = False) -> None:
        with file_events.unobserved():
            release_followers()
            refusal, finished = leader.finish(error)
            if worker.launcher:  # It removes the journals once this process has ended.
                folders = [model_dir.location for model_dir in finished]
                worker.launcher.report_end(status=show_error(refusal or error), finished=folders)
            else:
                at_exit = process.request.own_process is not None and not is_sudden
                for model_dir in finished:
                    model_dir.forget_script(at_exit=at_exit)
        if refusal:
            raise refusal from None

    leader = Leader(process, start_again)
    with (
        importing.gc_frozen_for_a_script(),
        logs.beside_other_output(),
        script_calls.intercepted_by(leader),
        process.randomness.active(),
        file_events.observed_by(leader.watch),
        _before_sudden_exit(functools.partial(end, None, is_sudden=True)),
    ):
        process.turns.take()
        try:
            leader.start()
            scripts.run(process.request.script)
        except StartsAgain:
            raise
        except BaseException as error:
            end(error)
            raise
        end(None)


def _follow(process: Process) -> NoReturn:
    from estimator_harness.compat.patches import file_writes
    from estimator_harness.scripts.follower import Follower
    from estimator_harness.scripts.write_guard import WriteGuard

    with logs.capture(to_screen=False) as log:
        logs.silence_screen()
        job = process.request.job
        is_cluster_task = job is not None and job.launcher == jobs.TF_CONFIG
        guard = WriteGuard(process.collective.rank, is_cluster_task=is_cluster_task)
        follower, error = Follower(process, guard, log), None
        try:
            follower.wait_for_turn()
            file_writes.install(guard)
            with script_calls.intercepted_by(follower), process.randomness.active():
                scripts.run(process.request.script)
        except BaseException as raised:
            error = raised
        process.exit(follower.ended_early(error))


def _start_again(request: ScriptRequest, reason: str, worker: Worker) -> NoReturn:
    """Runs the script from its first line, in the way that this process allows."""
    if worker.launcher:
        worker.launcher.report_end(again=[request.to_json(), reason])
        exit_at_once(0)
    if request.job:
        fix = "Run the same command again."
        if "random numbers" in reason:
            fix = f"Give it the recorded seed, with --config=MODEL_DIR/{RUN_FOLDER}/seed.yaml."
        cause = f"The script must start again, because {reason}, and only its launcher can do that."
        worker.exit(RunError(f"{cause} {fix}"))
    announce_restart(reason)
    if (own := request.own_process) is None:
        raise StartsAgain(request)
    prepare_to_leave()
    os.chdir(own.folder)
    replace_process({**own.variables, REQUEST_VARIABLE: json.dumps(request.to_json())})


def announce_restart(reason: str) -> None:
    with logs.beside_other_output():
        logs.logger.info("The script starts again from its first line, because %s.", reason)


def replace_process(variables: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


@contextlib.contextmanager
def _before_sudden_exit(call: Callable[[], None]) -> Iterator[None]:
    """Makes the call if the script ends with `os._exit(0)`."""
    stock_exit = os._exit

    def exit(status: int) -> NoReturn:
        if status == 0 and script_calls.is_intercepted():  # A forked child is not intercepted.
            call()
            engines.finalize_mpi()
        stock_exit(status)

    with overriding(os, _exit=exit):
        yield
