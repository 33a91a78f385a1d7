"""metrics.jsonl: one strict JSON object a line, in the order of steps."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimator_harness.loop.state import RunState
from estimator_harness.storage import files
from estimator_harness.storage.store import Store

TRAIN = "train"
VALIDATION = "validation"

_TAIL_BYTES = 2**20
_FIELDS = {"step", "kind", "metrics"}


def strict_json(value: Any) -> Any:
    """Replaces NaN and the infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path

    def append(self, step: int, kind: str, metrics: dict[str, Any]) -> None:
        row = {"step": step, "kind": kind, "metrics": strict_json(metrics)}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        files.sync(self._path)

    def rows(self, kind: str | None = None) -> Iterator[dict[str, Any]]:
        """All whole rows, or those of one kind. The run may be adding to them."""
        self._store.fetch(self._path)
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            while lines := file.readlines(_TAIL_BYTES):
                if kind is not None:
                    lines = [line for line in lines if kind.encode() in line]
                for row in _parsed(lines):
                    is_ours = type(row) is dict and row.keys() >= _FIELDS
                    if is_ours and type(row["metrics"]) is dict and kind in (None, row["kind"]):
                        yield row

    def last_validation(self) -> dict[str, Any] | None:
        """The newest validation's metrics, if it is among the last rows."""
        self._store.fetch(self._path)
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - _TAIL_BYTES))
            for line in reversed(file.readlines()):
                with contextlib.suppress(ValueError, TypeError):  # A line cut at either end.
                    row = json.loads(line)
                    if row["kind"] == VALIDATION:
                        return row["metrics"]
        return None

    def rewind(self, state: RunState) -> None:
        """Cuts off a torn last line, and the rows written after `state` was saved."""
        self._path.touch()
        length = 0
        with self._path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                    is_newer = not is_saved(row["step"], row["kind"], state)
                except (ValueError, KeyError, TypeError):
                    # A line that is no row of ours stays, unless it is the torn end.
                    is_newer = False
                if is_newer or not line.endswith(b"\n"):
                    break
                length += len(line)
        os.truncate(self._path, length)


def _parsed(lines: list[bytes]) -> list[Any]:
    """Parses many lines at once, which is several times faster. Skips lines that are not JSON."""
    try:
        return json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        return [row for line in lines for row in _parsed([line])] if len(lines) > 1 else []


def is_saved(step: int, kind: str, state: RunState) -> bool:
    """Whether a row had been written when `state` was saved."""
    if step != state.step:
        return step < state.step
    # A script evaluates outside the loop, so its state does not record validations.
    if kind == VALIDATION:
        return state.is_validated or state.call is not None
    return step > 0 and not state.loss_count


def flat(row: dict[str, Any]) -> dict[str, Any]:
    """Flattens a row. A metric that is called `step` or `kind` gets the prefix `metrics.`."""
    own = {"step": row["step"], "kind": row["kind"]}
    return own | {f"metrics.{k}" if k in own else k: v for k, v in row["metrics"].items()}


def describe(metrics: dict[str, Any]) -> str:
    """The metrics that are single numbers, on one line."""
    return ", ".join(
        f"{name}={math.nan if value is None else value:.5g}"
        for name, value in metrics.items()
        if isinstance(value, int | float | None)
    )
