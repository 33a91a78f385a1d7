"""Which of a folder's files a store keeps, and the order in which it must get them.

A bucket changes one object at a time. The order is such that a kill after any of them leaves what
a kill on a disk could have left. The module that writes a file says which phase it belongs to.
"""

import dataclasses
import enum
import re
from collections.abc import Mapping
from pathlib import Path

# The temporary names of `files.replacing`, of an export, of a Saver and of a `checkpoint` file.
_UNFINISHED = re.compile(
    r"\..*\.partial|temp-\d{10,}|(variables|.*\.ckpt.*)_temp\w*|.*\.tempstate\d+"
    r"|.*\.tmp[0-9a-f]{32}"
)
# The folder in which a store without file locks keeps its leases.
LEASES = "claims"


class Phase(enum.Enum):
    """The phases of a flush, in order. The files of one phase may arrive in any order."""

    # Removes the COMPLETIONS that no longer hold.
    RETRACTIONS = enum.auto()
    # The first record marks the folder as a run's or a search's.
    FIRST_RECORD = enum.auto()
    # Keeps the former contents of files that are about to change.
    BACKUPS = enum.auto()
    # Records which files are about to change or appear.
    INTENTS = enum.auto()
    DATA = enum.auto()
    # TensorFlow takes a checkpoint's index as a sign that its data is there.
    INDEXES = enum.auto()
    # Readers find a checkpoint by the `checkpoint` file, and an export by its graph.
    POINTERS = enum.auto()
    # Says that a piece of work is done, with all of its files.
    COMPLETIONS = enum.auto()
    REMOVALS = enum.auto()
    # The record comes last, since it describes all the other files.
    RECORD = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """Names are relative to `run`. A folder's name stands for all that is in it."""

    # The folder that is stored, and the run or search in it. They are usually the same.
    root: Path
    run: Path
    # What a flush skips: scratch space, and files that other code or other processes store.
    apart: tuple[str, ...] = ()
    # Files that grow during a run, and are also uploaded between checkpoints.
    history: tuple[str, ...] = ()
    # The longest name that matches a file counts. Other files go by TensorFlow's conventions.
    phases: Mapping[str, Phase] = dataclasses.field(default_factory=dict)

    def is_kept(self, path: Path) -> bool:
        if not path.is_relative_to(self.root) or is_unfinished(path, self.root):
            return False
        return set(self._names_of(path)).isdisjoint(self.apart)

    def is_history(self, file: Path) -> bool:
        is_events = file.name.startswith("events.out.tfevents.")
        is_listed = not set(self._names_of(file)).isdisjoint(self.history)
        return self.is_kept(file) and (is_events or is_listed)

    def phase_of_write(self, file: Path, *, is_new: bool) -> Phase:
        phase = self._phase(file)
        return Phase.FIRST_RECORD if phase is Phase.RECORD and is_new else phase

    def phase_of_removal(self, file: Path) -> Phase:
        return Phase.RETRACTIONS if self._phase(file) is Phase.COMPLETIONS else Phase.REMOVALS

    def _phase(self, file: Path) -> Phase:
        for name in self._names_of(file):
            if name in self.phases:
                return self.phases[name]
        if file.name == "checkpoint" or file.name.startswith("saved_model.pb"):
            return Phase.POINTERS
        return Phase.INDEXES if file.suffix == ".index" else Phase.DATA

    def _names_of(self, path: Path) -> list[str]:
        """The path's own name within the run, and then those of the folders around it."""
        parts = path.relative_to(self.run).parts if path.is_relative_to(self.run) else ()
        return ["/".join(parts[:length]) for length in range(len(parts), 0, -1)]


def is_unfinished(path: Path, root: Path) -> bool:
    return any(map(_UNFINISHED.fullmatch, path.relative_to(root).parts))


def is_unfinished_name(name: str) -> bool:
    return any(map(_UNFINISHED.fullmatch, name.split("/")))
