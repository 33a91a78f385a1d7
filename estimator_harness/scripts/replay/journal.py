"""Follows a script through its calls: which had finished before it stopped, and which is next.

A resume runs the script from its first line, and *replays* the journal: each call that is the same
as its entry gets that entry's outcome, while the files are rewound. When the entries run out, the
replay has *caught up*. A call that differs from its entry *diverges*, and is new work.

There is one journal for the whole script, in its *home*: the first model_dir that it trains in.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.scripts.calls import TRAIN, Outcome, TrainStart
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.storage.scripts.file_history import FileHistory
from estimator_harness.storage.scripts.file_rewind import Rewind
from estimator_harness.storage.scripts.file_versions import Version
from estimator_harness.storage.scripts.model_dir import ModelDir
from estimator_harness.storage.scripts.places import Places

_WRITES = (Access.WRITE, Access.UPDATE, Access.APPEND, Access.CREATED)


@dataclasses.dataclass(kw_only=True)
class Entry:
    kind: str
    # The Estimator's model_dir, as `Journal.name_of` names it.
    folder: str
    # A CallIdentity, and an Outcome once the call has ended.
    identity: dict[str, Any]
    outcome: dict[str, Any] | None = None
    # The marks of the files when its input_fn had returned, and when it ended.
    before: int = 0
    after: int = 0
    # The results of `predict` and of checkpoint reads since the previous call. See `results`.
    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # Only for a call of `train`: its TrainStart, and the global step at its end.
    start: dict[str, Any] | None = None
    last_step: int | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome is not None and self.outcome["error"] is not None

    def train_start(self, model_dir: str) -> TrainStart:
        assert self.start is not None
        prefix = self.start["prefix"] and os.path.join(model_dir, self.start["prefix"])
        fields = {**self.start, "prefix": prefix, "identity": tuple(self.start["identity"])}
        return TrainStart(model_dir=model_dir, **fields)


def open_history(home: ModelDir, watch: FileWatch) -> FileHistory:
    names = Places(os.path.realpath(home.path), watch.temporary)
    watch.model_dirs.add(names.home)
    try:
        return FileHistory(home.journal.path, names, watch.model_dirs, watch.logs)
    except ValueError as error:
        raise home.journal.damaged(f"the history of its files is damaged: {error}") from None


def restore_as_found(home: ModelDir, watch: FileWatch) -> None:
    """Undoes what a killed replay has rewound, for a process that will not resume the script."""
    with file_events.unobserved():
        rewind = Rewind(open_history(home, watch), is_trusted=home.journal.is_trusted(), earlier={})
        rewind.abandon(keeps_latest_changes=False)


class Journal:
    """The script's calls, in order. The home stays locked for as long as this object exists."""

    def __init__(self, home: ModelDir, watch: FileWatch) -> None:
        self.home, self._store, self._watch = home, home.journal, watch
        self.history = open_history(home, watch)
        self._entries = [self._parse(values) for values in self._store.read_calls()]
        self._position, self.is_trusted = 0, self._store.is_trusted()
        # The last call of `train`, if it has failed. A resume goes on with it.
        self._failed: Entry | None = None
        # The marks from which the current call, or the failed one, may be resumed.
        self._resume_marks: list[int] = []
        # Returns the contents that an open `predict` has read, and may yet have to pin.
        self.provisional: Callable[[], list[Version]] = list

    @classmethod
    def start(
        cls, home: ModelDir, watch: FileWatch, header: dict[str, Any], earlier: list[Entry]
    ) -> "Journal":
        """Starts a journal. `earlier` are the calls before the first `train`, with full paths."""
        with file_events.unobserved():
            home.journal.start(header)
            journal = cls(home, watch)
        with watch.bookkeeping():
            written = [path for path, access in watch.changed.items() if access in _WRITES]
            appended = [path for path, access in watch.changed.items() if access is Access.APPEND]
            journal.history.adopt(written, appended, watch.read)
            watch.attach(journal.history)
        for entry in earlier:
            journal.append(dataclasses.replace(entry, folder=journal.name_of(entry.folder)))
        return journal

    def _parse(self, values: dict[str, Any]) -> Entry:
        try:
            return Entry(**values)
        except TypeError as error:
            raise self._store.damaged(error) from None

    def begin_replay(self, *, is_from_first_line: bool) -> None:
        if self.history.timeline.has_lost_pins:
            raise self._store.damaged("the disk had no room to keep the files that it has read")
        if (first := self._first_to_repeat()) is not None:
            failed = self._entries[first]
            failed.outcome = None
            del self._entries[first + 1 if failed.kind == TRAIN else first :]
        with self._watch.bookkeeping():
            rewind = Rewind(self.history, is_trusted=self.is_trusted, earlier=self._watch.changed)
            last = self._entries[-1] if self._entries else Entry(kind="", folder="", identity={})
            finished = last.after if last.outcome else last.before
            rewind.leave_markers_alone(finished, only_if_empty=is_from_first_line)
            self._watch.attach(self.history)
            self._watch.rewind = rewind
        self._store.flush()
        if not self._entries:
            self.catch_up(0)

    def name_of(self, folder: str) -> str:
        """Names a folder relative to the home, so that the two can be moved together."""
        path, names = os.path.realpath(folder), self.history.places
        name = names.name_of(path)
        return os.path.relpath(path, names.home) if name == path else name

    @property
    def upcoming(self) -> Entry | None:
        """The entry of the next call, while the script is being replayed."""
        return self._entries[self._position] if self._watch.rewind else None

    @property
    def has_trained(self) -> bool:
        """Whether this process has passed a call of `train`, and so is not just an evaluator."""
        return any(entry.kind == TRAIN for entry in self._entries[: self._position])

    @property
    def has_replayed(self) -> bool:
        return self._position > 0

    def skip_early_calls(self) -> None:
        """Skips the entries before the first `train`, for a script that has already made them."""
        while (entry := self.upcoming) and entry.kind != TRAIN:
            self.pass_call()

    @property
    def has_failed_call(self) -> bool:
        return self._failed is not None

    @property
    def has_training_left(self) -> bool:
        upcoming = self._entries[self._position :] if self.upcoming else []
        return any(entry.kind == TRAIN for entry in upcoming)

    def trains_in(self, folder: str) -> list[Entry]:
        name = self.name_of(folder)
        return [entry for entry in self._entries if (entry.kind, entry.folder) == (TRAIN, name)]

    def replayed_step(self, folder: str) -> int | None:
        """The global step that a model_dir had at this point of the script, during a replay."""
        if self.upcoming is None or not (trains := self.trains_in(folder)):
            return None
        ahead = [
            train for train in trains if any(train is e for e in self._entries[self._position :])
        ]
        return ahead[0].train_start("").first_step if ahead else trains[-1].last_step

    def pass_call(self) -> Outcome:
        """Moves past the upcoming call, which matches its entry, and returns its outcome."""
        entry, rewind = self.upcoming, self._watch.rewind
        assert entry and entry.outcome and rewind
        self._position += 1
        if self._position == len(self._entries):
            self.catch_up(entry.after)
        else:
            with self._watch.bookkeeping():
                rewind.show(entry.after)
        return Outcome(**entry.outcome)

    def catch_up(self, mark: int) -> None:
        """Ends the replay at `mark`, which is the end of the last call or a checkpoint's mark."""
        rewind, watch = self._watch.rewind, self._watch
        assert rewind is not None
        unfinished = self._entries[self._position :]
        self._store.forget_from(len(self._entries))
        with watch.bookkeeping():
            rewind.catch_up(mark, kept_after=unfinished[0].after or None if unfinished else None)
            watch.rewind, watch.leftovers = None, rewind
        self._resume_marks = [mark]
        if unfinished:
            unfinished[0].after = 0
            self._write(self._position)

    def diverge(self, *, will_restart: bool) -> None:
        """Forgets the upcoming call and the later ones. What they have made stays."""
        self.leave(will_restart=will_restart)
        del self._entries[self._position :]
        self._store.forget_from(self._position)
        if self._entries:  # A resume goes on from the files as they are now.
            self._entries[-1].after = self.history.timeline.time
            self._write(self._position - 1)

    def leave(self, *, will_restart: bool) -> None:
        """Ends the replay, with the files as they were found."""
        if rewind := self._watch.rewind:
            with self._watch.bookkeeping():
                rewind.abandon(keeps_latest_changes=not will_restart)
                self._watch.rewind = None

    def mark(self) -> int:
        with self._watch.bookkeeping():
            return self.history.mark()

    def mark_call_start(self) -> int:
        self.put_back()
        return self.mark()

    def put_back(self) -> None:
        with self._watch.bookkeeping():
            if self._watch.leftovers:
                self._watch.leftovers.put_back()
                self._watch.leftovers = None

    def mark_checkpoint(self) -> int:
        """Marks the files for a new checkpoint.

        The previous mark is kept too, since a resume needs it until this checkpoint is committed.
        """
        self._resume_marks = [*self._resume_marks[-1:], self.mark()]
        self._release()
        return self._resume_marks[-1]

    def add_train(self, entry: Entry) -> None:
        """Records a call of `train` that is about to run."""
        self._failed, self._resume_marks = None, [entry.before]
        self._entries.append(entry)
        self._write(self._position)
        self._release()

    @property
    def running_train(self) -> Entry | None:
        is_running = not self._watch.rewind and self._position < len(self._entries)
        return self._entries[self._position] if is_running else None

    def update_train(self, identity: dict[str, Any]) -> None:
        self._entries[self._position].identity = identity
        self._write(self._position)

    def end_train(self, identity: dict[str, Any], outcome: Outcome, last_step: int | None) -> None:
        entry = self._entries.pop()
        entry.identity, entry.last_step = identity, last_step
        self._failed = entry if outcome.error is not None else None
        self.put_back()
        self.add_call(entry, outcome)

    def add_call(self, entry: Entry, outcome: Outcome) -> None:
        """Records a call that has ended."""
        entry.outcome, entry.after = dataclasses.asdict(outcome), self.mark()
        self.append(entry)
        if not self._failed:
            first = self._first_to_repeat()
            self._resume_marks = [self._entries[first - 1].after] if first else []
        self._release()

    def _first_to_repeat(self) -> int | None:
        """Returns the number of the first failed call that must run again, if any.

        A failed call is replayed instead if the script caught its error and then trained again.
        """
        trains = [number for number, entry in enumerate(self._entries) if entry.kind == TRAIN]
        later = range(trains[-1] if trains else 0, len(self._entries))
        return next((number for number in later if self._entries[number].has_failed), None)

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._write(self._position)
        self._position += 1

    def _write(self, number: int) -> None:
        self._store.write_call(number, vars(self._entries[number]))

    def _release(self) -> None:
        with self._watch.bookkeeping():
            self.history.release(self._resume_marks, self.provisional())
