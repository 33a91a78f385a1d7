"""Streams labelled rows through a model and its baseline, and keeps the metrics of each slice."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimator_harness.errors import UsageError
from estimator_harness.scoring.cells import Column
from estimator_harness.scoring.conditions import Condition
from estimator_harness.scoring.head import Head
from estimator_harness.scoring.histogram import Array
from estimator_harness.scoring.metrics import Metrics, Scored, Task
from estimator_harness.serving.predict import KeptColumns, Predictor, wanted_by
from estimator_harness.serving.readers.chunk import Chunk
from estimator_harness.serving.readers.files import Input

MAX_SLICES = 1000
# The rows that are gathered before they are dealt out to the slices.
_ROWS_AT_ONCE = 2**17
_OVERALL = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    label: str
    weight: str | None
    slices: Sequence[str]

    @property
    def flags(self) -> dict[str, str]:
        """The flag that names each column."""
        named = {**dict.fromkeys(self.slices, "--slice_by"), self.label: "--label"}
        return named | ({self.weight: "--weight"} if self.weight else {})


class Scores:
    """One model's metrics, by the slice's name."""

    def __init__(self, predictor: Predictor, head: Head) -> None:
        self.predictor, self.head = predictor, head
        self.metrics: dict[str, Metrics] = collections.defaultdict(Metrics)
        self.pending: list[Scored] = []

    @property
    def curve(self) -> list[tuple[float, float]]:
        return self.metrics[_OVERALL].histogram.curve()

    def to_json(self) -> dict[str, Any]:
        task, slices = self.head.task, {}
        for name in sorted(self.metrics.keys() - {_OVERALL}, key=_natural_order):
            metrics = self.metrics[name]
            slices[name] = {**metrics.values(task), "too_small": metrics.is_too_small(task)}
        return {"metrics": self.metrics[_OVERALL].values(task), "slices": slices}


def _natural_order(name: str) -> tuple[str, int, str]:
    column, _, value = name.partition("=")
    return column, len(value) if value.isdecimal() else 2**31, value


class Evaluation:
    def __init__(self, models: Sequence[Scores], columns: Columns) -> None:
        self._models, self._columns = models, columns
        self._slice_numbers: dict[str, int] = {}
        # For each pending chunk: its weights, and for each sliced column the rows' slices.
        self._weights: list[Array] = []
        self._slices: list[list[Array]] = []

    def run(self, source: Input) -> None:
        flags, predictors = self._columns.flags, [model.predictor for model in self._models]
        kept = KeptColumns(flags)
        for chunk in source.chunks(wanted_by(predictors, flags)):
            self._add(chunk, {n: Column(chunk, n, c) for n, c in kept.cells_of(chunk).items()})
            if sum(map(len, self._weights)) >= _ROWS_AT_ONCE:
                self._flush()
        self._flush()
        for model in self._models:
            model.predictor.finish()
        if not self._models[0].metrics:
            raise UsageError("The input has no rows to score.")

    def _add(self, chunk: Chunk, cells: Mapping[str, Column]) -> None:
        weights = np.ones(len(chunk))
        if name := self._columns.weight:
            weights = cells[name].numbers()
            cells[name].require(weights >= 0, "a weight of at least 0")
        self._weights.append(weights)
        self._slices.append([self._slices_of(name, cells[name]) for name in self._columns.slices])
        for model in self._models:
            outputs = model.predictor.outputs_of(chunk)
            model.pending.append(model.head.scored(outputs, cells[self._columns.label], chunk))
        binary = [model.head.classes for model in self._models if model.head.task is Task.BINARY]
        if len(binary) == 2 and binary[0] and binary[1] and binary[0] == binary[1][::-1]:
            raise UsageError(
                f"The model predicts '{binary[0][1]}' and its baseline '{binary[1][1]}', so their "
                "calibrations can't be compared. Give both the same label_vocabulary."
            )

    def _slices_of(self, name: str, column: Column) -> Array:
        (texts, places), numbers = column.texts(), self._slice_numbers
        own = [numbers.setdefault(f"{name}={text}", len(numbers)) for text in texts]
        if len(numbers) > MAX_SLICES:
            raise UsageError(
                f"--slice_by gives over {MAX_SLICES:,} slices, with the values of '{name}'. Slice "
                "by a column with fewer values, such as a bucket of this one."
            )
        return np.array(own)[places]

    def _flush(self) -> None:
        if not self._weights:
            return
        weights, groups = np.concatenate(self._weights), list(self._groups())
        for model in self._models:
            scored = Scored.joined(model.pending)
            model.metrics[_OVERALL].add(scored, weights)
            for name, rows in groups:
                model.metrics[name].add(scored.take(rows), weights[rows])
            model.pending.clear()
        self._weights.clear()
        self._slices.clear()

    def _groups(self) -> Iterator[tuple[str, Array]]:
        names = list(self._slice_numbers)
        for parts in zip(*self._slices, strict=True):
            numbers = np.concatenate(parts)
            order = np.argsort(numbers, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
                yield names[numbers[rows[0]]], rows


def result(
    model: Scores, baseline: Scores | None, conditions: Sequence[Condition]
) -> dict[str, Any]:
    """What `evaluate --json` prints."""
    own = model.to_json()
    former = baseline.to_json() if baseline else None
    judged = [(None, own["metrics"], former and former["metrics"])]
    for name, metrics in own["slices"].items():
        if not metrics["too_small"]:
            judged.append((name, metrics, former and former["slices"][name]))
    failed = []
    for condition in conditions:
        if condition.metric not in own["metrics"]:
            raise UsageError(
                f"The output '{model.head.output}' and the labels make a {model.head.task.value} "
                f"task, which has no {condition.metric}. It has: {', '.join(own['metrics'])}. "
                "If that is not what you meant, choose another output with --prediction."
            )
        for name, metrics, of_baseline in judged:
            if failure := condition.failure(metrics, of_baseline):
                failed.append({**failure, "slice": name})
    return {**own, "baseline": former, "failed": failed}
