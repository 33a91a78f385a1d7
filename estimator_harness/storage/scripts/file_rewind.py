"""Rewinds files to what a replayed script first saw, and then to the point where it resumes.

    rewind = Rewind(history, ...)    # marks the files as they are found, and holds their contents
    rewind.show(time)                # after each call that is replayed
    rewind.note(path, access)        # before each access, which rewinds just what it concerns
    rewind.catch_up(time)            # or `abandon`, to have the files as they were found

The script's own statements run on real files, so nothing is simulated. Whatever they remove or
overwrite is held. If the resume is killed too, the next one still has the mark of the files *as
found*, that is, as they were before any rewind.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from estimator_harness.compat.patches.child_commands import ChildCommand
from estimator_harness.compat.patches.file_events import Access
from estimator_harness.storage import files, layout
from estimator_harness.storage.scripts import file_versions, found_files, places
from estimator_harness.storage.scripts.file_history import FileHistory, files_read
from estimator_harness.storage.scripts.file_timeline import (
    EVERYTHING,
    OTHER,
    PUBLISH,
    WRITE,
    Change,
    Timeline,
    Touch,
)
from estimator_harness.storage.scripts.file_versions import FOLDER, LINK, Stamp, Version
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER

_CODE_ENDINGS = (".py", ".pyc", ".pth", ".so", ".sh")
_DIRECT_WRITES = (Access.WRITE, Access.APPEND, Access.UPDATE)


class ContentIsLost(Exception):
    """The script reads a file that it did not read before, and that has since been deleted."""


def names_concerned(timeline: Timeline, name: str, access: Access) -> list[str]:
    """The tracked files on which the result of an access depends."""
    folder, _, base = name.rpartition("/")
    if access is Access.READ_PREFIX:
        siblings = timeline.below(folder, is_deep=False)
        below = [sibling for sibling in siblings if sibling.startswith(f"{name}.")]
    elif access is Access.READ and base.startswith("saved_model.pb"):
        below = timeline.below(folder)
    elif access in (Access.LIST_TREE, Access.REMOVE, Access.MOVE):
        below = timeline.below(name)
    else:
        below = timeline.below(name, is_deep=False) if access is Access.LIST else []
    around = [
        ancestor for ancestor in reversed([name, *places.parents(name)]) if ancestor in timeline
    ]
    return around + below


class Rewind:
    def __init__(
        self, history: FileHistory, *, is_trusted: bool, earlier: Mapping[str, Access]
    ) -> None:
        """
        Args:
            is_trusted: Whether only this user can have written the history. Otherwise, outside
                the model_dirs, it reaches only paths that this process has changed itself.
            earlier: The paths that the script has changed before the history was opened.
        """
        self._history, self._timeline, self._is_trusted = history, history.timeline, is_trusted
        self._time = 0
        # Whether a rewind has changed what the script sees since the last call.
        self.has_shown_the_past = False
        # Since the last call: the files that need no further rewind, and those that were changed.
        self._settled: set[str] = set()
        self._changed_lately: set[str] = set()
        self._changed: set[str] = set()
        # The files that the script has rewritten. They stay until a replayed call changes them.
        self._rewritten: set[str] = set()
        # The files and folders that this process has made, and the files that it has written.
        self._made: set[str] = set()
        self._written: set[str] = set()
        # The folders that it has made since the last call.
        self._new_folders: set[str] = set()
        self._markers: set[str] = set()
        self._stamps: dict[str, Stamp | None] = {}
        # After catching up: the version to which each file is reset if the script writes it.
        self._stale: dict[str, Version | None] = {}
        changed = {history.places.name_of(path): access for path, access in earlier.items()}
        found_files.mark(history, changed)
        for name, access in changed.items():
            self._note_change(name, access)
        self._stamps = {name: file_versions.stamp_of(path) for name, path in history.tracked()}

    def leave_markers_alone(self, time: int, *, only_if_empty: bool) -> None:
        """Excludes *markers* from rewinding.

        A marker is a file outside the model_dirs that the script wrote only after the mark `time`.
        The script may look for one to learn that it has run before.
        """
        for name, path in self._history.tracked():
            _, *changes = self._timeline.changes_of(name)
            is_late = all(change.how == WRITE and change.time > time for change in changes)
            is_inside = self._history.is_in_model_dir(path) or places.is_temporary(name)
            has_content = bool(changes and changes[-1].version and changes[-1].version.size)
            if changes and is_late and not is_inside and not (only_if_empty and has_content):
                self._markers.add(name)

    def seen_too_late(self, looks: Iterable[tuple[str, Access]]) -> str | None:
        """Returns a file in `looks` that has changed since the script first ran, if any."""
        history, timeline = self._history, self._timeline
        for path, access in looks:
            is_other_folder = not history.is_in_model_dir(path) and access is not Access.READ
            if is_other_folder and history.places.name_of(path) not in timeline:
                continue
            for name in self._concerned(path, access):
                is_read = name not in self._markers or access is Access.READ
                if is_read and timeline.at(name, 0).version != timeline.last(name).version:
                    return history.places.path_of(name)
        return None

    def allow(self, path: str) -> None:
        """Allows rewinds in a folder to which a replayed call wrote, even without trust."""
        self._changed.add(self._history.places.name_of(path))

    def show(self, time: int) -> None:
        """From now on, each file that the script touches is as it was at this mark."""
        history, timeline = self._history, self._timeline
        self._remove_stray_placeholders()
        self._time, self.has_shown_the_past = time, False
        self._settled, self._changed_lately, self._new_folders = set(), set(), set()
        self._rewritten = {name for name in self._rewritten if self._is_the_scripts(name, time)}
        open_paths, tracked = history.flush_open_files(), list(history.tracked())
        self._stamps = {name: file_versions.stamp_of(path) for name, path in tracked}
        # No access is reported for a path that goes through a link, or for a file that is open.
        self._rewind(
            name
            for name, path in tracked
            if path in open_paths or any(map(_is_link, timeline.changes_of(name)))
        )
        self.has_shown_the_past = False

    def _is_the_scripts(self, name: str, time: int) -> bool:
        change = self._timeline.at(name, time) if name in self._timeline else Change(0, None)
        return change.time == 0 or (change.how == WRITE and not change.is_in_call)

    def note(self, path: str, access: Access, source: str | None = None) -> None:
        """Raises ContentIsLost."""
        history = self._history
        if source and access is Access.MOVE:
            self.note(source, Access.REMOVE)
        elif source:
            self._rewind(self._concerned(source, Access.STAT))
        if not history.is_tracked_place(path):
            return
        name = history.places.name_of(path)
        if not access.is_look and access is not Access.APPEND:
            self._changed.add(name)
        concerned = self._concerned(path, access)
        is_replaced = access in (Access.WRITE, Access.CREATED)
        self._rewind(affected for affected in concerned if affected != name or not is_replaced)
        reads = [path] if access is Access.UPDATE else files_read(path, access)
        if not history.is_in_call and any(map(file_versions.is_placeholder, reads)):
            raise ContentIsLost(path)
        if not access.is_look and not (access is Access.MAKE_FOLDER and os.path.isdir(path)):
            if access is Access.REMOVE:
                concerned += self._track_unknown_files(path)
            for affected in concerned:
                self._hold_as_found(affected)
            self._note_change(name, access)
            if access in (Access.WRITE, Access.UPDATE, Access.COPY):
                history.protect(path)

    def _track_unknown_files(self, path: str) -> list[str]:
        """Tracks the files that a removal hits now, and that did not exist the first time."""
        history, timeline, names = self._history, self._timeline, []
        for removed_path in (path, *history.paths_below(path)):
            name = history.places.name_of(removed_path)
            is_known = name in timeline or not self._made.isdisjoint([name, *places.parents(name)])
            if not is_known and (version := history.current(name, removed_path)):
                timeline.track(name, version)
                names.append(name)
        if names:
            timeline.note_touch(names[0], Touch(OTHER, False), names)
        return names

    def _note_change(self, name: str, access: Access) -> None:
        self._timeline.note_touch(name, Touch(OTHER, False, is_tree=access not in _DIRECT_WRITES))
        names = [name, *self._timeline.below(name)]
        self._settled.update(names)
        self._changed_lately.update(names)
        if access is not Access.REMOVE:
            self._made.add(name)
        if access is Access.MAKE_FOLDER and self._time > 0:
            self._new_folders.add(name)
        if access is not Access.APPEND:
            self._changed.add(name)
        if access in _DIRECT_WRITES:
            self._written.add(name)
        # The first mark already has what the script added to a file before its first call.
        if access is Access.WRITE or (access in _DIRECT_WRITES and self._time > 0):
            self._rewritten.add(name)
        else:
            self._rewritten.difference_update(names)

    def note_child_process(self, command: ChildCommand) -> None:
        history = self._history
        self._changed.update(map(history.places.name_of, history.places_of_a_child(command)))
        self._rewind(self._timeline.names())
        self._timeline.note_touch(EVERYTHING, Touch(OTHER, False, is_tree=True))
        for name, path in history.tracked():
            self._hold_as_found(name)
            if not history.is_made_by_a_call(name):
                history.protect(path)

    def _concerned(self, path: str, access: Access) -> list[str]:
        return names_concerned(self._timeline, self._history.places.name_of(path), access)

    def _rewind(self, names: Iterable[str]) -> None:
        wanted: dict[str, Version | None] = {}
        pending = [name for name in names if name not in self._settled]
        for name in pending:
            if name in self._settled:
                continue
            self._settled.add(name)
            if name in self._rewritten or (path := self._reachable(name)) is None:
                continue
            if file_versions.stamp_of(path) != self._stamps.get(name):
                continue  # A C library or another process has just written it.
            wanted[name] = version = self._timeline.at(name, self._time).version
            self.has_shown_the_past |= version != self._timeline.last(name).version
            if version is None:
                pending += self._timeline.below(name)
        self._set(wanted, has_placeholders=True)

    def catch_up(self, time: int, *, kept_after: int | None = None) -> None:
        """Takes back what was done after the mark, since the script is about to do it again.

        Changes after the mark `kept_after` stay, such as those made in handling an error.
        """
        self.show(time)
        for name in self._markers:
            self._timeline.forget(name)
        self._markers, wanted = set(), {}
        for name, _ in self._history.tracked():
            then, last = self._timeline.at(name, time).version, self._timeline.last(name)
            if name in self._rewritten:
                continue
            is_kept = last.how == PUBLISH or (kept_after is not None and last.time > kept_after)
            # A hook may look for such a file of its own, to learn that it has run before.
            is_log = last.is_append and last.version is not None and last.version.size > 0
            is_note = last.how == WRITE and last.is_in_call and then is None and not is_log
            if last.time <= time or layout.is_unfinished_name(name):
                wanted[name] = then
            elif is_kept or is_note:
                wanted[name] = last.version
                if not is_kept:
                    self._stale[name] = then
            else:
                wanted[name] = then
                if then is None and last.version and not last.is_in_call:
                    self._timeline.taken_back[name] = last.version
            if self._reachable(name) is None:
                self._stale[name] = wanted.pop(name)
        self._finish(wanted)

    def abandon(self, *, keeps_latest_changes: bool) -> None:
        """Restores the files as they were found, except for those that a kill left unfinished."""
        self._remove_stray_placeholders()
        wanted = {}
        for name, _ in self._history.tracked():
            last = self._timeline.last(name)
            is_current = name in self._rewritten and last.time <= self._time
            if not is_current and not (keeps_latest_changes and name in self._changed_lately):
                wanted[name] = None if layout.is_unfinished_name(name) else last.version
        self._finish(wanted)

    def _finish(self, wanted: dict[str, Version | None]) -> None:
        reachable = {name: version for name, version in wanted.items() if self._reachable(name)}
        self._set(reachable, has_placeholders=False)
        for name, path in self._history.tracked():
            if name not in reachable and file_versions.is_placeholder(path):
                self._set({name: self._timeline.last(name).version}, has_placeholders=False)
        # Only what now differs from the found files is a change, and no call has made it.
        self._timeline.touched = {}
        self._history.mark(is_thorough=True)

    def note_live(self, path: str, access: Access, source: str | None = None) -> None:
        """Call it before each access, from `catch_up` until the next call has ended."""
        if source and access is Access.MOVE:
            self.note_live(source, Access.REMOVE)
        if not (self._stale or self._timeline.taken_back):
            return
        name, concerned = self._history.places.name_of(path), self._concerned(path, access)
        own = [affected for affected in concerned if places.is_within(affected, name)]
        stale = {own_name: self._stale.pop(own_name) for own_name in own if own_name in self._stale}
        if access.is_look:
            return
        if access is not Access.APPEND:
            self._changed.add(name)
        for own_name in own:
            self._timeline.taken_back.pop(own_name, None)
        self._set({n: v for n, v in stale.items() if self._reachable(n)}, has_placeholders=False)

    def put_back(self) -> None:
        """Restores the files that `catch_up` removed and the script has not made again."""
        paths = {name: self._reachable(name) for name in self._timeline.taken_back}
        missing = [name for name, path in paths.items() if path and not os.path.lexists(path)]
        self._set(
            {name: self._timeline.taken_back[name] for name in missing}, has_placeholders=False
        )
        self._timeline.taken_back, self._stale = {}, {}

    def _set(self, wanted: Mapping[str, Version | None], *, has_placeholders: bool) -> None:
        history, due = self._history, []
        for name in sorted(wanted, reverse=True):  # A folder is emptied before it is removed.
            path, version = str(history.places.path_of(name)), wanted[name]
            found = history.current(name, path, version)
            is_false = not has_placeholders and file_versions.is_placeholder(path)
            is_lost = not has_placeholders and version and not history.versions.has(version)
            if (found == version or is_lost) and not is_false:
                continue
            self._hold_as_found(name)
            self._timeline.note_touch(name, Touch(OTHER, False))
            if found and (is_lost or version is None or version.kind != found.kind):
                _remove(path, found)
            if version and not is_lost:
                due.append((name, path, version))
        self._place(due[::-1])

    def _place(self, due: list[tuple[str, str, Version]]) -> None:
        history = self._history
        open_paths = history.flush_open_files() if due else set()
        for name, path, version in due:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if is_open := path in open_paths:
                history.protect(path)
            may_link = any(
                change.version == version and (change.how == PUBLISH or change.is_in_call)
                for change in self._timeline.changes_of(name)
                if change.how != WRITE
            )
            history.versions.place(path, version, may_link=may_link, is_open=is_open)
            if is_open:
                history.open_files.seek_to_end(path)
        for name, path, version in due:
            self._stamps[name] = file_versions.stamp_of(path)
            if version.kind == FOLDER:  # A script may take the newest export by its time.
                os.utime(path, ns=(version.mtime_ns, version.mtime_ns))

    def _hold_as_found(self, name: str) -> None:
        path, found = self._history.places.path_of(name), self._timeline.last(name).version
        if path and found and found.content and self._history.current(name, path) == found:
            self._history.hold(path, found)

    def _remove_stray_placeholders(self) -> None:
        """Removes placeholders that the script copied to new names, such as timestamped ones."""
        for name in [
            touched for touched in self._timeline.touched if touched not in self._timeline
        ]:
            if (path := self._history.places.path_of(name)) and name != EVERYTHING:
                below = [os.path.join(at, n) for at, _, names in os.walk(path) for n in names]
                is_new = not self._timeline.below(name)
                if is_new and any(map(file_versions.is_placeholder, [path, *below])):
                    files.remove(Path(path))
                    self._remove_copies_around(name)

    def _remove_copies_around(self, name: str) -> None:
        """Removes the new folders around a stray placeholder, which would pass for whole copies."""
        for folder in self._new_folders.intersection(places.parents(name)):
            if folder not in self._timeline and not self._timeline.below(folder):
                files.remove(Path(str(self._history.places.path_of(folder))))

    def _reachable(self, name: str) -> str | None:
        """Returns a tracked file's path if a rewind may change it, and otherwise None.

        The limits keep the author of an untrusted history from running code through it.
        """
        history, path = self._history, self._history.places.path_of(name)
        if path is None or places.real_path(path) != path or not history.is_tracked_place(path):
            return None
        if name in self._markers:
            return None
        if self._is_trusted:
            return path
        changes = self._timeline.changes_of(name)
        roots = [
            ancestor for ancestor in (name, *places.parents(name)) if ancestor in self._changed
        ]
        if any(map(_is_link, changes)):  # A later write could go through it.
            return None
        if history.is_in_model_dir(path):
            return path
        if not roots or name in self._written or name.endswith(_CODE_ENDINGS):
            return None
        return None if "/." in name.removeprefix(roots[0]) else path


def _remove(path: str, found: Version) -> None:
    if found.kind != FOLDER:
        Path(path).unlink(missing_ok=True)
    elif os.path.basename(path) == RUN_FOLDER:  # It is in a copy of a model_dir.
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):  # Another program's files are in it.
            os.rmdir(path)


def _is_link(change: Change) -> bool:
    return change.version is not None and change.version.kind == LINK
