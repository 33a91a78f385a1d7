"""Records what a managed script and its calls do to files, so that a resume can show it again.

    history.note(path, access)     # before each access
    time = history.mark()          # before and after each call, and at each checkpoint
    history.release([time])        # once the journal no longer needs the earlier marks

Only files that this process changes are tracked, so another program's are never rewound. A content
is *held*, as a link or a copy, while a resume may have to put it back. That is so if it is current,
or if it is *pinned* because the script has read it.
"""

import contextlib
import itertools
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from estimator_harness.compat.patches.child_commands import ChildCommand
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.compat.private.open_files import OpenFiles
from estimator_harness.storage import layout, stock_names
from estimator_harness.storage.scripts import places
from estimator_harness.storage.scripts.file_timeline import (
    EVERYTHING,
    OTHER,
    PUBLISH,
    REMOVAL,
    WRITE,
    Change,
    Timeline,
    Touch,
)
from estimator_harness.storage.scripts.file_versions import Version, VersionStore
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER
from estimator_harness.storage.scripts.places import Places

# A folder with more files than this, none of them tracked, is taken for data and left out.
_MAX_NEW_FILES = 5000
# With less than this share of the disk free, pinned contents are dropped if they exceed the free
# space.
_MIN_FREE_SHARE = 0.1
# A script may copy its whole model_dir. Holding the journal's copy would double it each time.
_IN_A_RUN_FOLDER = re.compile(rf"/{RUN_FOLDER}/(journal|checkpoints|staging|workers)(/|$)")


class FileHistory:
    def __init__(self, folder: Path, names: Places, model_dirs: set[str], logs: set[str]) -> None:
        """The caller adds to `model_dirs` and to `logs`, which are never tracked."""
        self.timeline, self.versions = Timeline(folder), VersionStore(folder / "contents")
        self.places, self.open_files = names, OpenFiles()
        self.is_in_call = False
        self._folder, self._model_dirs, self._logs = folder, model_dirs, logs
        # What the script has written itself. A replay writes that again, and needs no copy.
        self._written: set[str] = set()
        self._appended: set[str] = set()
        self._read_untracked: set[str] = set()
        # For each copy that the script has made since the last mark, what it was made from.
        self._sources: dict[str, list[Version]] = {}
        self._deferred_reads: list[str] | None = None
        # Whether the script may have a tracked file open. Listing the open files is slow.
        self._has_opened_files = False
        self._publisher: threading.Thread | None = None

    def adopt(self, written: Iterable[str], appended: Iterable[str], read: Iterable[str]) -> None:
        """Adds the paths that the script used before the history began."""
        written, appended = set(written), set(appended)
        self._read_untracked.update(map(self.places.name_of, read))
        still_open = self.open_files.flush(written.__contains__) & written
        wanted = (
            appended_path
            for appended_path in appended
            if appended_path in written or self.is_in_model_dir(appended_path)
        )
        for path in sorted({*still_open, *wanted}):
            self._appended.add(self.places.name_of(path))
            self._has_opened_files = True
            self._before_change(path, OTHER)

    def note(self, path: str, access: Access, source: str | None = None) -> None:
        name = self.places.name_of(path)
        if access.is_look:
            for read_path in () if self.is_in_call else files_read(path, access):
                self._note_read(read_path)
        elif access in (Access.WRITE, Access.APPEND, Access.UPDATE):
            self._note_write(path, name, access)
        elif access is Access.CREATED:
            self._note_created(path, name)
        elif access is Access.MAKE_FOLDER:
            if not os.path.lexists(path):
                self._before_change(path, OTHER, is_tree=True)
        else:
            self._note_transfer(path, name, access, source)

    def _note_write(self, path: str, name: str, access: Access) -> None:
        is_known = name in self.timeline or self.is_in_model_dir(path) or places.is_temporary(name)
        # An untracked log outside the model_dirs goes on growing, and is not rewound.
        if access is Access.APPEND and not is_known:
            return
        if access is not Access.WRITE and not self.is_in_call:
            self._note_read(path)
        self._before_change(path, WRITE, is_append=access is Access.APPEND)
        self._has_opened_files |= not (is_event_file(path) or layout.is_unfinished_name(name))
        if access is Access.APPEND:
            self._appended.add(name)
        else:
            self.protect(path)
        if not self.is_in_call:
            self._written.add(name)

    def _note_created(self, path: str, name: str) -> None:
        if self.is_tracked_place(path):
            new_names = [] if name in self.timeline else [name]
            for new_name in new_names:
                self.timeline.track(new_name, None)
            self.timeline.note_touch(name, Touch(OTHER, self.is_in_call), new_names)

    def _note_transfer(self, path: str, name: str, access: Access, source: str | None) -> None:
        """Notes a copy, a move or a removal. A file that is only copied is not pinned."""
        origins = []
        if source and access is Access.MOVE:
            self._before_change(source, REMOVAL, is_tree=True)
            origins = [version for versions in self._sources.values() for version in versions]
        elif source and not self.is_in_call:
            origins = self._hold_source(source)
        self._before_change(path, REMOVAL if access is Access.REMOVE else OTHER, is_tree=True)
        if access is Access.COPY:
            self.protect(path)
        self._written.discard(name)
        self._sources[name] = origins

    def _hold_source(self, source: str) -> list[Version]:
        name = self.places.name_of(source)
        if name not in self.timeline:
            self._read_untracked.add(name)
        elif name not in self._written and (version := self.current(name, source)):
            self.hold(source, version)
            return [version, *self._origins_of(name)]
        return []

    def _origins_of(self, name: str) -> list[Version]:
        names = (name, *places.parents(name))
        return [version for copy_name in names for version in self._sources.get(copy_name, ())]

    def note_child_process(self, command: ChildCommand) -> None:
        """A child process may change any tracked file, and add files in `places_of_a_child`."""
        timeline = self.timeline
        for path in self.places_of_a_child(command):
            name = self.places.name_of(path)
            below = (self.places.name_of(child) for child in self.paths_below(path))
            others = [n for n in below if n not in timeline and not self._is_in_new_tree(n)]
            new_names = [] if name in timeline or os.path.lexists(path) else [name]
            for new_name in new_names:
                timeline.track(new_name, None)
            timeline.note_touch(name, Touch(OTHER, False, True, others), new_names)
        timeline.note_touch(EVERYTHING, Touch(OTHER, False, True))
        reads = command.reads and [os.path.realpath(read_path) for read_path in command.reads]
        for name, path in self.tracked():
            if reads is None or any(places.is_within(path, read_path) for read_path in reads):
                self._note_read(path)
            if version := self.current(name, path):
                self.hold(path, version)
            if not self.is_made_by_a_call(name):
                self.protect(path)

    def places_of_a_child(self, command: ChildCommand) -> list[str]:
        """Returns the model_dirs, and the folders and new paths among the command's arguments."""
        named = (path for path in map(places.real_path, command.paths) if not os.path.isfile(path))
        around = {
            folder for start in (*self._model_dirs, os.getcwd()) for folder in places.parents(start)
        }
        outside = {path for path in named if not self.is_in_model_dir(path)}
        outside -= {*around, os.getcwd(), os.sep}
        return sorted(
            {*self._model_dirs, *(p for p in outside if os.path.isdir(os.path.dirname(p)))}
        )

    def _note_read(self, path: str) -> None:
        name = self.places.name_of(path)
        if self._deferred_reads is not None:
            self._deferred_reads.append(path)
        elif name not in self.timeline and not self.timeline.touch_of(name):
            self._read_untracked.add(name)
        elif name not in self._written and (version := self.current(name, path)):
            self.hold(path, version)
            for needed in (version, *self._origins_of(name)):
                self.timeline.pin(needed.content)

    def defer_reads(self, paths: list[str]) -> None:
        """Collects reads in `paths` without pinning, for a caller that may store its result."""
        self._deferred_reads = paths

    def stop_deferring_reads(self) -> list[str] | None:
        paths, self._deferred_reads = self._deferred_reads, None
        return paths

    def hold_for_now(self, paths: Iterable[str]) -> list[tuple[str, Version | None]]:
        """Holds the files' contents until the next `release`. Returns the argument for `pin`."""
        reads: list[tuple[str, Version | None]] = []
        for path in dict.fromkeys(paths):
            is_tracked = self.places.name_of(path) in self.timeline
            reads += [
                (path, version) for version in (self._hold_source(path) if is_tracked else [None])
            ]
        return reads

    def pin(self, reads: Iterable[tuple[str, Version | None]]) -> None:
        for path, version in reads:
            if version:
                self.timeline.pin(version.content)
            else:
                self._note_read(path)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Marks this thread's changes as publishing a checkpoint, which a resume never undoes."""
        self._publisher = threading.current_thread()
        try:
            yield
        finally:
            self._publisher = None

    def _before_change(
        self, path: str, how: str, *, is_tree: bool = False, is_append: bool = False
    ) -> None:
        is_published = self._publisher is threading.current_thread()
        if not self.is_tracked_place(path) or (is_published and path.endswith(".partial")):
            return
        paths, new_names = [path, *(self.paths_below(path) if is_tree else ())], []
        for changed_path in paths:
            name = self.places.name_of(changed_path)
            version = self.current(name, changed_path)
            # What the script has made since the last mark was not there at that mark.
            was_there = name in self.timeline or not self._is_in_new_tree(name)
            if name not in self.timeline:
                self.timeline.track(name, version if was_there else None)
                new_names.append(name)
            is_needed = was_there and name in self._read_untracked
            self._read_untracked.discard(name)
            is_marked = version == self.timeline.last(name).version
            if version and (is_needed or (is_marked and not is_published)):
                self.hold(changed_path, version)
            if version and is_needed:
                self.timeline.pin(version.content)
        touch = Touch(PUBLISH if is_published else how, self.is_in_call, is_tree, (), is_append)
        self.timeline.note_touch(self.places.name_of(path), touch, new_names)

    def _is_in_new_tree(self, name: str) -> bool:
        touches = (self.timeline.touched.get(parent) for parent in places.parents(name))
        trees = [touch for touch in touches if touch and touch.is_tree]
        return bool(trees) and not any(name in touch.others for touch in trees)

    def paths_below(self, folder: str) -> list[str]:
        found = list(itertools.islice(self._walk(folder), _MAX_NEW_FILES + 1))
        if len(found) <= _MAX_NEW_FILES:
            return found
        known = map(self.places.path_of, self.timeline.below(self.places.name_of(folder)))
        return [path for path in known if path]

    def _walk(self, folder: str) -> Iterator[str]:
        if os.path.isdir(folder) and not os.path.islink(folder):
            for path in (os.path.join(folder, name) for name in sorted(os.listdir(folder))):
                if self.is_tracked_place(path):
                    yield path
                    yield from self._walk(path)

    def mark(self, *, is_thorough: bool = False) -> int:
        return self.timeline.add_mark(self.find_changes(is_thorough=is_thorough))

    def find_changes(self, *, is_thorough: bool) -> dict[str, Change]:
        """Returns the changes since the last mark, and holds their contents.

        Without `is_thorough`, a file that is gone is not looked for again until it is touched.
        """
        timeline, changes = self.timeline, {}
        others = {name for touch in timeline.touched.values() for name in touch.others}
        for name, touch in list(timeline.touched.items()):
            folder = self.places.path_of(name) if touch.is_tree and touch.how != REMOVAL else None
            for path in self.paths_below(folder) if folder else ():
                new_name = self.places.name_of(path)
                if new_name not in timeline and new_name not in others:
                    timeline.track(new_name, None)
        open_paths = self.flush_open_files() if self._has_opened_files else set()
        for name, path in self.tracked(
            None if is_thorough else timeline.recent_names(timeline.time)
        ):
            if (version := self.current(name, path)) == timeline.last(name).version:
                continue
            is_written = name in self._written and not self.is_in_call
            touch = timeline.touch_of(name) or Touch(OTHER, self.is_in_call)
            how = WRITE if is_written else OTHER if touch.how == REMOVAL else touch.how
            changes[name] = Change(
                timeline.time + 1, version, how, touch.is_in_call, touch.is_append
            )
            if not is_written:
                self._written.discard(name)
            if version and how != PUBLISH:
                is_growing = path in open_paths or name in self._appended
                self.hold(path, version, may_link=not is_growing or is_event_file(path))
        self._sources.clear()
        return changes

    def _may_have_a_buffer(self, path: str) -> bool:
        return self.places.name_of(path) in self.timeline and not is_event_file(path)

    def flush_open_files(self) -> set[str]:
        open_paths = self.open_files.flush(self._may_have_a_buffer)
        self._has_opened_files = any(map(self._may_have_a_buffer, open_paths))
        return open_paths

    def release(self, times: Iterable[int], also_keep: Iterable[Version] = ()) -> None:
        """Keeps the contents of these marks and of the last, and those that the script has read."""
        timeline = self.timeline
        disk = shutil.disk_usage(self._folder)
        is_full = disk.free < disk.total * _MIN_FREE_SHARE
        if is_full and self.versions.size_of(timeline.pinned) > disk.free:
            timeline.pinned, timeline.has_lost_pins = set(), True
        times = {*times, timeline.time}
        names = timeline.recent_names(min(times))
        kept = [timeline.at(name, time).version for name in names for time in times]
        kept += timeline.taken_back.values()
        contents = {version.content for version in (*kept, *also_keep) if version}
        self.versions.release_all_but(contents | timeline.pinned)

    def tracked(self, names: list[str] | None = None) -> Iterator[tuple[str, str]]:
        """The name and the path of each tracked file that this process can reach."""
        for name in self.timeline.names() if names is None else names:
            if (path := self.places.path_of(name)) and self.is_tracked_place(path):
                yield name, path

    def current(self, name: str, path: str, *likely: Version | None) -> Version | None:
        known = [change.version for change in self.timeline.changes_of(name)[-1:]]
        try:
            return self.versions.read(path, [*known, *likely])
        except OSError:  # The file is unreadable, or another thread has just removed it.
            return None

    def hold(self, path: str, version: Version, *, may_link: bool = True) -> None:
        is_inside = self.is_in_model_dir(path)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            self.versions.hold(path, version, may_link=may_link, may_be_large=is_inside)

    def protect(self, path: str) -> None:
        """Turns a held hard link into a copy, before the file is overwritten in place."""
        name = self.places.name_of(path)
        if name in self.timeline and (version := self.current(name, path)):
            self.versions.unlink_from(path, version)
            self.versions.forget_stamp(path)

    def is_made_by_a_call(self, name: str) -> bool:
        """Whether a call made the file, as with checkpoints and exports, which are never edited."""
        last = self.timeline.last(name)
        return last.is_in_call and last.how != WRITE

    def is_in_model_dir(self, path: str) -> bool:
        return any(places.is_within(path, folder) for folder in self._model_dirs)

    def is_tracked_place(self, path: str) -> bool:
        own = (os.path.join(folder, RUN_FOLDER) for folder in self._model_dirs)
        if path in self._logs or _IN_A_RUN_FOLDER.search(path):
            return False
        return not any(places.is_within(path, folder) for folder in own)


def files_read(path: str, access: Access) -> list[str]:
    """Returns the files that an access reads.

    Reading a SavedModel's graph counts as reading all its files, since an op reads those
    unobserved.
    """
    if access is Access.READ_PREFIX:
        return [str(file) for file in stock_names.files_of(path)]
    if access is not Access.READ:
        return []
    if os.path.basename(path).startswith("saved_model.pb"):
        return [str(file) for file in Path(path).parent.rglob("*")]
    return [path]


def is_event_file(path: str) -> bool:
    return os.path.basename(path).startswith("events.out.tfevents.")
