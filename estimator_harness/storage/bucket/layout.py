"""Which of a folder's files go to its bucket, and in what order.

A store changes one object at a time. The order is such that a kill after any of them leaves what
a kill on a disk could have left.
"""

import dataclasses
import re
from pathlib import Path

from estimator_harness.storage.bucket import claims

# Scratch space, and what other code sends: a checkpoint has its own protocol.
_NOT_MIRRORED = {
    "staging",
    "workers",
    "lock",
    "checkpoint",
    "checkpoints",
    "damaged",
    claims.FOLDER,
}
# The temporary names of `files.replacing`, of an export, of a Saver and of a `checkpoint` file.
_UNFINISHED = re.compile(
    r"\..*\.partial|temp-\d{10,}|(variables|.*\.ckpt.*)_temp\w*|.*\.tempstate\d+"
    r"|.*\.tmp[0-9a-f]{32}"
)
_RECORDS = ("run.json", "search.json")


@dataclasses.dataclass(frozen=True)
class Layout:
    # The folder that is kept in step, and the run or search in it, which is mostly the same.
    root: Path
    run: Path
    # Folders of the run that have writers of their own.
    apart: tuple[str, ...] = ()

    def is_mirrored(self, path: Path) -> bool:
        if not path.is_relative_to(self.root) or is_unfinished(path, self.root):
            return False
        return self._part(path) not in {*_NOT_MIRRORED, *self.apart}

    def is_history(self, file: Path) -> bool:
        """What grows during a run, and is worth seeing before the next checkpoint."""
        is_events = file.name.startswith("events.out.tfevents.")
        is_other = self._part(file) in ("logs", "metrics.jsonl", "run.json")
        is_other |= self._part(file) == "journal" and file.name == "touched.jsonl"
        return self.is_mirrored(file) and (is_events or is_other)

    def turn_to_write(self, file: Path, *, is_new: bool) -> int:
        part = self._part(file)
        if part in _RECORDS:  # The first makes the folder ours, and a later one speaks of the rest.
            return 0 if is_new else 9
        if part == "published.json":  # It accounts for checkpoints.
            return 2
        if part == "journal":
            return _turn_in_journal(file)
        return _turn_of_other(file)

    def turn_to_remove(self, file: Path) -> int:
        """An earlier start's calls go before anything is written, and old checkpoints after."""
        if self._part(file) == "journal" and file.parent.name == "calls":
            return -1
        return 8

    def _part(self, path: Path) -> str | None:
        parts = path.relative_to(self.run).parts if path.is_relative_to(self.run) else ()
        return parts[0] if parts else None


def is_unfinished(path: Path, root: Path) -> bool:
    return any(map(_UNFINISHED.fullmatch, path.relative_to(root).parts))


def is_unfinished_name(name: str) -> bool:
    return any(map(_UNFINISHED.fullmatch, name.split("/")))


def _turn_in_journal(file: Path) -> int:
    """A file is held and noted before it changes, and a call counts once its files are there."""
    if file.parent.name == "calls":
        return 7
    return 1 if file.parent.name == "contents" else 2


def _turn_of_other(file: Path) -> int:
    """The files by which readers know that a checkpoint or an export is there come after it."""
    if file.name == "checkpoint" or file.name.startswith("saved_model.pb"):
        return 5
    return 4 if file.suffix == ".index" else 3
