"""Results, as text for people."""

from estimator_harness.jobs.doctor import Diagnosis
from estimator_harness.runs import metrics, progress
from estimator_harness.runs.status import Status

_ENDINGS = {
    progress.EARLY_STOPPING: "stopped early",
    progress.STOP_REQUESTED: "a stop was requested",
    progress.INPUT_ENDED: "the input ended",
}


def status(run: Status) -> str:
    state = f"{run.state} at step {run.step}"
    if run.max_steps and run.step < run.max_steps:
        state += f" of {run.max_steps}"
    if run.stop_reason in _ENDINGS:
        state += f" ({_ENDINGS[run.stop_reason]})"
    rows = [
        ("model", run.model),
        ("state", state),
        ("error", run.error),
        ("metrics", metrics.describe(run.metrics)),
    ]
    if run.best_step is not None:
        rows.append(("best", f"step {run.best_step}: {metrics.describe(run.best_metrics)}"))
    rows += [("resume", f"not exact: {cause}") for cause in run.inexact_resume_causes]
    rows.append(("time", ", ".join(f"{name} {secs:.1f} s" for name, secs in run.seconds.items())))
    rows += [("run", run.run_dir), ("checkpoint", run.checkpoint)]
    rows += [("export", f"{name}: {folder}") for name, folder in run.exports.items()]
    return _table([(label, text) for label, text in rows if text])


def interruption(run: Status) -> str:
    saved = f"Step {run.step} is saved." if run.checkpoint else "Nothing was saved yet."
    return f"Stopped. {saved} Run the same command to go on."


def diagnosis(found: Diagnosis) -> str:
    rows = [*found.facts.items()]
    rows += [("problem", text) for text in found.problems]
    rows += [("limit", text) for text in found.limits]
    return _table(rows)


def _table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:{width}}{text}" for label, text in rows)
