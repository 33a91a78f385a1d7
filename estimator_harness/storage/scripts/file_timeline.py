"""The version of each changed file at each *mark*, a moment that a resume may go back to.

    marks/7.json    what changed between marks 6 and 7
    touched.jsonl   what has been touched since the last mark. A line is written before the change.

Files are known by their names in `places`. Time 0 is before the first mark.
"""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from estimator_harness.storage import files
from estimator_harness.storage.scripts import places
from estimator_harness.storage.scripts.file_versions import Version

# How a change was made. WRITE is a direct write by the script or a hook, as opposed to a copy.
WRITE, PUBLISH, REMOVAL, OTHER = "write", "publish", "removal", "other"
# The name that a child process touches, since it may change any file.
EVERYTHING = "*"


@dataclasses.dataclass(frozen=True)
class Change:
    time: int
    # None if there is no such file.
    version: Version | None
    how: str = OTHER
    is_in_call: bool = False
    is_append: bool = False


@dataclasses.dataclass(frozen=True)
class Touch:
    how: str
    is_in_call: bool
    # Whether new files below it count as touched too.
    is_tree: bool = False
    # The untracked names that were below it before, and that stay untracked.
    others: Sequence[str] = ()
    is_append: bool = False


class Timeline:
    def __init__(self, folder: Path) -> None:
        """Raises ValueError if its files are damaged."""
        self._marks, self._log = folder / "marks", folder / "touched.jsonl"
        self.time = 0
        # Whether the last mark shows the files as a resume found them, and none has caught up.
        self.is_as_found = False
        self.touched: dict[str, Touch] = {}
        # The contents that the script has read, which it will read again in a replay.
        self.pinned: set[str] = set()
        self.has_lost_pins = False
        # What a resume has removed because the script is about to make it again.
        self.taken_back: dict[str, Version] = {}
        self._order: dict[str, int] = {}
        self._numbers = itertools.count()
        self._changes: dict[str, list[Change]] = {}
        self._children: dict[str, set[str]] = collections.defaultdict(set)
        self._new: dict[str, Any] = {"first": {}, "pinned": [], "forgotten": []}
        try:
            self._load()
        except (LookupError, TypeError) as error:
            raise ValueError(error) from None

    def __contains__(self, name: str) -> bool:
        return name in self._changes

    def names(self) -> list[str]:
        return sorted(self._changes)

    def recent_names(self, since: int) -> list[str]:
        """Returns the tracked names, except those gone by the mark `since` and untouched since."""
        last = ((name, changes[-1]) for name, changes in self._changes.items())
        has_tree = any(touch.is_tree and touch.how != PUBLISH for touch in self.touched.values())
        kept = (n for n, c in last if c.version or c.time > since or has_tree or n in self.touched)
        return sorted(kept)

    def below(self, name: str, *, is_deep: bool = True) -> list[str]:
        """The names in a folder. Each comes before those below it."""
        found = []
        for child in sorted(self._children.get(name, ())):
            found += [child] if child in self._changes else []
            found += self.below(child) if is_deep else []
        return found

    def changes_of(self, name: str) -> list[Change]:
        return self._changes.get(name, [])

    def at(self, name: str, time: int) -> Change:
        changes = self._changes[name]
        return changes[bisect.bisect_right(changes, time, key=lambda change: change.time) - 1]

    def last(self, name: str) -> Change:
        return self._changes[name][-1]

    def track(self, name: str, first: Version | None) -> None:
        """Starts tracking a file. `first` is its version until now."""
        self._changes[name] = [Change(0, first)]
        self._new["first"][name] = _as_json(first)
        while "/" in name:
            parent = name.rpartition("/")[0]
            self._children[parent].add(name)
            name = parent

    def forget(self, name: str) -> None:
        del self._changes[name]
        self._new["first"].pop(name, None)
        self._new["forgotten"].append(name)

    def pin(self, content: str) -> None:
        if content and content not in self.pinned:
            self.pinned.add(content)
            self._new["pinned"].append(content)

    def touch_of(self, name: str) -> Touch | None:
        """Returns the latest touch of a file, or of a folder around it, since the last mark."""
        around = (
            folder for folder in (*places.parents(name), EVERYTHING) if folder in self.touched
        )
        names = [folder for folder in around if self.touched[folder].is_tree]
        names += [name] if name in self.touched else []
        return self.touched[max(names, key=self._order.__getitem__)] if names else None

    def _set_touch(self, name: str, touch: Touch) -> None:
        self.touched.pop(name, None)
        self.touched[name], self._order[name] = touch, next(self._numbers)

    def note_touch(self, name: str, touch: Touch, new_names: Iterable[str] = ()) -> None:
        """Logs a touch. `new_names` are the files whose tracking began with it."""
        first = {new_name: self._new["first"][new_name] for new_name in new_names}
        if former := self.touched.get(name):
            is_tree = touch.is_tree or former.is_tree
            others = former.others if former.is_tree else touch.others
            touch = dataclasses.replace(touch, is_tree=is_tree, others=others)
        if first or touch != former or name != next(reversed(self.touched)):
            self._set_touch(name, touch)
            line = {"after": self.time, "name": name, "touch": vars(touch), "first": first}
            with self._log.open("a") as log:
                log.write(json.dumps(line) + "\n")

    def add_mark(self, changes: dict[str, Change], *, is_as_found: bool = False) -> int:
        """Writes the next mark, and returns its time. The changes must already have that time."""
        self.time, self.is_as_found = self.time + 1, is_as_found
        mark = {
            **self._new,
            "is_as_found": is_as_found,
            "has_lost_pins": self.has_lost_pins,
            "taken_back": {name: vars(version) for name, version in self.taken_back.items()},
            "changes": {
                name: [_as_json(change.version), change.how, change.is_in_call, change.is_append]
                for name, change in changes.items()
            },
        }
        self._marks.mkdir(exist_ok=True)
        files.write_text(self._marks / f"{self.time}.json", json.dumps(mark))
        for name, change in changes.items():
            self._changes[name].append(change)
        self._new, self.touched = {"first": {}, "pinned": [], "forgotten": []}, {}
        self._log.unlink(missing_ok=True)
        return self.time

    def _load(self) -> None:
        while (file := self._marks / f"{self.time + 1}.json").exists():
            mark, self.time = json.loads(file.read_bytes()), self.time + 1
            for name in mark["forgotten"]:
                self._changes.pop(name, None)
            for name, first in mark["first"].items():
                self.track(name, _from_json(first))
            for name, (version, *fields) in mark["changes"].items():
                self._changes[name].append(Change(self.time, _from_json(version), *fields))
            self.taken_back = {
                name: Version(**values) for name, values in mark["taken_back"].items()
            }
            self.pinned.update(mark["pinned"])
            self.is_as_found, self.has_lost_pins = mark["is_as_found"], mark["has_lost_pins"]
        self._new["first"] = {}
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):  # A kill has torn it.
                self._load_touch(json.loads(line))

    def _load_touch(self, line: dict[str, Any]) -> None:
        if line["after"] == self.time:
            self._set_touch(line["name"], Touch(**line["touch"]))
            for name, first in line["first"].items():
                self.track(name, _from_json(first))


def _as_json(version: Version | None) -> dict[str, Any] | None:
    return vars(version) if version else None


def _from_json(values: dict[str, Any] | None) -> Version | None:
    return Version(**values) if values else None
