"""The one protocol for all that must survive a restart, besides the model's variables."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Protocol

from estimator_harness.runs.checkpoints import VARIABLES


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """One checkpoint, as one worker sees it."""

    root: Path
    rank: int

    def harness_files(self, rank: int | None = None) -> Path:
        return self.root / "state" / str(self.rank if rank is None else rank)

    def saved_files(self) -> Path:
        """This worker's, or the last one's if the run had fewer workers then."""
        return self.harness_files(min(self.rank, self.saved_workers - 1))

    @property
    def prefix(self) -> str:
        return str(self.root / VARIABLES)

    @property
    def hook_files(self) -> Path:
        return self.root / "workers" / str(self.rank) if self.rank else self.root

    @property
    def saved_workers(self) -> int:
        return len(os.listdir(self.root / "state"))


class Resumable(Protocol):
    """Every worker calls both methods, in the same order of parts."""

    def save(self, session: Any, folder: CheckpointFolder) -> None: ...

    def restore(self, session: Any, folder: CheckpointFolder) -> None: ...
