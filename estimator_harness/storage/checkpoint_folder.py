"""One checkpoint's folder, as one worker writes and reads it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Protocol

from estimator_harness.compat.tf_types import Session
from estimator_harness.storage import private_files

VARIABLES = "model.ckpt"


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    root: Path
    rank: int

    @property
    def prefix(self) -> str:
        """The checkpoint prefix of the model's variables."""
        return str(self.root / VARIABLES)

    @property
    def saved_workers(self) -> int:
        return len(os.listdir(self.root / "state"))

    def create(self) -> None:
        self._state(self.rank).mkdir(parents=True)

    def write(self, name: str, data: bytes) -> None:
        (self._state(self.rank) / name).write_bytes(data)

    def write_secret(self, name: str, data: bytes) -> None:
        """Writes a file that only the run's owner may read."""
        private_files.create(self._state(self.rank) / name, data)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2).encode() + b"\n")

    def read(self, name: str) -> bytes:
        """Reads this worker's file, or the last worker's if the run had fewer then."""
        return (self._state(min(self.rank, self.saved_workers - 1)) / name).read_bytes()

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns an empty dict if the file was not written."""
        try:
            return json.loads(self.read(name))
        except FileNotFoundError:
            return {}

    def saver_prefix(self, name: str, rank: int | None = None) -> str:
        """Where a Saver puts variables that the model's own checkpoint lacks."""
        return str(self._state(self.rank if rank is None else rank) / name)

    def has_saver_files(self, name: str, rank: int | None = None) -> bool:
        return os.path.exists(f"{self.saver_prefix(name, rank)}.index")

    def folder_for_hooks(self) -> str:
        """Where this worker's hooks write."""
        self._hook_files.mkdir(parents=True, exist_ok=True)
        return str(self._hook_files)

    def folder_of_hooks(self) -> str:
        """Where this worker's hooks read. One that is new, or wrote nothing, gets rank 0's."""
        has_own = self._hook_files.is_dir() and any(self._hook_files.iterdir())
        return str(self._hook_files if has_own else self.root)

    @property
    def _hook_files(self) -> Path:
        return self.root / "workers" / str(self.rank) if self.rank else self.root

    def _state(self, rank: int) -> Path:
        return self.root / "state" / str(rank)


class Resumable(Protocol):
    """State besides the model's variables. All workers call both methods, in the same order."""

    def save(self, session: Session, folder: CheckpointFolder) -> None: ...

    def restore(self, session: Session, folder: CheckpointFolder) -> None: ...
