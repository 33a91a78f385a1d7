"""Marks the files as a resume finds them, and lets go of those that another program replaced."""

from collections.abc import Iterable

from estimator_harness.storage.scripts import file_versions
from estimator_harness.storage.scripts.file_history import FileHistory
from estimator_harness.storage.scripts.file_timeline import REMOVAL, Change, Timeline
from estimator_harness.storage.scripts.file_versions import Version


def mark(history: FileHistory, changed: Iterable[str]) -> None:
    """`changed` are the names that this start of the script has changed already."""
    timeline = history.timeline
    own = {affected for name in changed for affected in (name, *timeline.below(name))}
    changes = {}
    if timeline.is_as_found:  # An earlier resume was killed. What it touched is not as found.
        for name, path in list(history.tracked()):
            change = Change(timeline.time, history.current(name, path))
            if name not in own and _is_foreign(timeline, name, path, change):
                timeline.forget(name)
        return
    for name, change in history.find_changes(is_thorough=True).items():
        if name in own:
            continue
        if _is_foreign(timeline, name, str(history.places.path_of(name)), change):
            timeline.forget(name)
        else:
            changes[name] = change
    timeline.add_mark(changes, is_as_found=True)


def _is_foreign(timeline: Timeline, name: str, path: str, change: Change) -> bool:
    touch = timeline.touch_of(name)
    if change.version is None or (touch and touch.how != REMOVAL):
        return False
    known = [earlier.version for earlier in timeline.changes_of(name) if earlier.version]
    found, last = change.version, timeline.last(name).version
    has_grown = last is not None and last.size < found.size and _starts_alike(last, path, found)
    is_known = any(_is_alike(found, version) for version in known)
    return not ((has_grown and not touch) or is_known or file_versions.is_placeholder(path))


def _is_alike(first: Version, second: Version) -> bool:
    fields = ("kind", "size", "checksum", "text")
    return all(getattr(first, name) == getattr(second, name) for name in fields)


def _starts_alike(shorter: Version, path: str, longer: Version) -> bool:
    if shorter.content:
        return shorter.content == longer.content
    with open(path, "rb") as file:
        return file_versions.as_text(file.read(shorter.size)) == shorter.text
