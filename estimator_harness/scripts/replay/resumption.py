"""Decides on rank 0 when a stopped script's journal is opened, left or begun.

A job that only evaluates may have the same command as the trainer, and must neither take the lock
nor see rewound files. So before its first call of `train`, a script opens the journal only from a
line at which the stopped script also touched that model_dir.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_harness.cluster import jobs
from estimator_harness.compat.patches import file_events
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.compat.patches.path_arguments import Use
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.runs import resume
from estimator_harness.scripts.managed_dir import ManagedDir
from estimator_harness.scripts.process import Process, Restart
from estimator_harness.scripts.replay import journal as journals
from estimator_harness.scripts.replay.file_watch import FileWatch
from estimator_harness.scripts.replay.format_1 import Format1Journal
from estimator_harness.scripts.replay.journal import Entry, Journal
from estimator_harness.storage import stores
from estimator_harness.storage.scripts import model_dir as model_dirs
from estimator_harness.storage.scripts import places
from estimator_harness.storage.scripts.file_rewind import names_concerned
from estimator_harness.storage.scripts.file_timeline import Timeline
from estimator_harness.storage.scripts.portable_paths import key_of

if TYPE_CHECKING:
    from estimator_harness.scripts.request import ScriptRequest

_MAX_REMEMBERED_FOLDERS = 100_000


@dataclasses.dataclass(frozen=True)
class _Stopped:
    """What can be read of a stopped script's journal without its lock."""

    home: str
    first_sites: list[str]
    timeline: Timeline


class Resumption:
    def __init__(self, process: Process, restart: Restart) -> None:
        self._process, self._restart = process, restart
        self._command, self._first_folder = process.request.command, os.getcwd()
        self.watch = FileWatch(self)
        self.journal: Journal | None = None
        self.dirs: dict[str, ManagedDir] = {}
        # The calls before the first of `train`, which count only if the script trains.
        self.early_calls: list[Entry] = []
        self._stopped: dict[str, _Stopped | None] = {}
        self._first_sites: list[str] = []
        self._may_open_early = process.request.may_open_early
        self._is_seed_settled = self._has_trained = False

    @property
    def _is_from_first_line(self) -> bool:
        return self._process.request.resumes_in is not None

    def dir(self, folder: str) -> ManagedDir:
        key = key_of(folder)
        if key in self.dirs and self.dirs[key].is_gone:
            self.dirs.pop(key).close()
            self._process.paths.refresh(Path(key))
        if key not in self.dirs:
            self.dirs[key] = ManagedDir(folder, self._command, self._first_folder)
        return self.dirs[key]

    def before_first_line(self) -> None:
        if folder := self._process.request.resumes_in:
            with file_events.unobserved():
                managed = self.dir(self._process.paths.translate(folder, Use.MODEL_DIR))
                managed.lock()
                self._open(managed)

    def before_first_call(self, path: str, access: Access, site: str) -> None:
        if self.journal:
            names, timeline = self.journal.history.places, self.journal.history.timeline
            is_ours = places.is_within(path, names.home)
            is_rewound = is_ours and names_concerned(timeline, names.name_of(path), access)
            if is_rewound and site not in self._first_sites and not self._is_from_first_line:
                self.step_aside()
            return
        stopped = next(filter(None, map(self._find_stopped, [path, *places.parents(path)])), None)
        if stopped is None or site not in stopped.first_sites:
            return
        if access is Access.REMOVE and path == stopped.home:  # The script starts afresh.
            return
        name = places.HOME + path.removeprefix(stopped.home)
        if names_concerned(stopped.timeline, name, access):
            self._open_early(stopped)

    def before_early_call(self, folder: str, site: str) -> None:
        """For an evaluation or an export that comes before the first call of `train`."""
        self.watch.note_site(key_of(folder), site)
        if self.journal is None:
            with file_events.unobserved():
                stopped = self._find_stopped(key_of(folder))
                if stopped and site in stopped.first_sites:
                    self._open_early(stopped)

    def _find_stopped(self, folder: str) -> _Stopped | None:
        if folder not in self._stopped:
            found = self._read_stopped(folder) if model_dirs.has_journal(folder) else None
            is_fetched_later = found is None and model_dirs.is_in_a_bucket(folder)
            if is_fetched_later or len(self._stopped) > _MAX_REMEMBERED_FOLDERS:
                return found
            self._stopped[folder] = found
        return self._stopped[folder]

    def _read_stopped(self, folder: str) -> _Stopped | None:
        managed = self.dir(folder)
        header = managed.model_dir.journal.read_header()
        if header is None or managed.record is not None:
            return None
        with contextlib.suppress(ValueError, OSError):  # A running script is writing it.
            timeline = Timeline(managed.model_dir.journal.path)
            if timeline.is_as_found and self._try_lock(managed):
                journals.restore_as_found(managed.model_dir, self.watch)
                managed.close()
            if header["command"] == self._command and self._may_open_early:
                return _Stopped(folder, header["first_sites"], timeline)
        return None

    def _open_early(self, stopped: _Stopped) -> None:
        managed = self.dir(stopped.home)
        self._stopped[stopped.home] = None
        if self._try_lock(managed) and not self._open(managed):
            managed.close()

    def _try_lock(self, managed: ManagedDir) -> bool:
        try:
            managed.lock()
        except UsageError:  # Another process is running the script.
            return False
        return True

    def before_train(self, managed: ManagedDir) -> None:
        """Opens the journal that the script has left in this model_dir, if it has none open."""
        is_first, self.watch.is_before_first_call = self.watch.is_before_first_call, False
        if self.journal is None and not managed.is_in_use:
            with file_events.unobserved():
                header = managed.model_dir.journal.read_header()
                if header and header["command"] == self._command:
                    managed.lock()
                    self._open(managed)
        if (
            is_first
            and self.watch.rewind
            and (path := self.watch.rewind.seen_too_late(self.watch.looks))
        ):
            self._on_seen_too_late(managed, stores.location(path))

    def _on_seen_too_late(self, managed: ManagedDir, path: str) -> None:
        """Restarts a script that saw a changed file before the journal was open.

        A script may read its own progress that way. If a restart is impossible or would not help,
        the resume is recorded as inexact.
        """
        journal, request = self.journal, self._process.request
        managed.lock()
        assert journal is not None and managed.record is not None
        can_be_rewound = places.is_within(path, journal.home.location) or journal.is_trusted
        if request.job or not (can_be_rewound and self._may_open_early):
            resume.note_inexact(
                managed.record, f"the script has seen {path} as it left it, and not as at first"
            )
            return
        journal.leave(will_restart=True)
        request = dataclasses.replace(request, resumes_in=journal.home.location)
        self.restart(request, f"it has seen {path} as it left it, and not as it first was")

    def _open(self, managed: ManagedDir) -> bool:
        store = managed.model_dir.journal
        header = store.read_header()
        if header is None or header["command"] != self._command:
            return False
        journal = Journal(managed.model_dir, self.watch)
        trains = journal.trains_in(str(managed.model_dir.path))

        def has_progress(saved_steps: list[int]) -> bool:
            first_steps = [train.train_start("").first_step for train in trains]
            has_steps = bool(trains) and max(saved_steps, default=0) > first_steps[0]
            return has_steps or any(train.outcome and not train.has_failed for train in trains)

        # That check imports TensorFlow, and the process before this one has just made it.
        was_trained_by_another = not self._is_from_first_line and self.was_trained_by_another(
            managed, journal
        )
        if was_trained_by_another or not self._take_config(managed, has_progress):
            self._discard(managed)
            return False
        self.journal, self._first_sites = journal, header["first_sites"]
        journal.begin_replay(is_from_first_line=self._is_from_first_line)
        if self.early_calls:  # These calls have already run, on files that were not rewound.
            self.early_calls.clear()
            journal.skip_early_calls()
        return True

    def was_trained_by_another(self, managed: ManagedDir, journal: Journal) -> bool:
        model_dir, history = managed.model_dir, journal.history
        starts = [train.start or {} for train in journal.trains_in(str(model_dir.path))]

        def is_ours(prefix: str) -> bool:
            name = history.places.name_of(places.real_path(f"{prefix}.index"))
            is_first = any(start.get("prefix") == model_dir.name_of(prefix) for start in starts)
            return is_first or name in history.timeline or journal.home.journal.has_own_saver

        return bool(starts) and managed.was_trained_by_another(is_ours)

    def _take_config(self, managed: ManagedDir, has_progress: Callable[[list[int]], bool]) -> bool:
        """Returns whether the script can be resumed under this process's config."""
        process, run = self._process, managed.model_dir.run
        unset = process.request.unset - ({"seed"} if self._is_seed_settled else set())
        if "seed" in unset and run.read_seed() is None:
            return False
        request = process.request.with_recorded(run.read_config(), unset)
        if not managed.has_same_config(request.config, has_progress=has_progress):
            return False
        place, engine = managed.model_dir.location, run.recorded_engine()
        has_chosen_blindly = request.config.engine == "auto" and request.recorded_engine is None
        request = dataclasses.replace(request, recorded_engine=engine)
        has_other_engine = engine is not None and engine != process.collective.engine
        if has_other_engine and has_chosen_blindly and request.launches_workers:
            self.restart(request, f"it has trained in {place} on the {engine} engine")
        if request.config.seed != process.config.seed and process.randomness.has_drawn():
            self.restart(request, f"it has drawn random numbers before it named {place}")
        process.adopt(request.config)
        self._is_seed_settled = True
        return True

    def open_format_1(self, managed: ManagedDir, *, must_lock: bool) -> Format1Journal | None:
        store = managed.model_dir.format_1_calls
        if managed.format_1 or managed.is_in_use or not store.exists():
            return managed.format_1
        with file_events.unobserved():
            if store.read_header() != self._command:
                return None
            if must_lock:
                managed.lock()
            if not self._try_lock(managed):
                return None
            first = store.read("0") or {}

            def has_progress(saved_steps: list[int]) -> bool:
                first_step = first["start"]["first_step"] if first else 0
                return "outcome" in first or max(saved_steps, default=0) > first_step

            def is_ours(prefix: str) -> bool:
                is_first = managed.model_dir.name_of(prefix) == first.get("prefix")
                has_moved_on = managed.model_dir.journal.read_header() is not None
                return is_first or store.has_own_saver or has_moved_on

            if not managed.was_trained_by_another(is_ours) and self._take_config(
                managed, has_progress
            ):
                managed.format_1 = Format1Journal(store, self._process.randomness)
        return managed.format_1

    def prepare_new_train(self, managed: ManagedDir) -> None:
        """Locks the model_dir for a new call, and discards any other stopped script's journal."""
        model_dir = managed.model_dir
        with file_events.unobserved():
            if managed.record is None:  # The script may have emptied a bucket's working copy.
                self._process.paths.upload()
            managed.lock()
            self._is_seed_settled = True
            is_home = self.journal is not None and self.journal.home is model_dir
            header = None if is_home else model_dir.journal.read_header()
            old_command = None if managed.format_1 else model_dir.format_1_calls.read_header()
            others = [header and header["command"], old_command]
            if any(command not in (None, self._command) for command in others):
                logger.warning(
                    "Another command has stopped midway in %s. This one does not resume it, but "
                    "starts from the latest checkpoint there.",
                    model_dir.location,
                )
            if header:
                self._discard(managed)
            if old_command:
                model_dir.format_1_calls.remove()

    def start_journal(self, managed: ManagedDir) -> Journal | None:
        """Returns the journal, and first starts one in this model_dir if there is none.

        A temporary model_dir can't hold it, since the next process gets a different one.
        """
        folder, is_first = key_of(str(managed.model_dir.path)), not self._has_trained
        self._has_trained = True
        if self.journal is None and not self.watch.temporary.name_of(folder):
            # If an earlier `train` is missing from the journal, a resume must not open it early.
            sites = self.watch.sites_in(folder) if is_first else []
            header = {"command": self._command, "first_sites": sites}
            early_calls, self.early_calls = self.early_calls if is_first else [], []
            self.journal = Journal.start(managed.model_dir, self.watch, header, early_calls)
        return self.journal

    def _discard(self, managed: ManagedDir) -> None:
        journals.restore_as_found(managed.model_dir, self.watch)
        managed.model_dir.journal.remove()

    def diverge(self, difference: str, *, has_side_effects: bool = False) -> None:
        """The upcoming call is not the one in the journal, so it and all after it are new work.

        What the script has done since its last call may rest on rewound files, or on a call of the
        input_fn that has to be made again. It then runs again from its first line.
        """
        journal, rewind = self.journal, self.watch.rewind
        assert journal and rewind
        logger.warning(
            "The script now %s before it stopped. From here on it runs anew, on the latest "
            "checkpoint in %s.",
            *(difference, journal.home.location),
        )
        will_restart = rewind.has_shown_the_past or has_side_effects
        journal.diverge(will_restart=will_restart)
        with file_events.unobserved():
            for managed in self.dirs.values():
                if managed.format_1:
                    managed.model_dir.format_1_calls.remove()
                    managed.format_1 = None
            if not journal.has_trained:
                self._drop_journal()
        if will_restart:
            self.restart(self._process.request, "it has seen its files as they were before")

    def step_aside(self) -> None:
        """Closes the journal but keeps it, since this process differs and may never train."""
        journal, rewind = self.journal, self.watch.rewind
        assert journal is not None
        will_restart = bool(rewind and (rewind.has_shown_the_past or journal.has_replayed))
        journal.leave(will_restart=will_restart)
        self.watch.attach(None)
        self.journal, self._may_open_early = None, False
        with file_events.unobserved():
            self.dir(str(journal.home.path)).close()
        if will_restart:
            request = dataclasses.replace(
                self._process.request, may_open_early=False, resumes_in=None
            )
            self.restart(request, "it has seen its files as they were before")

    def join_own_cluster(self) -> None:
        """Restarts a script that has set TF_CONFIG, since its tasks must join before it starts."""
        if tf_config := os.environ.get(jobs.TF_CONFIG):
            if self.journal:
                self.journal.leave(will_restart=True)
            request = dataclasses.replace(self._process.request, own_tf_config=tf_config)
            self.restart(request, "it has made this process a task of a cluster")

    def on_lost_content(self, path: str) -> None:
        if self.watch.is_before_first_call:
            self.step_aside()
        else:
            self.diverge(f"reads {path}, which is gone, and which it did not read")

    def on_removal_of_home(self) -> None:
        if self.journal:
            self._has_trained |= self.journal.has_trained
            self.journal.leave(will_restart=False)
            self._drop_journal()

    def _drop_journal(self) -> None:
        assert self.journal is not None
        self.watch.attach(None)
        self.journal.home.journal.remove()
        self.journal = None

    def restart(self, request: ScriptRequest, reason: str) -> None:
        with file_events.unobserved():
            for managed in self.dirs.values():
                managed.close()
            self._restart(request, reason)

    def is_unfinished(self) -> bool:
        """Whether the script has ended before it came back to a call of `train`."""
        old = [managed.format_1 for managed in self.dirs.values() if managed.format_1]
        is_replaying = self.journal is not None and self.journal.has_training_left
        return is_replaying or any(journal.upcoming_train() for journal in old)

    def same_folder(self, entry: Entry, folder: str) -> bool:
        return self.journal is not None and entry.folder == self.journal.name_of(os.fspath(folder))
