"""One model_dir of a managed script, as rank 0 keeps it: its lock, its record and its journal."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from estimator_harness.compat import script_seams, versions
from estimator_harness.config.sources import differences
from estimator_harness.errors import StorageError, UsageError
from estimator_harness.loading import importing
from estimator_harness.logs import logger
from estimator_harness.scripts.calls import TrainArguments, TrainStart
from estimator_harness.scripts.journal import Journal
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.storage import metrics
from estimator_harness.storage import record as states
from estimator_harness.storage.bucket.mirror import location
from estimator_harness.storage.model_dir import ModelDir
from estimator_harness.storage.record import ModelRecord, RunRecord


class ManagedDir:
    """Nothing is locked or written until the script trains here, or is found to have done so."""

    def __init__(self, path: str, request: ScriptRequest) -> None:
        self.model_dir, self._request = ModelDir(path), request
        self.journal = Journal(self.model_dir, request.command)
        self.record: RunRecord | None = None
        self._run = self.model_dir.run
        self._claim = contextlib.ExitStack()
        self._rows: list[tuple[int, dict[str, Any]]] = []
        if self.journal.is_on_disk():
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._claim.close)
                self._take()
                self._reopen()
                on_failure.pop_all()

    def _take(self) -> None:
        self._claim.enter_context(self._run.claim())
        self._run.work_as(0)

    @property
    def is_gone(self) -> bool:
        """Whether the script has removed the folder, to start afresh."""
        return self.record is not None and self._run.find_record() is None

    def _reopen(self) -> None:
        self.record = record = self._run.find_record() or self._new_record()
        if self.journal.is_overtaken():
            logger.warning(
                "Another program has trained in %s since this script stopped. The script runs "
                "anew, from the latest checkpoint there.",
                self.model_dir.location,
            )
            return
        old, new = self._run.read_config().fixed_values(), self._request.config.fixed_values()
        if changes := list(differences(old, new)):
            first_step = self.journal.first_step_on_disk()
            has_steps = any(step > first_step for step in self._run.checkpoints.steps())
            if has_steps or self.journal.has_finished_calls():
                raise UsageError(
                    f"The script was started in {self.model_dir.location} with another config:\n  "
                    + "\n  ".join(changes)
                    + "\nUndo the change to resume it, or give the script a new model_dir."
                )
            return
        self.journal.is_open = True
        logger.info(
            "Resuming the script. Its finished calls in %s are not repeated.",
            self.model_dir.location,
        )
        if record.model != self._model():
            edit = "the script has been edited since it stopped"
            logger.warning("This resume may not be exact: %s.", edit)
            record.inexact_resume_causes.append(edit)
        record.model, record.state, record.error = self._model(), states.RUNNING, None
        self._run.write_record(record)

    def first_step(self) -> int:
        """The global step that the next call of `train` starts from."""
        upcoming = self.journal.upcoming()
        return upcoming["start"]["first_step"] if upcoming else self._latest()[1]

    def _latest(self, folder: str | None = None) -> tuple[str | None, int]:
        from estimator_harness.estimator import continuation

        prefix = script_seams.latest_checkpoint(folder or str(self.model_dir.path))
        return prefix, (prefix and continuation.global_step_of(prefix)) or 0

    def begin_train(
        self, arguments: TrainArguments, randomness: Randomness, engine: str | None
    ) -> tuple[TrainStart, int | None]:
        """Returns the call's start, and the step of the checkpoint to resume it from."""
        folder, store = arguments.estimator.model_dir, self._run.checkpoints
        if self.record is None:
            self._take()
            self.record = self._own_record()
        record, start = self.record, self.journal.unfinished_start(folder)
        saved_step = store.latest_whole() if start else None
        if saved_step is not None:
            logger.info("Resuming from step %d.", saved_step)
            store.set_aside_after(saved_step)
            record.restarts.append(saved_step)
        record.state, record.error, record.has_saved = states.RUNNING, None, saved_step is not None
        record.model, record.versions = self._model(), versions.in_use()
        record.note_engine(engine, self._request.config.workers)
        start = start or self._new_start(arguments, randomness)
        record.step = start.first_step if saved_step is None else saved_step
        record.max_steps = arguments.limit(start.first_step)
        self._run.write_record(record)
        store.clear_staging()
        for step, values in self._rows:
            self.add_evaluation(step, values)
        self._rows.clear()
        return start, saved_step

    def _new_start(self, arguments: TrainArguments, randomness: Randomness) -> TrainStart:
        from estimator_harness.estimator import continuation

        assert self.record is not None
        folder = arguments.estimator.model_dir
        prefix, step = self._latest(folder)
        if prefix and not self.journal.is_open:
            continuation.announce(location(folder), step)
        start = TrainStart(
            model_dir=folder,
            prefix=prefix,
            first_step=step,
            random=randomness.dump(),
            # With the step, so that a finished script that runs again does not draw the same.
            identity=(*randomness.position, step),
        )
        self._run.write_record(self.record)
        self._run.write_config(self._request.config)
        self.journal.write_failed_call()
        self.model_dir.keep_temporary()
        self._run.checkpoints.remove(self._run.checkpoints.steps())  # They are an earlier call's.
        self.journal.add_start(arguments.signature, start)
        return start

    def add_evaluation(self, step: int, values: dict[str, Any]) -> None:
        if self.record is None:
            self._rows.append((step, values))
            return
        rows = self._run.metrics.rows(metrics.VALIDATION)
        row = {"step": step, "kind": metrics.VALIDATION, "metrics": metrics.strict_json(values)}
        if row not in rows:  # As when a kill came between an evaluation and the note of it.
            self._run.metrics.append(step, metrics.VALIDATION, values)

    def note_end(self, error: BaseException | None) -> None:
        """Records how a call of `train` has failed, or how the script has ended."""
        if self.record is not None and not self.is_gone:
            self.record.state, self.record.error = (
                (states.COMPLETED, None) if error is None else states.ending(error)
            )
            self._run.checkpoints.clear_staging()  # Which makes room on a full disk.
            with contextlib.suppress(OSError, *[StorageError] if error else []):
                self._run.write_record(self.record)

    def close(self) -> None:
        self._claim.close()

    def _own_record(self) -> RunRecord:
        record = self._run.find_record() or self._new_record()
        if not record.is_script:
            raise UsageError(
                f"{self._run.location} holds a trial's run, and a managed script keeps its own "
                "files there. Move that run, or give the script another model_dir."
            )
        return record

    def _new_record(self) -> RunRecord:
        return RunRecord(self._model(), versions.in_use(), is_script=True)

    def _model(self) -> ModelRecord:
        file = getattr(sys.modules["__main__"], "__file__", None)
        checksum = importing.checksum(Path(file)) if file else None
        return ModelRecord(None, self._request.command["script"], checksum, {})
