"""Writes down what happens: metrics.jsonl, TensorBoard events, run.json and the screen.

On every worker but rank 0 it does nothing.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.carrying import blocks
from estimator_harness.config.schema import Config
from estimator_harness.config.sources import differences
from estimator_harness.errors import HarnessError, UsageError
from estimator_harness.estimator.reporting import summaries
from estimator_harness.estimator.reporting.display import Display
from estimator_harness.logs import logger
from estimator_harness.loop.state import RunState
from estimator_harness.storage import input_files, migrations
from estimator_harness.storage import metrics as rows
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.events import EventFile
from estimator_harness.storage.record import RunRecord

_RECORD_EVERY_SECS = 1


class NullRecorder:
    def check_variables(self, variables: dict[str, str]) -> None: ...
    def check_layouts(self, layouts: blocks.Layouts) -> None: ...
    def lineage(self, found: dict[str, Any]) -> None: ...
    def inputs(self, find_texts: Callable[[], Iterable[str]]) -> None: ...
    def passes(self, count: Callable[[], float | None]) -> None: ...
    def nan_loss(self, step: int) -> None: ...
    def start(self, state: RunState, graph: Any) -> None: ...
    def inexact(self, causes: list[str]) -> None: ...
    def advance(self, state: RunState) -> None: ...
    def summary(self, step: int, summary: bytes) -> None: ...
    def training(self, step: int, metrics: dict[str, float], hidden_tags: set[str]) -> None: ...
    def validation(self, step: int, values: dict[str, Any], metrics: dict[str, Any]) -> None: ...
    def before_commit(self) -> None: ...
    def after_commit(self, step: int) -> None: ...
    def close(self) -> None: ...


class Recorder(NullRecorder):
    def __init__(
        self,
        directory: RunDirectory,
        record: RunRecord,
        config: Config,
        *,
        model_dir: Path,
        eval_dir: Path | None,
        may_repeat_steps: bool = True,
    ) -> None:
        """The two folders take the events. A script's own `evaluate` writes those of the second.

        Without `may_repeat_steps`, what has been written is known to be of earlier steps.
        """
        self._may_repeat_steps = may_repeat_steps
        self._model_dir, self._eval_dir = model_dir, eval_dir
        self._config = config
        self._directory = directory
        self._record = record
        self._display: Display | None = None
        self._writers: list[EventFile] = []
        self._recorded_at = time.monotonic()
        self._told_causes: set[str] = set()
        self._has_new_cause = False
        # The step and the time of the last report, or else of this process's first step.
        self._timed_from: tuple[int, float] | None = None

    def check_variables(self, variables: dict[str, str]) -> None:
        recorded = migrations.upgrade_variables(self._record.variables, variables)
        changes = list(differences(recorded, variables))
        if changes and self._record.has_saved:
            more = [f"and {len(changes) - 10} more"] if len(changes) > 10 else []
            raise UsageError(
                "The model's variables differ from those of the run in "
                f"{self._directory.location}:\n  "
                + "\n  ".join([*changes[:10], *more])
                + "\nUndo the change, or start a new run directory with warm_start set to this one."
            )
        self._record.variables = variables

    def check_layouts(self, layouts: blocks.Layouts) -> None:
        """Records what the variables' rows stand for. A trial's resume must not change that."""
        recorded, own = self._directory.read_layouts(), blocks.to_json(layouts)
        if recorded and self._record.has_saved and not self._record.is_script:
            if changed := sorted(
                name for name in own if recorded.get(name, own[name]) != own[name]
            ):
                raise UsageError(
                    f"The columns or the words behind the rows of {changed[0]} are not those of "
                    f"the run in {self._directory.location}, or have another order. Undo the "
                    "change, or start a new run directory with continue_from set to this one."
                )
        elif own != (recorded or {}):
            self._directory.write_layouts(own)

    def lineage(self, found: dict[str, Any]) -> None:
        self._record.lineage = found
        for name, counts in found["remapped"].items():
            tell = logger.info if counts["kept"] else logger.warning
            tell("%s keeps %d rows, gets %d new ones and loses %d.", name, *counts.values())

    def inputs(self, find_texts: Callable[[], Iterable[str]]) -> None:
        """Notes the files that a new trial reads. Some of the texts name them."""
        if not (self._record.has_saved or self._record.is_script):
            self._record.inputs = input_files.local_digests(find_texts())

    def passes(self, count: Callable[[], float | None]) -> None:
        self._record.passes = count()

    def nan_loss(self, step: int) -> None:
        self._record.nan_step = step
        with contextlib.suppress(OSError, HarnessError):  # The error at hand matters more.
            self._directory.write_record(self._record)

    def start(self, state: RunState, graph: Any) -> None:
        """Forgets all that was written after `state` was saved."""
        if self._may_repeat_steps:
            self._directory.metrics.rewind(state)
        is_kept = (lambda step: step <= state.step) if self._may_repeat_steps else None
        self._writers = [EventFile(self._model_dir, is_kept)]
        if self._eval_dir:
            self._writers.append(
                EventFile(self._eval_dir, lambda step: rows.is_saved(step, rows.VALIDATION, state))
            )
        if not self._writers[0].has_graph:
            self._writers[0].write(graph_def=summaries.serialized_graph(graph))
        self._directory.write_record(self._record)
        if not self._record.is_script:  # A script's is written once, and not for each call.
            self._directory.write_config(self._config)
        self._display = Display(state.step, self._record.max_steps)

    def inexact(self, causes: list[str]) -> None:
        for cause in causes:
            if cause not in self._told_causes:
                self._told_causes.add(cause)
                logger.warning("A resume of this run is not exact: %s.", cause)
            if cause not in self._record.inexact_resume_causes:
                self._record.inexact_resume_causes.append(cause)
                self._has_new_cause = True

    def advance(self, state: RunState) -> None:
        assert self._display is not None
        if state.last_loss is None:
            return
        self._timed_from = self._timed_from or (state.step, time.monotonic())
        self._display.advance(state.step, state.last_loss)
        self._record.step = state.step
        # The record's sync would wait for the disk behind a checkpoint that is being written.
        is_due = time.monotonic() > self._recorded_at + _RECORD_EVERY_SECS
        if is_due and state.checkpoint_is_written:
            self._directory.write_record(self._record, may_wait=True)
            self._recorded_at = time.monotonic()

    def summary(self, step: int, summary: bytes) -> None:
        self._writers[0].write(step=step, summary=tf.compat.v1.Summary.FromString(summary))

    def training(self, step: int, metrics: dict[str, float], hidden_tags: set[str]) -> None:
        """`hidden_tags` are those that the model's own summaries already write."""
        assert self._display is not None
        self._directory.metrics.append(step, rows.TRAIN, metrics)
        shown = {name: value for name, value in metrics.items() if name not in hidden_tags}
        if self._timed_from and step > self._timed_from[0]:
            steps, secs = step - self._timed_from[0], time.monotonic() - self._timed_from[1]
            shown["global_step/sec"] = steps / secs
        self._timed_from = step, time.monotonic()
        self._writers[0].write(step=step, summary=summaries.of_values(shown))
        self._display.report(step, metrics["loss"])

    def validation(self, step: int, values: dict[str, Any], metrics: dict[str, Any]) -> None:
        self._directory.metrics.append(step, rows.VALIDATION, metrics)
        self._writers[1].write(step=step, summary=summaries.of_values(values))
        logger.info("step %d, validation: %s", step, rows.describe(metrics))

    def before_commit(self) -> None:
        """A checkpoint must never be ahead of the history that leads up to it."""
        self._directory.metrics.sync()
        for writer in self._writers:
            writer.sync()
        if self._has_new_cause:
            self._has_new_cause = False
            self._directory.write_record(self._record)

    def after_commit(self, step: int) -> None:
        if not self._record.has_saved:
            self._record.has_saved = True
            self._directory.write_record(self._record)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
        if self._display is not None:
            self._display.close()
