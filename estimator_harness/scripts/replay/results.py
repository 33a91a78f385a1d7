"""Keeps what `predict` and `load_variable` have returned, so that a replay needs no checkpoint.

Keeping the checkpoint would take a model's worth of disk for each epoch. The checkpoint is kept
only if the result is larger than it, or can't be stored.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from estimator_harness.objects.encoding import CannotEncode
from estimator_harness.scripts.calls import Outcome, Result
from estimator_harness.scripts.replay import outcomes
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.scripts.replay.journal import Journal
from estimator_harness.scripts.replay.outcomes import CallEffects
from estimator_harness.storage.scripts.file_versions import Version

# A result of this size is kept even if the checkpoint is smaller, since that is quicker to replay.
_MIN_ROOM_BYTES = 2**20


class ResultWriter:
    """Writes a result's rows to a file. `give_up` removes it, and keeps the checkpoint instead."""

    def __init__(self, journal: Journal, watch: FileWatch, kind: str) -> None:
        self._watch = watch
        self._store, self._history = journal.home.journal, journal.history
        with watch.bookkeeping():
            name, self._file = self._store.create_result()
        # What goes into the entry of the next call.
        self.record: dict[str, Any] = {"kind": kind, "name": name, "first": None, "last": None}
        self._reads: list[tuple[str, Version | None]] = []
        self._room = 0
        self._is_sealed = self._has_given_up = False

    @contextlib.contextmanager
    def opening_the_checkpoint(self) -> Iterator[None]:
        paths: list[str] = []
        self._history.defer_reads(paths)
        try:
            yield
        finally:
            with self._watch.bookkeeping():
                self._history.stop_deferring_reads()
                self._reads = self._history.hold_for_now(paths)
                sizes = (os.path.getsize(path) for path in set(paths) if os.path.isfile(path))
                self._room = max(sum(sizes), _MIN_ROOM_BYTES)

    def add(self, row: Any) -> None:
        if self._has_given_up:
            return
        try:
            line = json.dumps(outcomes.encode(row))
        except CannotEncode:
            line = None
        if line is None or len(line) > self._room or self._is_sealed:
            self.give_up()
        else:
            self._room -= len(line)
            self._file.write(line + "\n")

    def note_outcome(self, name: str, effects: CallEffects) -> None:
        """`name` is `first` or `last`."""
        if not self._has_given_up:
            self.record[name] = dataclasses.asdict(effects.outcome(is_final=name == "last"))
        if self._is_sealed or effects.unsaved:
            self.give_up()

    def seal(self) -> None:
        """Closes the file at the next call. Reading more rows after that gives the result up."""
        self._is_sealed = True
        self._file.close()

    def give_up(self) -> None:
        if not self._has_given_up:
            self._has_given_up = True
            with self._watch.bookkeeping():
                self._file.close()
                self._history.pin(self._reads)
                self._store.remove_result(self.record["name"])

    @property
    def contents(self) -> list[Version]:
        return [version for _, version in self._reads if version]


def read(journal: Journal, record: dict[str, Any]) -> Result | None:
    rows = journal.home.journal.read_result(record["name"])
    if rows is None or record["first"] is None:
        return None
    last = record["last"] and Outcome(**record["last"])
    return Result(rows=rows, first=Outcome(**record["first"]), last=last)


def rows_of(result: Result, effects: CallEffects) -> Iterator[Any]:
    """Yields the recorded rows, and changes the script's state when the real call changed it."""
    effects.take_over(result.first)
    for line in result.rows:
        yield outcomes.decode(json.loads(line))
    if result.last:
        effects.take_over(result.last)
