"""Gathers what the page of `evaluate --input` shows."""

from collections.abc import Sequence
from typing import Any

from estimator_harness.report import charts
from estimator_harness.report.rendering import render


def page(
    result: dict[str, Any],
    models: Sequence[str],
    input_name: str,
    curves: Sequence[Sequence[tuple[float, float]]],
    conditions: Sequence[str],
) -> str:
    """`models` and `curves` have the model's first, and then the baseline's if there is one."""
    baseline = result["baseline"] or {"metrics": {}, "slices": {}}
    rows = [(None, result["metrics"], baseline["metrics"])]
    rows += [
        (name, own, baseline["slices"].get(name, {})) for name, own in result["slices"].items()
    ]
    has_curve = "calibration" in result["metrics"]
    return render(
        "scores.html",
        title=f"{models[0]} on {input_name}",
        baseline=models[1] if result["baseline"] else None,
        names=[name for name in result["metrics"] if name != "rows"],
        rows=rows,
        conditions=conditions,
        failed=result["failed"],
        failed_slices={failure["slice"] for failure in result["failed"]},
        curve=has_curve
        and charts.calibration(dict(zip(("model", "baseline"), curves, strict=False))),
    )
