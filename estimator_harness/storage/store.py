"""What the harness needs from a place that keeps files. `disk/` and `bucket/` implement it.

    store, path = stores.resolve("s3://bucket/run")
    store.fetch(path / "run.json").read_bytes()
    with store.lock(layout).held():
        ...                           # write to local paths; leaving the block stores them

TensorFlow, hooks and exporters need real files, so a store hands out local paths. On a disk they
are the files themselves, and for a bucket they lie in this process's working copy.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from estimator_harness.cluster import jobs
from estimator_harness.errors import UsageError
from estimator_harness.storage.layout import Layout

if TYPE_CHECKING:
    from estimator_harness.storage.checkpoints import CheckpointStore

Selection = Callable[[Path], bool]


def everything(_: Path) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class FencingToken:
    """Shows that a process writes on behalf of a lock's holder, who hands it to its workers."""

    number: int
    # Distinguishes this holder from another that tried to take the same number.
    nonce: str


class FolderLock(Protocol):
    """Lets one job at a time write to a run's or a search's folder."""

    def held(self) -> contextlib.AbstractContextManager[object]:
        """Raises UsageError if another job has the folder. Leaving the block flushes it."""

    def is_held(self) -> bool:
        """Whether any process holds the lock."""

    @property
    def token(self) -> FencingToken | None:
        """The token under which this process writes, if the store needs one."""

    def shared(self, token: FencingToken | None) -> contextlib.AbstractContextManager[object]:
        """Lets a worker write while its launcher or rank 0 holds the lock."""

    def work_as(self, rank: int) -> None:
        """Takes over the files that this rank writes. Call it before the first write."""

    def flush(self) -> None:
        """Stores what this process has written in the folder, in the order of its layout."""


class Store(Protocol):
    # Whether a path is the file itself, and not a copy of it.
    is_local: bool

    def location(self, path: Path) -> str:
        """The name by which people and other processes know a path."""

    def names_in(self, folder: Path) -> set[str]:
        """Empty if there is no such folder."""

    def is_file(self, path: Path) -> bool:
        """Whether something other than a folder is there."""

    def glob(self, pattern: Path) -> list[Path]:
        """The files that match a pattern."""

    def fetch(
        self, path: Path, selects: Selection = everything, *, keeps_changes: bool = True
    ) -> Path:
        """Brings a file or a folder up to date for reading, and returns its path.

        With `keeps_changes`, a file that this process has changed or removed is left so.
        """

    def evict(self, path: Path) -> None:
        """Frees the room that `fetch` has taken."""

    def upload(self, path: Path) -> None:
        """Stores a file or a folder that needs no lock, such as a report or an export."""

    def remove(self, path: Path) -> None:
        """Removes a file or a folder, if it is there."""

    def lock(self, layout: Layout) -> FolderLock: ...

    def checkpoints(self, run_path: Path, lock: FolderLock) -> "CheckpointStore": ...

    def offering_secret(self, file: Path, secret: bytes) -> contextlib.AbstractContextManager[None]:
        """Lets the job's other tasks read a file during the block, and leaves nothing behind."""

    def read_secret(self, file: Path) -> bytes:
        """Empty if the file is not there, or not yet."""

    def assume_reachable(self) -> None:
        """Notes that the job has reached the store, so that no answer counts as an outage."""


def in_use(folder: str, holder: str) -> UsageError:
    """The error of a lock that another job holds."""
    return UsageError(
        f"{folder} is in use by {holder or 'another process'}. Wait for it or stop it, or choose "
        f"another run directory.{jobs.advice_for_a_taken_directory()}"
    )
