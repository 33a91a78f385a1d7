"""Gathers what the page about several runs shows. A search stands for its best trial."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from estimator_harness.errors import UsageError
from estimator_harness.report import charts, curves
from estimator_harness.report.rendering import MAX_CHARTS, render
from estimator_harness.storage import metrics, outputs
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER
from estimator_harness.storage.status import Status, run_in, status_of

# As many as the charts have distinct lines.
MAX_RUNS = 20
_DEFAULT_OUTPUT = Path("comparison.html")
_KINDS = {metrics.TRAIN: "training"}


def write(run_dirs: Sequence[str], output: Path | None) -> Path:
    if len(run_dirs) > MAX_RUNS:
        raise UsageError(
            f"A page compares up to {MAX_RUNS} runs, and these are {len(run_dirs)}. Name fewer."
        )
    runs = list({status.run_dir: status for status in map(status_of, run_dirs)}.values())
    target = output or _DEFAULT_OUTPUT
    for run in runs:
        outputs.report_path(run.run_dir, target)
    page = _page(runs)
    with outputs.text_file(target) as file:
        file.write(page)
    return target


def _page(runs: Sequence[Status]) -> str:
    directories = [run_in(run) for run in runs]
    ranked_by = [directory.read_config().metric for directory in directories]
    by_chart: dict[tuple[str, str], dict[int, curves.Curve]] = {}
    for number, directory in enumerate(directories):
        for key, curve in curves.from_rows(directory.metrics.rows()).items():
            by_chart.setdefault(key, {})[number] = curve
    keys = sorted(by_chart, key=lambda key: (key[1] not in ranked_by, key[1] != "loss"))
    captions = {key: f"{key[1]} ({_KINDS.get(key[0], key[0])})" for key in keys}
    settings = [dict(_settings(*both)) for both in zip(runs, directories, strict=True)]
    rows = {
        key: [run_settings.get(key) for run_settings in settings] for one in settings for key in one
    }
    names = _short_names(runs)
    return render(
        "comparison.html",
        title=", ".join(names),
        runs=[
            {"name": names[n], "status": run, "metric": ranked_by[n], "line": charts.line_of(n)}
            for n, run in enumerate(runs)
        ],
        metric_names=list({name: None for run in runs for name in run.best_metrics}),
        differences={key: values for key, values in rows.items() if len(set(values)) > 1},
        charts={captions[key]: charts.overlaid(by_chart[key]) for key in keys[:MAX_CHARTS]},
        left_out=[captions[key] for key in keys[MAX_CHARTS:]],
    )


def _settings(run: Status, directory: RunDirectory) -> Iterator[tuple[str, str]]:
    yield "model", run.model
    yield from _flattened(directory.read_config().to_public_mapping(), "")
    for name, arguments in directory.read_record().model.flags.items():
        yield f"--{name}", " ".join(arguments)


def _flattened(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)


def _short_names(runs: Sequence[Status]) -> list[str]:
    """The shortest ends of their paths that tell the runs apart."""
    # A managed script's run goes by its model_dir.
    paths = [PurePosixPath(run.run_dir.removesuffix(f"/{RUN_FOLDER}")).parts for run in runs]
    for length in range(1, max(map(len, paths))):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(runs):
            return names
    return [run.run_dir for run in runs]
