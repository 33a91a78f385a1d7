"""The commands. Each one's docstring is its help."""

import dataclasses
import json as json_module
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator_harness import logs
from estimator_harness.cli import summaries
from estimator_harness.cli.parsing import Command
from estimator_harness.config import sources
from estimator_harness.distributed import environment, install
from estimator_harness.errors import Interrupted
from estimator_harness.jobs import doctor as doctor_job
from estimator_harness.jobs import predict as predict_job
from estimator_harness.jobs import run as run_job
from estimator_harness.jobs import train as train_job
from estimator_harness.jobs.request import Request
from estimator_harness.runs import metrics
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.runs.status import read_status
from estimator_harness.trial.loading import Model


def train(
    model: Model,
    /,
    *user_flags: str,
    run_dir: str | None = None,
    config: str | None = None,
    set: Sequence[str] = (),
) -> None:
    """Train a model, or go on with its run.

    MODEL is a plug-in's name, a folder with a model_def.py, a .py file with one trial,
    file.py:Class or package.module:Class. Flags that the model defines are passed on to it.
    """
    assignments = map(sources.parse_assignment, set)
    request = Request.resolve(model, [config, *assignments], run_dir, user_flags)
    is_first = environment.job_rank() == 0
    try:
        train_job.carry_out(request)
    except Interrupted:
        if is_first and request.directory.find_record():
            print(summaries.interruption(read_status(request.directory)), file=sys.stderr)
        raise
    if is_first:
        print(summaries.status(read_status(request.directory)))


def status(run_dir: str, /, *, json: bool = False) -> None:
    """Show a run's state, metrics, checkpoints and exports."""
    found = read_status(RunDirectory(run_dir))
    print(_as_json(dataclasses.asdict(found)) if json else summaries.status(found))


def evaluate(
    run_dir: str, /, *, checkpoint: str = "latest", model: Model | None = None, json: bool = False
) -> None:
    """Validate one of a run's checkpoints."""
    result = run_job.evaluate(RunDirectory(run_dir), model, checkpoint)
    text = f"step {result.step}: {metrics.describe(result.metrics)}"
    print(_as_json(dataclasses.asdict(result)) if json else text)


def export(
    run_dir: str, /, *, output: str, checkpoint: str = "latest", model: Model | None = None
) -> None:
    """Write SavedModels of one of a run's checkpoints, to OUTPUT/NAME/VERSION."""
    folders = run_job.export(RunDirectory(run_dir), model, checkpoint, Path(output).expanduser())
    for name, folder in folders.items():
        print(f"{name}: {folder}")


def predict(
    run_dir: str,
    /,
    *,
    input: str,
    output: str | None = None,
    export: str | None = None,
    signature: str | None = None,
) -> None:
    """Predict each row of a file with a run's export.

    The predictions go to stdout, or to --output, whose ending (.csv, .tsv, .jsonl) sets the format.
    """
    target = Path(output).expanduser() if output else None
    count = predict_job.predict(
        RunDirectory(run_dir), Path(input).expanduser(), target, export=export, signature=signature
    )
    if target:
        print(f"Wrote {count:,} rows to {target}.", file=sys.stderr)


def doctor() -> int:
    """Show the versions and devices, and how to mend what is missing."""
    diagnosis = doctor_job.diagnose()
    print(summaries.diagnosis(diagnosis))
    return 1 if diagnosis.problems else 0


def install_horovod(*, mpi: bool = False, nccl: bool = False) -> None:
    """Build Horovod for the installed TensorFlow, and install it."""
    with logs.capture():
        wheel = install.install(mpi=mpi, nccl=nccl)
    print(f"Installed Horovod {install.VERSION}. Its wheel is cached: {wheel}")


def _as_json(value: Any) -> str:
    return json_module.dumps(metrics.strict_json(value), indent=2)


_FUNCTIONS = (train, status, evaluate, export, predict, doctor, install_horovod)
COMMANDS = {
    command.name: command
    for command in (Command(each.__name__.replace("_", "-"), each) for each in _FUNCTIONS)
}
