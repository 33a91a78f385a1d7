"""The commands. Each one's docstring is its help."""

import contextlib
import dataclasses
import json as json_module
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from estimator_harness import streams
from estimator_harness.cli import summaries, verdicts
from estimator_harness.cli.parsing import Command
from estimator_harness.commands import check as check_job
from estimator_harness.commands import doctor as doctor_job
from estimator_harness.commands import evaluate as evaluate_job
from estimator_harness.commands import export as export_job
from estimator_harness.commands import init as init_job
from estimator_harness.commands import search as search_job
from estimator_harness.commands.install_horovod import install_horovod as build_horovod
from estimator_harness.config import sources
from estimator_harness.errors import Interrupted, UsageError
from estimator_harness.loading import plugins
from estimator_harness.loading.model_source import Model
from estimator_harness.scripts import script as scripts
from estimator_harness.storage import metrics
from estimator_harness.storage.search import SearchDirectory
from estimator_harness.storage.status import status_of, trial_run_in
from estimator_harness.storage.stores import fetched, is_bucket_url, local_path, location
from estimator_harness.trials.request import TrialRequest


def train(
    model: Model,
    /,
    *user_flags: str,
    run_dir: str | None = None,
    config: Sequence[str] = (),
    set: Sequence[str] = (),
) -> None:
    """Train a model, or resume its run.

    MODEL is a plug-in's name, a folder with a model_def.py, a .py file with one trial,
    file.py:Class, package.module:Class, or an experiment file of Determined's. Flags that the
    model defines are passed on to it.
    """
    request = TrialRequest.resolve(model, _sources(config, set), run_dir, user_flags)
    _run_and_show(TrialRequest.run, request)


def search(
    model: Model,
    /,
    *user_flags: str,
    run_dir: str | None = None,
    config: Sequence[str] = (),
    set: Sequence[str] = (),
) -> None:
    """Search a model's hyperparameter ranges, or resume its search.

    A range is, for example: --set='hyperparameters.rate={type: log, min: 1e-4, max: 0.1}'
    With none, the model's search.yaml is used. The default folder is runs/NAME-search.
    """
    request = search_job.resolve(model, _sources(config, set), run_dir, user_flags)
    _run_and_show(search_job.run, request)


def _sources(configs: Sequence[str], assignments: Sequence[str]) -> list[sources.Source | None]:
    files = [fetched(name) if is_bucket_url(name) else name for name in configs]
    return [*files, *map(sources.parse_assignment, assignments)]


def _run_and_show(job: Callable[[TrialRequest], None], request: TrialRequest) -> None:
    is_chief = request.is_chief
    try:
        job(request)
    except Interrupted:
        if is_chief:
            with contextlib.suppress(UsageError):  # It had not written anything.
                streams.print_to_stderr(summaries.interruption(status_of(request.directory.path)))
        raise
    if is_chief:
        with streams.tolerant_stdout():
            status(str(request.directory.path))


def status(run_dir: str, /, *, json: bool = False) -> None:
    """Show a run's state, metrics, checkpoints and exports, or a search's trials."""
    found, search_dir = status_of(run_dir), SearchDirectory(run_dir)
    is_search, fields = search_dir.find_record() is not None, dataclasses.asdict(found)
    if not is_search:
        del fields["trials"], fields["best_trial"]
    if json:
        print(_as_json(fields))
    else:
        print(summaries.search(found, search_dir) if is_search else summaries.status(found))


def report(run_dir: str, /, *more: str, output: str | None = None) -> None:
    """Write one HTML page about a run or a search, or one that compares several.

    The default is RUN_DIR/report.html, or comparison.html for several.
    """
    from estimator_harness.report import comparison, pages  # Matplotlib takes a moment.

    target = local_path(output) if output else None
    written = comparison.write([run_dir, *more], target) if more else pages.write(run_dir, target)
    print(location(written))


def evaluate(
    run_dir: str,
    /,
    *,
    checkpoint: str | None = None,
    model: Model | None = None,
    set: Sequence[str] = (),
    input: str | None = None,
    label: str | None = None,
    prediction: str | None = None,
    weight: str | None = None,
    slice_by: Sequence[str] = (),
    baseline: str | None = None,
    require: Sequence[str] = (),
    export: str | None = None,
    signature: str | None = None,
    output: str | None = None,
    json: bool = False,
) -> int:
    """Validate one of a run's checkpoints, or score an export on labelled files.

    To validate on other data, change what the model reads: --set=data.validation=test.parquet

    With --input and --label, RUN_DIR may also be a SavedModel or a script's model_dir. --output
    then writes an HTML page, and the exit status is 1 unless all that --require says holds.
    """
    options: dict[str, Any] = {
        "label": label,
        "prediction": prediction,
        "weight": weight,
        "slice_by": slice_by,
        "baseline": baseline,
        "require": require,
        "export": export,
        "signature": signature,
    }
    if input is None:
        if given := [name for name, value in {**options, "output": output}.items() if value]:
            raise UsageError(f"evaluate's --{given[0]} needs --input=FILE and --label=COLUMN.")
        result = evaluate_job.evaluate(trial_run_in(run_dir), model, checkpoint or "latest", set)
        text = f"step {result.step}: {metrics.describe(result.metrics)}"
        print(_as_json(dataclasses.asdict(result)) if json else text)
        return 0
    if not label:
        raise UsageError("evaluate --input needs --label=COLUMN, the column with the answers.")
    if checkpoint or set:
        raise UsageError(
            "evaluate --input scores an export, so --checkpoint and --set have no effect. For "
            "another checkpoint, run `export --checkpoint=WHICH`, and score the folder it writes."
        )
    from estimator_harness.commands import score  # pyarrow takes a moment.

    scores = score.score(run_dir, input, page=local_path(output) if output else None, **options)
    print(_as_json(scores) if json else verdicts.scores(scores, bool(require)))
    return 1 if scores["failed"] else 0


def compare(
    old: str, new: str, /, *, input: str | None = None, tolerance: float = 1e-5, json: bool = False
) -> int:
    """Compare two models' variables, and with --input their predictions.

    OLD and NEW are runs, stock model_dirs, checkpoint prefixes or SavedModels. The exit status is
    1 if they differ.
    """
    from estimator_harness.commands import compare as compare_job  # pyarrow takes a moment.

    result = compare_job.compare(old, new, input, tolerance)
    print(_as_json(result) if json else verdicts.comparison(result))
    return 0 if result["equal"] else 1


def export(
    run_dir: str, /, *, output: str, checkpoint: str = "latest", model: Model | None = None
) -> None:
    """Write SavedModels of one of a run's checkpoints, to OUTPUT/NAME/VERSION."""
    folders = export_job.export(trial_run_in(run_dir), model, checkpoint, local_path(output))
    for name, folder in folders.items():
        print(f"{name}: {location(folder)}")


def predict(
    run_dir: str,
    /,
    *,
    input: str,
    output: str | None = None,
    keep: Sequence[str] = (),
    export: str | None = None,
    signature: str | None = None,
) -> None:
    """Predict each row of some files, with a run's export or any SavedModel.

    RUN_DIR may also be a SavedModel's folder. The predictions go to stdout, or to --output, whose
    ending (.csv, .tsv, .jsonl, .parquet) sets the format.
    """
    from estimator_harness.commands import predict as predict_job  # pyarrow takes a moment.

    target = local_path(output) if output else None
    count = predict_job.predict(
        run_dir, input, target, keep=keep, export=export, signature=signature
    )
    if target:
        print(f"Wrote {count:,} rows to {location(target)}.", file=sys.stderr)


def exec_(
    script: str,
    /,
    *arguments: str,
    tf1: bool = False,
    managed: bool = False,
    config: Sequence[str] = (),
    set: Sequence[str] = (),
    m: bool = False,
    ends_the_process: bool = False,
) -> int:
    """Run an unedited Estimator script, with its own arguments.

    --config and --set need --managed.
    """
    if (config or set) and not managed:
        raise UsageError(
            "exec's --config and --set need --managed. If they are the script's own flags, put "
            "them after the script."
        )
    chosen = scripts.Script(script, arguments, is_module=m)
    scripts.check(chosen)
    if managed:
        from estimator_harness.scripts import launch

        return launch.run(chosen, tf1, config, set, ends_the_process=ends_the_process)
    if tf1:
        scripts.enable_tf1(chosen)
    scripts.run(chosen)
    return 0


def list_() -> None:
    """List the models that installed packages add."""
    print(summaries.plugins(plugins.installed()))


def init(name: str, /) -> None:
    """Write a small working model into the folder NAME, with its config, test and BUILD file."""
    folder = Path(name).expanduser()
    for path in init_job.write(folder):
        print(path)
    print(f"Try it with: estimator-harness train {shlex.quote(str(folder))}", file=sys.stderr)


def check(
    model: Model, /, *user_flags: str, config: Sequence[str] = (), set: Sequence[str] = ()
) -> None:
    """Try a model on a few steps, and say if it resumes exactly and is ready for workers."""
    request = TrialRequest.resolve(model, _sources(config, set), None, user_flags)
    print(summaries.check(check_job.check(request)))


def doctor() -> int:
    """Show the versions and devices, and how to fix what is missing."""
    diagnosis = doctor_job.diagnose()
    print(summaries.diagnosis(diagnosis))
    return 1 if diagnosis.problems else 0


def install_horovod(*, mpi: bool = False, nccl: bool = False) -> None:
    """Build Horovod for the installed TensorFlow, and install it."""
    version, wheel = build_horovod(mpi=mpi, nccl=nccl)
    print(f"Installed Horovod {version}. Its wheel is cached: {wheel}")


def _as_json(value: Any) -> str:
    return json_module.dumps(metrics.strict_json(value), indent=2)


_FUNCTIONS = (
    *(train, search, status, report, evaluate, compare, export, predict),
    *(list_, init, check, doctor, install_horovod),
)
_COMMANDS = [Command(f.__name__.rstrip("_").replace("_", "-"), f) for f in _FUNCTIONS]
# Those that a model's own binary has too.
COMMANDS = {command.name: command for command in _COMMANDS}
EXEC = Command("exec", exec_)
