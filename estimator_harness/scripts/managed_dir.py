"""One model_dir of a managed script, as rank 0 keeps it: its lock, its record and its log."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from estimator_harness import logs
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import versions
from estimator_harness.compat.patches import file_events, script_calls
from estimator_harness.config.schema import Config
from estimator_harness.errors import Interrupted, UsageError, user_traceback
from estimator_harness.loading import importing
from estimator_harness.logs import logger
from estimator_harness.runs import lifecycle, resume
from estimator_harness.scripts.calls import TrainArguments, TrainStart
from estimator_harness.scripts.randomness import Randomness
from estimator_harness.scripts.replay.format_1 import Format1Journal
from estimator_harness.storage import metrics
from estimator_harness.storage import record as states
from estimator_harness.storage.record import ModelRecord, RunRecord
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.stores import location


class ManagedDir:
    """Locks and writes nothing until the script trains here, or an earlier start has done so."""

    def __init__(self, path: str, command: dict[str, Any], first_folder: str) -> None:
        """`first_folder` is the working directory in which the script has started."""
        self._first_folder = first_folder
        self.model_dir, self._command = ModelDir(path), command
        self.record: RunRecord | None = None
        self.format_1: Format1Journal | None = None
        # Whether this process has made or replayed a call of `train` here.
        self.is_in_use = self._has_written_config = False
        self._run = self.model_dir.run
        self._locked = contextlib.ExitStack()
        self._waiting_rows: list[tuple[int, dict[str, Any]]] = []
        self._known_modules: set[str] = set()
        self._known_rows: set[str] | None = None

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        return versions.in_use()

    def lock(self) -> None:
        """Raises UsageError if another process has the folder."""
        if self.record is not None:
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run.locked())
            self._run.work_as(0)
            record = self._run.find_record()
            if record is None:
                record = RunRecord(self._model(), self._versions, is_script=True)
                self._run.write_record(record)
            if not record.is_script:
                raise UsageError(
                    f"{self._run.location} holds a trial's run, and a managed script keeps its own "
                    "files there. Move that run, or give the script another model_dir."
                )
            stack.enter_context(logs.also_to_file(self._run.open_worker_log(0)))
            self.record, self._locked = record, stack.pop_all()

    def close(self) -> None:
        self.record, self.format_1 = None, None
        self._locked.close()

    @property
    def is_gone(self) -> bool:
        """Whether the script has removed the folder, to start afresh."""
        return self.record is not None and self._run.find_record() is None

    def was_trained_by_another(self, is_ours: Callable[[str], bool]) -> bool:
        """Whether another program has trained here since the script stopped.

        `is_ours` says whether this script wrote, or began from, the checkpoint with a given prefix.
        """
        latest = script_calls.latest_checkpoint(str(self.model_dir.path))
        if latest is None or self.model_dir.has_published(latest) or is_ours(latest):
            return False
        logger.warning(
            "Another program has trained in %s since this script stopped. The script runs anew, "
            "from the latest checkpoint there.",
            self.model_dir.location,
        )
        return True

    def has_same_config(self, config: Config, *, has_progress: Callable[[list[int]], bool]) -> bool:
        """Returns whether the config fits the recorded one.

        Raises UsageError if it does not, and starting anew would lose progress. `has_progress`
        decides that from the saved steps.
        """
        conflicts = list(resume.config_conflicts(self._run.read_config(), config))
        if conflicts and has_progress(self._run.checkpoints.steps()):
            what, changes = conflicts[0]
            raise UsageError(
                f"The script was started in {self.model_dir.location} with {what}:\n  "
                + "\n  ".join(changes)
                + "\nUndo the change to resume it, or give the script a new model_dir."
            )
        return not conflicts

    def resume(self) -> None:
        """Called for each call that the script had made here before it stopped."""
        self.lock()
        record = self.record
        assert record is not None
        if not self.is_in_use:
            logger.info(
                "Resuming the script. Its finished calls in %s are not repeated.",
                self.model_dir.location,
            )
        former = record.inexact_resume_causes.copy()
        model = None if self.is_in_use else self._model()
        resume.note_changes(record, self._versions, self._new_sources(), model=model)
        if not self.is_in_use or former != record.inexact_resume_causes:
            record.model, record.state, record.error = self._model(), states.RUNNING, None
            self._run.write_record(record)
        self.is_in_use = True

    def latest(self, folder: str | None = None) -> tuple[str | None, int]:
        """The latest checkpoint's prefix, and its global step."""
        from estimator_harness.estimator.checkpointing import continuation

        prefix = script_calls.latest_checkpoint(folder or str(self.model_dir.path))
        return prefix, (prefix and continuation.global_step_of(prefix)) or 0

    def new_start(self, folder: str, randomness: Randomness) -> TrainStart:
        prefix, step = self.latest(folder)
        return TrainStart(
            model_dir=folder,
            prefix=prefix,
            first_step=step,
            random=randomness.dump(),
            # Includes the step, so that running a finished script again draws new numbers.
            identity=(*randomness.position, step),
        )

    def begin_train(
        self,
        arguments: TrainArguments,
        start: TrainStart,
        saved_step: int | None,
        config: Config,
        collective: Collective,
        *,
        is_new: bool,
    ) -> None:
        """Called once it is known whether the call is new, or the one that was stopped."""
        from estimator_harness.estimator.checkpointing import continuation

        record, store = self.record, self._run.checkpoints
        assert record is not None
        lifecycle.begin(
            self._run,
            record,
            saved_step=saved_step,
            first_step=start.first_step,
            max_steps=arguments.limit(start.first_step),
            collective=collective,
        )
        if is_new and not self.is_in_use:
            record.sources, record.versions = {}, self._versions
            if start.prefix:
                continuation.announce(location(start.model_dir), start.first_step)
        record.model = self._model()
        self.note_sources()
        self._run.write_record(record)
        if not self._has_written_config:
            self._run.write_config(config)
            self._has_written_config = True
        if is_new:
            self.model_dir.keep_temporary()
            store.remove(store.steps())  # They belong to an earlier call.
            store.clear_staging()
        self.is_in_use = True
        if not is_new:  # The rows after its checkpoint are about to be dropped.
            self._known_rows = None
        for step, values in self._waiting_rows:
            self.add_evaluation(step, values)
        self._waiting_rows.clear()

    def note_sources(self) -> None:
        """Records newly imported modules, since a model_fn or an input_fn may import its own."""
        if self.record is not None:
            resume.note_changes(self.record, self._versions, self._new_sources())

    def _new_sources(self) -> dict[str, str]:
        file, known = self._script_file(), self._known_modules
        self._known_modules = set(sys.modules)
        with file_events.unobserved():
            return importing.local_sources(file.parent if file else Path.cwd(), skipped=known)

    def note_unsaved(self, names: list[str]) -> None:
        record = self.record
        for cause in map(unsaved_cause, names):
            if record is not None and cause not in record.inexact_resume_causes:
                logger.warning("A resume of this run is not exact: %s.", cause)
                record.inexact_resume_causes.append(cause)
                self._run.write_record(record)

    def add_evaluation(self, step: int, values: dict[str, Any]) -> None:
        if not self.is_in_use:
            self._waiting_rows.append((step, values))
            return
        if self._known_rows is None:
            self._known_rows = set(map(json.dumps, self._run.metrics.rows(metrics.VALIDATION)))
        row = {"step": step, "kind": metrics.VALIDATION, "metrics": metrics.strict_json(values)}
        # The row already exists if a kill came between the evaluation and its journal entry.
        if json.dumps(row) not in self._known_rows:
            self._known_rows.add(json.dumps(row))
            self._run.metrics.append(step, metrics.VALIDATION, values)

    def note_end(self, error: BaseException | None) -> None:
        """Records how a call of `train` has failed, or how the script has ended."""
        if self.record is None or self.is_gone:
            return
        with contextlib.suppress(OSError):  # The script's own ending matters more.
            if error is not None and not isinstance(error, Interrupted | KeyboardInterrupt):
                self._run.clear_staging()  # Makes room on a full disk.
                with self._run.open_worker_log(0) as log:
                    log.write(f"{user_traceback(error)}\n".encode(errors="backslashreplace"))
        with contextlib.suppress(OSError):
            lifecycle.end(self._run, self.record, error)

    def close_event_files(self) -> None:
        """As in stock, one event file serves all calls, and is closed only at the script's end."""
        if "tensorflow" in sys.modules:
            from estimator_harness.compat.private import estimators

            estimators.close_summary_writers(str(self.model_dir.path))

    def _script_file(self) -> Path | None:
        file = getattr(sys.modules["__main__"], "__file__", None)
        return Path(self._first_folder, file) if file else None

    def _model(self) -> ModelRecord:
        file = self._script_file()
        checksum = importing.checksum(file) if file else None
        return ModelRecord(None, self._command["script"], checksum, {})


def unsaved_cause(name: str) -> str:
    return f"a call has changed `{name}`, which is too large or of a kind that can't be saved"
