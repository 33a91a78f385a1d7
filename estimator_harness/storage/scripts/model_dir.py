"""A managed script's model_dir: stock Estimator's files, with the run directory inside it.

A checkpoint of the run is published there as `model.ckpt-STEP`, by hard links. Only checkpoints
that were published this way are ever deleted.
"""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from estimator_harness.errors import UsageError
from estimator_harness.storage import files, stock_names, stores
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.layout import Phase
from estimator_harness.storage.migrations.format_1_calls import Format1Calls
from estimator_harness.storage.scripts import journal
from estimator_harness.storage.scripts.journal import JournalStore

RUN_FOLDER = "harness"
_PUBLISHED = "published.json"


@dataclasses.dataclass
class Rotation:
    """A Saver's `max_to_keep` and `keep_checkpoint_every_n_hours`."""

    max_to_keep: int
    keep_every_secs: float
    _since: float = dataclasses.field(default_factory=time.time)

    def keeps_for_good(self, saved_at: float) -> bool:
        if is_due := saved_at > self._since + self.keep_every_secs:
            self._since += self.keep_every_secs
        return is_due


@dataclasses.dataclass
class _Published:
    names: list[str] = dataclasses.field(default_factory=list)
    # A checkpoint that stock would not have saved. It stays until the next one is published.
    temporary: str | None = None
    # The checkpoints being added or removed. Any that `checkpoint` does not list must be deleted.
    changing: list[str] = dataclasses.field(default_factory=list)


def can_be_managed(path: str) -> bool:
    try:
        return bool(path and ModelDir(path))
    except UsageError:
        return False


def has_journal(folder: str) -> bool:
    """Whether a folder has a journal. For a bucket, it looks only at the working copy."""
    return os.path.isdir(os.path.join(folder, RUN_FOLDER, journal.FOLDER)) and can_be_managed(
        folder
    )


def is_in_a_bucket(folder: str) -> bool:
    return not stores.store_of(Path(folder)).is_local


class ModelDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(stores.local_path(path)))
        self.location = stores.location(self.path)
        self.run = RunDirectory(
            self.path / RUN_FOLDER,
            root=self.path,
            phases={_PUBLISHED: Phase.INTENTS, **journal.PHASES},
            history=journal.HISTORY,
        )
        self.journal = JournalStore(self.run, journal.FOLDER)
        self.format_1_calls = Format1Calls(self.run, self.path)
        self._published = self.run.path / _PUBLISHED

    def forget_script(self, *, at_exit: bool = False) -> None:
        """Removes what only the resume of an unfinished script needs."""
        for folder in (self.journal, self.format_1_calls):
            if at_exit and folder.exists():
                folder.remove_at_exit()
            elif folder.exists():
                folder.remove()

    def has_published(self, prefix: str) -> bool:
        return self.name_of(prefix) in self._read().names

    def publish(
        self,
        source: str,
        name: str,
        *,
        listed: Sequence[str],
        rotation: Rotation,
        is_temporary: bool = False,
    ) -> None:
        """Makes the checkpoint at `source` the latest. `listed` are those that came before it."""
        published = self._read()
        dropped = [published.temporary] if published.temporary not in (None, name) else []
        names = [
            earlier for earlier in map(self.name_of, listed) if earlier not in (name, *dropped)
        ]
        names.append(name)
        if rotation.max_to_keep and not is_temporary:
            old, names = names[: -rotation.max_to_keep], names[-rotation.max_to_keep :]
            dropped += [
                old_name for old_name in old if not self._stays(old_name, published, rotation)
            ]
        if name not in published.names:
            self._set_aside(name)
            published.names.append(name)
        published.changing = [name, *map(str, dropped)]
        self._write(published)  # First, so that a kill leaves no file of ours unaccounted for.
        for file in sorted(stock_names.files_of(source), key=lambda path: path.suffix == ".index"):
            ending = file.name.removeprefix(os.path.basename(source))
            files.link_or_copy(file, self.path / f"{name}{ending}")
        stock_names.write_pointer(self.path / "checkpoint", names)
        self._settle(
            dataclasses.replace(published, temporary=name if is_temporary else None), names
        )

    def remove_orphans(self, listed: Sequence[str]) -> None:
        """Removes what a kill has left of a checkpoint that was being published or rotated."""
        for partial in (
            *self.path.glob(".model.ckpt-*.partial"),
            *self.path.glob(".checkpoint.partial"),
        ):
            files.remove(partial)
        if (published := self._read()).changing:
            self._settle(published, [self.name_of(prefix) for prefix in listed])

    def _settle(self, published: _Published, listed: Sequence[str]) -> None:
        dropped = [name for name in published.changing if name not in listed]
        for name in dropped:
            for file in stock_names.files_of(self.path / os.path.basename(name)):
                files.remove(file)
        self.run.flush()  # Deletes them in the bucket before `published.json` stops listing them.
        remaining = [name for name in published.names if name not in dropped]
        self._write(_Published(remaining, published.temporary))
        self.run.flush()

    def write_pointer_override(self, rank: int, latest: str | None, listed: Sequence[str]) -> str:
        """Returns a file that reads as `checkpoint` would, if `latest` were the latest."""
        file = self.run.worker_folder(rank) / "checkpoint"
        file.parent.mkdir(parents=True, exist_ok=True)
        if latest is None:
            file.unlink(missing_ok=True)
        else:
            stock_names.write_pointer(file, [*map(self.name_of, listed)], self.name_of(latest))
        return str(file)

    def keep_temporary(self) -> None:
        """Keeps the temporary checkpoint, since a new call of `train` starts from it."""
        if (published := self._read()).temporary:
            self._write(_Published(published.names))

    def _stays(self, name: str, published: _Published, rotation: Rotation) -> bool:
        index = self.path / f"{name}.index"
        is_ours = name in published.names
        return not is_ours or (index.exists() and rotation.keeps_for_good(index.stat().st_mtime))

    def _set_aside(self, name: str) -> None:
        """Saves another program's checkpoint of this name from being overwritten."""
        for file in stock_names.files_of(self.path / name):
            folder = self.run.path / "replaced"
            folder.mkdir(exist_ok=True)
            file.replace(folder / file.name)

    def name_of(self, prefix: str) -> str:
        """Returns a relative name for a checkpoint in this folder, so that the folder can move."""
        folder, name = os.path.split(os.path.abspath(prefix))
        return name if Path(folder).resolve() == self.path.resolve() else os.path.abspath(prefix)

    def _read(self) -> _Published:
        exists = self._published.exists()
        return _Published(**json.loads(self._published.read_bytes()) if exists else {})

    def _write(self, published: _Published) -> None:
        if published != self._read():
            files.write_json(self._published, dataclasses.asdict(published))
