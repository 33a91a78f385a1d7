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
# The temporary names of `files.replacing`, of an export, and of a Saver.
_UNFINISHED = re.compile(
    r"\..*\.partial|temp-\d{10,}|(variables|.*\.ckpt.*)_temp\w*|.*\.tempstate\d+"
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
        return self.is_mirrored(file) and (is_events or is_other)

    def turn_to_write(self, file: Path, *, is_new: bool) -> int:
        part = self._part(file)
        if part in _RECORDS:  # The first makes the folder ours, and a later one speaks of the rest.
            return 0 if is_new else 9
        if part == "published.json" or file.name == "own_saver":  # They account for checkpoints.
            return 2
        if part == "calls":  # A script's call counts as finished once its entry is there.
            return 7 if file.suffix == ".call" else 6
        return _turn_of_other(file)

    def turn_to_remove(self, file: Path) -> int:
        """An earlier start's calls go before anything is written, and old checkpoints after."""
        if self._part(file) == "calls":
            return -1 if file.name == "command.json" else 1
        return 8

    def _part(self, path: Path) -> str | None:
        parts = path.relative_to(self.run).parts if path.is_relative_to(self.run) else ()
        return parts[0] if parts else None


def is_unfinished(path: Path, root: Path) -> bool:
    return any(map(_UNFINISHED.fullmatch, path.relative_to(root).parts))


def _turn_of_other(file: Path) -> int:
    """The files by which readers know that a checkpoint or an export is there come after it."""
    if file.name == "checkpoint" or file.name.startswith("saved_model.pb"):
        return 5
    return 4 if file.suffix == ".index" else 3
