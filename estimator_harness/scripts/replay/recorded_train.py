"""Rank 0's own part in a call of `train` that runs: where it starts, and its journal entry."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from estimator_harness.compat.patches import script_calls
from estimator_harness.scripts import calls
from estimator_harness.scripts.calls import Outcome, TrainArguments
from estimator_harness.scripts.managed_dir import ManagedDir
from estimator_harness.scripts.replay.journal import Entry
from estimator_harness.scripts.replay.recorded_call import LeaderCall
from estimator_harness.scripts.replay.resumption import Resumption


class LeaderTrain:
    """Assumes that this is the journal's unfinished call, until `accepts_input` can check that."""

    def __init__(
        self,
        resumption: Resumption,
        managed: ManagedDir,
        own: LeaderCall,
        arguments: TrainArguments,
        seal_results: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._resumption, self._managed, self._own = resumption, managed, own
        self._arguments, self._seal_results = arguments, seal_results
        self._unfinished = resumption.journal and resumption.journal.upcoming
        self._has_begun = False
        start = managed.format_1.take_unfinished(own.call) if managed.format_1 else None
        if self._unfinished:
            managed.lock()
            start = self._unfinished.train_start(own.folder)
            own.expect()
        else:
            resumption.prepare_new_train(managed)
        run = managed.model_dir.run
        assert managed.record is not None
        self.record, self.token = managed.record, run.token
        # Whether events and metrics of steps that will run again may be there.
        self.may_repeat_steps = not managed.is_in_use or start is not None
        self._is_new = start is None
        self.saved_step = None if start is None else run.checkpoints.latest_valid()
        self.start = start or managed.new_start(own.folder, own.process.randomness)

    def accepts_input(self) -> bool:
        """Called once the input_fn has returned or raised. False if this is another call."""
        if self._has_begun:  # The graph is built a second time.
            return True
        own, managed, journal = self._own, self._managed, self._resumption.journal
        if self._unfinished and journal:
            # Without a checkpoint, no training on the former input survives, so any input fits.
            if self.saved_step is not None and own.compare_input(self._unfinished.identity):
                return False
            journal.catch_up(self._saved_mark() or self._unfinished.before)
            journal.update_train(dataclasses.asdict(own.identity))
        if not self._is_new:
            managed.resume()
        with self.publishing():
            managed.model_dir.remove_orphans(script_calls.listed_checkpoints(own.folder))
        process = own.process
        managed.begin_train(
            self._arguments,
            self.start,
            self.saved_step,
            process.config,
            process.collective,
            is_new=self._is_new,
        )
        self._has_begun = True
        if not self._unfinished and (journal := self._resumption.start_journal(managed)):
            journal.add_train(self._new_entry(journal.name_of(own.folder)))
        return True

    def _saved_mark(self) -> int | None:
        if self.saved_step is None:
            return None
        progress = self._managed.model_dir.run.checkpoints.state(self.saved_step).call
        return progress.files_mark if progress else None

    def _new_entry(self, folder: str) -> Entry:
        journal, model_dir = self._resumption.journal, self._managed.model_dir
        assert journal is not None
        start = dataclasses.asdict(self.start)
        del start["model_dir"]  # The folder may move.
        start["prefix"] = self.start.prefix and model_dir.name_of(self.start.prefix)
        return Entry(
            kind=calls.TRAIN,
            folder=folder,
            identity=dataclasses.asdict(self._own.identity),
            results=self._seal_results(),
            before=journal.mark_call_start(),
            start=start,
        )

    def mark_checkpoint(self) -> int | None:
        """Marks the files as they are. A resume from this checkpoint takes them back to that."""
        journal = self._resumption.journal
        self._managed.note_sources()
        if journal is None or journal.running_train is None:
            return None
        if self._own.note_opened_files():
            journal.update_train(dataclasses.asdict(self._own.identity))
        return journal.mark_checkpoint()

    def publishing(self) -> contextlib.AbstractContextManager[None]:
        journal = self._resumption.journal
        return journal.history.publishing() if journal else contextlib.nullcontext()

    def end(self, error: BaseException | None) -> Outcome:
        own, journal = self._own, self._resumption.journal
        if not self._has_begun and self.saved_step is None:  # Its input_fn has raised.
            self.accepts_input()
        outcome = own.effects.outcome(error=error)
        self._managed.note_unsaved(own.effects.unsaved)
        if journal and journal.running_train:
            journal.end_train(own.final_identity(), outcome, self._managed.latest()[1])
        return outcome
