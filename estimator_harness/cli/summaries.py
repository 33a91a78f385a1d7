"""Results, as text for people."""

import collections
from collections.abc import Sequence
from typing import Any

from estimator_harness.commands.check import TrialCheck
from estimator_harness.commands.doctor import Diagnosis
from estimator_harness.loading.plugins import Plugin
from estimator_harness.loop import state
from estimator_harness.loop.stopwatch import INPUT, STEPS
from estimator_harness.storage import metrics
from estimator_harness.storage.search import REJECTED, SearchDirectory, cause_in_short, describe
from estimator_harness.storage.status import Status, trial_statuses
from estimator_harness.storage.stores import location

_ENDINGS = {
    state.EARLY_STOPPING: "stopped early",
    state.STOP_REQUESTED: "a stop was requested",
    state.INPUT_ENDED: "the input ended",
    state.PRUNED: "pruned by its search",
}
_RANKED_TRIALS = _LISTED = 10


def status(run: Status) -> str:
    state = f"{run.state} at step {run.step}"
    if run.max_steps and run.step < run.max_steps:
        state += f" of {run.max_steps}"
    if run.stop_reason in _ENDINGS:
        state += f" ({_ENDINGS[run.stop_reason]})"
    if run.passes is not None:
        state += f", after {run.passes:g} {'pass' if run.passes == 1 else 'passes'} over the input"
    rows = [
        ("model", run.model),
        ("state", state),
        *_lineage(run.lineage),
        ("engine", run.engine),
        ("error", run.error),
        ("metrics", metrics.describe(run.metrics)),
    ]
    if run.best_step is not None:
        rows.append(("best", f"step {run.best_step}: {metrics.describe(run.best_metrics)}"))
    rows += [("resume", f"not exact: {cause}") for cause in run.inexact_resume_causes]
    rows.append(("time", _times(run.seconds)))
    rows += [("run", run.run_dir), ("checkpoint", run.checkpoint)]
    rows += [("export", f"{name}: {folder}") for name, folder in run.exports.items()]
    return table([(label, text) for label, text in rows if text])


def _lineage(lineage: dict[str, Any] | None) -> list[tuple[str, str | None]]:
    if lineage is None:
        return []
    step = "" if lineage["step"] is None else f" at step {lineage['step']}"
    counts = ", ".join(f"{len(lineage[kind])} {kind}" for kind in ("carried", "remapped", "new"))
    rows: list[tuple[str, str | None]] = [
        (lineage["key"], f"{lineage['source']}{step}, with variables: {counts}")
    ]
    for name, found in list(lineage["remapped"].items())[:_LISTED]:
        changes = ", ".join(f"{count:,} {kind}" for kind, count in found.items())
        rows.append(("remapped", f"{name}, with rows: {changes}"))
    return rows + [("new", name) for name in lineage["new"][:_LISTED]]


def _times(seconds: dict[str, float]) -> str:
    texts = {name: f"{name} {secs:.1f} s" for name, secs in seconds.items() if name != INPUT}
    if INPUT in seconds:
        texts[STEPS] += f" ({seconds[INPUT]:.1f} s of it waiting for input)"
    return ", ".join(texts.values())


def search(found: Status, directory: SearchDirectory) -> str:
    record, config = directory.find_record(), directory.read_config()
    assert record is not None
    counts = collections.Counter(trial["state"] for trial in found.trials)
    counts.update(draw.state for draw in record.draws if draw.state == REJECTED)
    rows = [
        ("model", found.model),
        ("flags", record.flag_line),
        ("state", found.state),
        ("error", found.error),
        ("trials", ", ".join(f"{count} {state}" for state, count in counts.items())),
    ]
    if found.best_trial is not None:
        best = f"trial {found.best_trial}, with the {config.best_end} {config.metric}"
        rows.append(("best", best))
        rows.append(("metrics", f"step {found.best_step}: {metrics.describe(found.best_metrics)}"))
        with_flags = ", for `train` with the same flags" if record.flag_line else ""
        rows.append(("config", f"{location(directory.best_config)}{with_flags}"))
    rows += [("time", f"{record.seconds:.1f} s"), ("search", found.run_dir)]
    ranked = trial_statuses(directory, record, config, is_running=found.state == "running")
    ranking = [("trial", "state", "step", config.metric, "hyperparameters")]
    for trial in ranked[:_RANKED_TRIALS]:
        score = "" if trial["score"] is None else f"{trial['score']:.5g}"
        values = describe(trial["hyperparameters"])
        ranking.append((str(trial["number"]), trial["state"], str(trial["step"]), score, values))
    failures = [
        f"Trial {trial['number']} failed: {cause_in_short(trial['error'])}"
        for trial in ranked
        if trial["error"]
    ]
    unlisted = len(ranked) - _RANKED_TRIALS
    more = f"\nand {unlisted} more, which `report` shows" if unlisted > 0 else ""
    parts = [
        table([(label, text) for label, text in rows if text]),
        table(ranking) * bool(ranked) + more,
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(failures[:_RANKED_TRIALS])]))


def check(found: TrialCheck) -> str:
    rows = [
        ("training", f"{found.steps} steps, saved and resumed"),
        ("validation", metrics.describe(found.metrics)),
        ("exports", ", ".join(found.exports) or "none"),
        *([("resume", "exact")] if found.exact_resume else []),
        *(("resume", f"not exact: {cause}") for cause in found.inexact_resume_causes),
        ("workers", "ready" if found.ready_for_workers else f"not ready: {found.workers_problem}"),
        *(("warning", warning) for warning in found.warnings),
    ]
    return table(rows)


def plugins(found: Sequence[Plugin]) -> str:
    rows = [(model.name, model.package, model.describe()) for model in found]
    return table(rows) if rows else "No installed package adds a model."


def interruption(run: Status) -> str:
    saved = f"Step {run.step} is saved." if run.checkpoint else "Nothing was saved yet."
    saved = "The trials are saved." if run.trials else saved
    return f"Stopped. {saved} Run the same command to resume."


def diagnosis(found: Diagnosis) -> str:
    rows = [*found.facts.items()]
    rows += [("problem", text) for text in found.problems]
    rows += [("limit", text) for text in found.limits]
    rows += [("warning", text) for text in found.warnings]
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
