"""Imports the model once, and forks for each trial, so that each starts from a clean state.

A fork copies no threads, and shares open files. If the model's import has left either, this
program starts over with TensorFlow alone, and each trial imports the model for itself.
"""

import contextlib
import dataclasses
import importlib
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from estimator_harness import logs, scratch, signals
from estimator_harness.cluster.launch import supervisor
from estimator_harness.cluster.launch.pipe import Parent, Pipe
from estimator_harness.compat import missing_names, versions
from estimator_harness.compat.patches import temporary_files
from estimator_harness.errors import UsageError, user_traceback
from estimator_harness.loading import importing
from estimator_harness.runs import launch
from estimator_harness.trials import admission
from estimator_harness.trials.request import TrialRequest

_MODEL, _TENSORFLOW, _NOTHING = "model", "tensorflow", "nothing"
_LOOP_MODULES = ("estimator.trainer", "trials.rebuild", "trials.training")


def main(descriptor: str, preload: str = _MODEL) -> None:
    search = Pipe(int(descriptor), os.dup(int(descriptor)))
    signals.ignore_stop_signals()  # The search and the trial handle them.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    versions.skip_warning()
    files_before = _open_files()
    if preload == _MODEL:
        _introduce_model(search)
    if preload != _NOTHING:
        # A trial meets the same error, and reports it.
        with (
            importing.gc_frozen(),
            contextlib.suppress(UsageError),
            missing_names.explained(),
        ):
            for name in _LOOP_MODULES:
                importlib.import_module(f"estimator_harness.{name}")
        if cause := _cause_not_to_fork(files_before):
            less = _TENSORFLOW if preload == _MODEL else _NOTHING
            search.send(note=f"Each trial imports the {preload} anew, because {cause}.")
            scratch.remove()
            # Handlers don't survive an exec, so signals wait until `main` has set them again.
            signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
            os.execv(sys.executable, [sys.executable, "-m", __spec__.name, descriptor, less])
    os.set_inheritable(search.fileno(), False)
    for message in search:
        if "trial" in message:
            search.send(exit_status=_fork(search, message))
    scratch.remove()
    os._exit(0)


@temporary_files.in_scratch()
def _introduce_model(search: Pipe) -> None:
    try:
        launch.is_launched_worker = True
        request = TrialRequest.from_json(next(iter(search))["request"])
        with missing_names.explained():
            trial_class = request.model.load()
        request.parse_flags(with_logging=False)
        model = admission.describe_model(request.model, trial_class)
        launch.is_launched_worker = False
    except BaseException as error:
        search.send(refusal=supervisor.outcome_of(error))
        scratch.remove()
        os._exit(1)
    search.send(model=dataclasses.asdict(model))


def _open_files() -> set[str]:
    shared = (e for e in Path("/proc/self/fd").glob("*") if e.is_file() or e.is_socket())
    return {os.path.realpath(descriptor) for descriptor in shared}


def _cause_not_to_fork(files_before: set[str]) -> str | None:
    if not os.path.isdir("/proc/self/task"):
        return "this system does not show whether a fork is safe"
    # A test fork makes fork-safe libraries, such as BLAS, end their threads.
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        os._exit(0)
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    # Arrow's jemalloc thread is fork-safe too.
    if sum(not name.startswith("jemalloc") for name in names) > 1:
        return "its import starts threads, as running a TensorFlow op does"
    if opened := _open_files() - files_before:
        return f"its import leaves {min(opened)} open"
    return None


def _fork(search: Pipe, message: dict[str, Any]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    child = os.fork()
    if not child:
        _run_trial(search, message)
    _, status = os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # Data loaders that it has left behind.
    return os.waitstatus_to_exitcode(status)


def _run_trial(search: Pipe, message: dict[str, Any]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        with open(message["log"], "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        with signals.handled() as stop, logs.capture() as captured:
            parent = Parent(search, stop, on_death=lambda: os.killpg(0, signal.SIGKILL))
            request = TrialRequest.from_json(message["trial"])
            launch.run(request, stop, parent.ask_search)
        search.send(outcome={**supervisor.outcome_of(None), "warnings": captured.warnings})
    except BaseException as error:
        search.send(outcome=supervisor.outcome_of(error))
        print(user_traceback(error), file=sys.stderr)
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        scratch.remove()
        # Skips exit handlers, since those from the model's import would affect the other trials
        # too.
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
