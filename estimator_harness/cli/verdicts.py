"""The results of `compare` and of `evaluate --input`, as text for people."""

import math
from typing import Any

from estimator_harness.cli.summaries import table

_LISTED = 10


def comparison(result: dict[str, Any]) -> str:
    tolerance, predictions = result["tolerance"], result["predictions"]
    parts = [_differences(f"{result['variables']['compared']} variables", result["variables"])]
    if predictions:
        title = f"{predictions['compared']} outputs of {predictions['rows']:,} rows"
        parts.append(_differences(title, predictions))
    if result["random"]:
        parts.append(
            f"Random ops can explain this gap. There are: {'; '.join(result['random'])}.\n"
            "Two stacks draw other numbers, even from one seed. Start both from one checkpoint, "
            "and turn dropout and shuffling off."
        )
    verdict = "They are equal" if result["equal"] else "They differ"
    return "\n\n".join([*parts, f"{verdict}, at a tolerance of {tolerance:g}."])


def _differences(title: str, found: dict[str, Any]) -> str:
    rows = [
        (item["name"], f"{item['relative']:.3g}" * math.isfinite(item["relative"]), item["detail"])
        for item in found["differences"][:_LISTED]
    ]
    lines = [f"{title} compared, of which {len(found['differences'])} are not identical."]
    lines += [table([("", "relative", ""), *rows])] if rows else []
    for side in ("old", "new"):
        if names := found[f"only_{side}"]:
            more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
            lines.append(f"Only in {side.upper()}: {', '.join(names[:_LISTED])}{more}")
    return "\n".join(lines)


def scores(result: dict[str, Any], has_conditions: bool) -> str:
    names, baseline = list(result["metrics"]), result["baseline"]
    rows = [("", *names, "")]
    for name, own in {"overall": result["metrics"], **result["slices"]}.items():
        note = "too small to judge" if own.get("too_small") else ""
        rows.append((_printable(name), *(_number(own[metric]) for metric in names), note))
        if baseline:
            former = baseline["slices"].get(name, baseline["metrics"])
            rows.append(("  baseline", "", *(_number(former.get(n)) for n in names[1:]), ""))
    lines = [
        f"Failed: {failure['condition']}, for {_printable(failure['slice'] or 'all rows')}, "
        f"with {_number(failure['value'])} against {_number(failure['limit'])}."
        for failure in result["failed"]
    ]
    verdict = "\n".join(lines) or "All conditions hold." * has_conditions
    return "\n\n".join(filter(None, [table(rows), verdict]))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def _printable(text: str) -> str:
    """A slice's value is the user's data, which must not steer the terminal."""
    return text if text.isprintable() else repr(text)
