"""Runs a managed script: in this process, on workers that it starts, or in a job that it joins."""

import contextlib
import functools
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import NoReturn

from estimator_harness import logs, signals, streams
from estimator_harness.cluster import agreement, engines, environment, jobs
from estimator_harness.cluster.collective import OneWorker
from estimator_harness.cluster.launch import restarts
from estimator_harness.errors import HarnessError, Interrupted, RunError, user_traceback
from estimator_harness.scripts import worker
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.storage import job_secret
from estimator_harness.storage import model_dir as model_dirs
from estimator_harness.storage.bucket import mirror
from estimator_harness.storage.journal import ScriptFolder
from estimator_harness.storage.model_dir import RUN_FOLDER, ModelDir

# Carries the request through `exec`, since the config may have come from a pipe.
_REQUEST_VARIABLE = "ESTIMATOR_HARNESS_REQUEST"
# The flags by which scripts usually take their model_dir.
_OUTPUT_FLAG = re.compile(r"--?(checkpoint|job|model|out|output|train)[-_]?(dir|path)")


def restart_with_fixed_hashes() -> None:
    """Python orders a set of strings anew in each process, and scripts build vocabularies so."""
    if os.environ.get("PYTHONHASHSEED", "random") in ("random", ""):
        _replace_process({**os.environ, "PYTHONHASHSEED": "0"})


def inherited_request() -> ScriptRequest | None:
    """That of the process which this one has replaced, to run the script from its start again."""
    text = os.environ.pop(_REQUEST_VARIABLE, None)
    return ScriptRequest.from_json(json.loads(text)) if text else None


def run(request: ScriptRequest, *, ends_the_process: bool) -> int:
    """Returns the script's exit status, unless the script raises it."""
    with logs.beside_other_output():
        for note in request.notes:
            logs.logger.warning("%s", note)
    request = _with_likely_seed(request)
    while True:
        try:
            return _run_once(request, ends_the_process)
        except worker.StartsAgain as again:
            request = again.request


def _run_once(request: ScriptRequest, ends_the_process: bool) -> int:
    config = request.config
    restart = _raise_to_start_again
    if ends_the_process:
        restart = functools.partial(_start_again_in_place, dict(os.environ), os.getcwd())

    def forget(_: BaseException | None, finished: list[ScriptFolder]) -> None:
        for each in finished:
            if ends_the_process:
                each.remove_at_exit()
            else:
                each.remove()

    with environment.using_threads(config.threads), jobs.without_cluster():
        if request.job:
            engine = engines.choose(config, request.job)
            store = _secret_store(request)
            worker.prepare(request)
            with (
                signals.handled() as stop,
                engines.joined(request.job, engine, store, config.worker_timeout_secs) as workers,
                stop.deferred(),
            ):
                agreement.check_config(workers, config, request.unset)
                fix = "Run the same command in every task."
                agreement.check(workers, "another command", request.command, fix)
                process = worker.process_of(request, workers, stop, _exit)
                if workers.rank:
                    worker.follow(process)
                worker.lead(process, forget, _forget_now, _ask_to_start_again)
        elif config.workers > 1 or config.hosts:
            return _launch(request)
        else:
            worker.prepare(request)
            process = worker.process_of(request, OneWorker(), None, _exit)
            worker.lead(process, forget, _forget_now, restart)
    return 0


def _secret_store(request: ScriptRequest) -> job_secret.SecretFiles:
    """The tasks meet before the script names its model_dir, so these are the likely folders."""
    words = [word for argument in request.script.arguments for word in argument.split("=", 1)]
    names = [value for flag, value in itertools.pairwise(words) if _OUTPUT_FLAG.fullmatch(flag)]
    names.append(os.environ.get("AIP_CHECKPOINT_DIR", ""))  # Vertex AI's.
    usable = [name for name in names if mirror.is_bucket_url(name) or not mirror.is_url(name)]
    folders = [Path(os.path.abspath(mirror.local_path(name))) for name in usable if name]
    fix = (
        "Give the script its shared folder as --model_dir or --output_dir, or set "
        f"{job_secret.VARIABLE} to the same random text in every task."
    )
    return job_secret.SecretFiles([*folders, *job_secret.own_folders()], fix)


def _with_likely_seed(request: ScriptRequest) -> ScriptRequest:
    """Takes the stopped script's seed, if an argument or a variable names its model_dir.

    Otherwise the seed is known only once the script names its model_dir, which may be too late.
    """
    if "seed" not in request.unset or (request.job and request.job.rank):
        return request
    arguments = [each.rpartition("=")[2] for each in request.script.arguments]
    # Only another launcher's job, which can't start again, is worth requests to a bucket.
    urls = list(filter(mirror.is_bucket_url, arguments)) if request.job else []
    for folder in (*filter(model_dirs.has_journal, [*arguments, *os.environ.values()]), *urls):
        with contextlib.suppress(HarnessError, OSError):
            found = ModelDir(folder)
            header = found.journal.read_header()
            if (
                header
                and header["command"] == request.command
                and found.run.read_seed() is not None
            ):
                return request.resuming(found.run.read_config(), ["seed"])
    return request


def _announce_restart(reason: str) -> None:
    with logs.beside_other_output():
        logs.logger.info("The script starts again from its first line, because %s.", reason)


def _raise_to_start_again(request: ScriptRequest, reason: str) -> NoReturn:
    _announce_restart(reason)
    raise worker.StartsAgain(request)


def _start_again_in_place(
    variables: dict[str, str], folder: str, request: ScriptRequest, reason: str
) -> NoReturn:
    _announce_restart(reason)
    worker.before_leaving()
    os.chdir(folder)
    _replace_process({**variables, _REQUEST_VARIABLE: json.dumps(request.to_json())})


def _ask_to_start_again(request: ScriptRequest, reason: str) -> NoReturn:
    fix = "Run the same command again."
    if "random numbers" in reason:
        fix = f"Give it the recorded seed, with --config=MODEL_DIR/{RUN_FOLDER}/seed.yaml."
    cause = f"The script must start again, because {reason}, and only its launcher can do that."
    _exit(RunError(f"{cause} {fix}"))


def _replace_process(variables: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def _launch(request: ScriptRequest) -> int:
    engine = engines.choose(request.config, None)
    with signals.handled() as stop, stop.deferred(), logs.beside_other_output():
        try:
            outcome = restarts.run_job(
                f"{__package__}.worker_main",
                request.to_json(),
                request.config,
                engine,
                stop,
                logs=f"MODEL_DIR/{RUN_FOLDER}/logs",
                shares_stdout=True,
            )
        except Interrupted:
            logs.logger.info("Stopped. Run the same command again to resume.")
            raise
    if "again" in outcome:
        values, reason = outcome["again"]
        _raise_to_start_again(ScriptRequest.from_json(values), reason)
    _forget_now(None, [ScriptFolder(Path(each)) for each in outcome["finished"]])
    return outcome["status"]


def _forget_now(_: BaseException | None, finished: list[ScriptFolder]) -> None:
    for each in finished:
        each.remove()


def _exit(error: BaseException | None) -> NoReturn:
    if isinstance(error, HarnessError):
        streams.print_to_stderr(f"Error: {error}")
    elif error is not None and not isinstance(error, Interrupted):
        streams.print_to_stderr(user_traceback(error))
    worker.exit_at_once(0 if error is None else getattr(error, "exit_status", 1))
