"""Runs a managed script through `runs/launch.py`, again whenever it has to start anew."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence

from estimator_harness import logs
from estimator_harness.cluster import environment, jobs
from estimator_harness.errors import HarnessError
from estimator_harness.runs import launch
from estimator_harness.scripts import worker
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.scripts.script import Script
from estimator_harness.storage import stores
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.scripts import model_dir as model_dirs
from estimator_harness.storage.scripts.model_dir import ModelDir


def run(
    script: Script,
    tf1: bool,
    config_files: Sequence[str],
    assignments: Sequence[str],
    *,
    ends_the_process: bool,
) -> int:
    """Returns the script's exit status, unless the script raises it."""
    # The order of a set of strings differs between processes, and scripts build vocabularies from
    # sets. The process is replaced before it reads the config, which may come from a pipe.
    if ends_the_process and os.environ.get("PYTHONHASHSEED", "random") in ("random", ""):
        worker.replace_process({**os.environ, "PYTHONHASHSEED": "0"})
    if inherited := os.environ.pop(worker.REQUEST_VARIABLE, None):
        request = ScriptRequest.from_json(json.loads(inherited))
    else:
        request = ScriptRequest.resolve(script, tf1, config_files, assignments)
    if ends_the_process:
        own_process = worker.OwnProcess(dict(os.environ), os.getcwd())
        request = dataclasses.replace(request, own_process=own_process)
    with logs.beside_other_output():
        for note in request.notes:
            logs.logger.warning("%s", note)
    request = _with_likely_record(request)
    while True:
        try:
            return _run_once(request)
        except worker.StartsAgain as again:
            request = again.request


def _run_once(request: ScriptRequest) -> int:
    if request.own_tf_config:
        with environment.using({jobs.TF_CONFIG: request.own_tf_config}):
            reported = launch.run(_with_likely_record(request.in_own_cluster()), stop=None)
    else:
        reported = launch.run(request, stop=None)
    if "again" in reported:
        values, reason = reported["again"]
        worker.announce_restart(reason)
        raise worker.StartsAgain(ScriptRequest.from_json(values))
    for folder in reported.get("finished", ()):
        ModelDir(folder).forget_script()
    return reported.get("status", 0)


def _with_likely_record(request: ScriptRequest) -> ScriptRequest:
    """Takes the stopped script's seed and engine, if an argument or a variable names its model_dir.

    Otherwise they are known only once the script names its model_dir, and it may then have to
    start again.
    """
    needs_seed = "seed" in request.unset and request.is_chief
    needs_engine = request.config.engine == "auto" and bool(request.job or request.launches_workers)
    if not (needs_seed or needs_engine):
        return request
    arguments = [argument.rpartition("=")[2] for argument in request.script.arguments]
    folders = list(filter(model_dirs.has_journal, [*arguments, *os.environ.values()]))
    # Requests to a bucket only pay off in another launcher's job, which can't restart the script.
    if request.job:
        folders += filter(stores.is_bucket_url, arguments)
    for folder in folders:
        with contextlib.suppress(HarnessError, OSError):
            if run := _stopped_run(ModelDir(folder), request):
                request = dataclasses.replace(request, recorded_engine=run.recorded_engine())
                return request.with_recorded(run.read_config(), ["seed"] if needs_seed else [])
    return request


def _stopped_run(model_dir: ModelDir, request: ScriptRequest) -> RunDirectory | None:
    header = model_dir.journal.read_header()
    is_same = header is not None and header["command"] == request.command
    return model_dir.run if is_same and model_dir.run.read_seed() is not None else None
