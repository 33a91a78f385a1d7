"""Gathers what the page of a run or of a search shows."""

from pathlib import Path
from typing import Any

from estimator_harness.config import ranges, text
from estimator_harness.config.schema import Config
from estimator_harness.report import charts, curves
from estimator_harness.report.rendering import MAX_CHARTS, render
from estimator_harness.storage import metrics, outputs, search
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.status import Status, status_of, trial_statuses

_POINTS_OF_A_TRIAL = 100


def write(run_dir: str, output: Path | None) -> Path:
    status = status_of(run_dir)
    target = outputs.report_path(status.run_dir, output)
    with outputs.text_file(target) as file:
        is_search = search.SearchDirectory(run_dir).find_record() is not None
        file.write(_search_page(status) if is_search else _run_page(status))
    return target


def _run_page(status: Status) -> str:
    directory = RunDirectory(status.run_dir)
    config, record = directory.read_config(), directory.read_record()
    by_name: dict[str, dict[str, curves.Curve]] = {}
    for (kind, name), curve in curves.from_rows(directory.metrics.rows()).items():
        by_name.setdefault(name, {})[kind] = curve
    names = sorted(by_name, key=lambda name: (name != config.metric, name != "loss"))
    return _render(
        "run.html",
        status,
        config,
        restarts=record.restarts,
        flags=[argument for arguments in record.model.flags.values() for argument in arguments],
        charts={
            name: charts.history(by_name[name], status.best_step, record.restarts)
            for name in names[:MAX_CHARTS]
        },
        left_out=names[MAX_CHARTS:],
    )


def _search_page(status: Status) -> str:
    directory = search.SearchDirectory(status.run_dir)
    config, record = directory.read_config(), directory.find_record()
    assert record is not None
    trials = trial_statuses(directory, record, config, is_running=status.state == "running")
    draws = record.ranking(config.mode)
    ranking = [{**trial, "drawn": draw.drawn} for trial, draw in zip(trials, draws, strict=True)]
    histories = []
    for trial in ranking:
        rows = directory.trial(trial["number"]).metrics.rows(metrics.VALIDATION)
        found = curves.from_rows(rows, _POINTS_OF_A_TRIAL)
        if curve := found.get((metrics.VALIDATION, config.metric)):
            histories.append((trial, curve))
    found_ranges = ranges.find(config.hyperparameters)
    scored = [trial for trial in ranking if trial["state"] in ("completed", search.PRUNED)]
    shown = found_ranges[:MAX_CHARTS] if scored else []
    return _render(
        "search.html",
        status,
        config,
        ranking=ranking,
        names=[value_range.name for value_range in found_ranges],
        rejected=sum(draw.number is None for draw in record.draws),
        seconds=record.seconds,
        curves=charts.trials(histories, status.best_trial) if histories else None,
        charts={
            value_range.name: charts.against(value_range, scored, status.best_trial)
            for value_range in shown
        },
        left_out=[value_range.name for value_range in found_ranges[MAX_CHARTS:]],
    )


def _render(template: str, status: Status, config: Config, **values: Any) -> str:
    return render(
        template,
        run=status,
        title=Path(status.run_dir).name,
        config=config,
        config_text=text.dump(config.to_public_mapping(), allow_unicode=True),
        **values,
    )
