"""Where things are in a run directory, and who may write to it."""

import abc
import contextlib
import fnmatch
import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from estimator_harness import scratch
from estimator_harness.cluster.collective import Collective
from estimator_harness.config import recorded, seeds, text
from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError, RunError, UsageError
from estimator_harness.storage import (
    files,
    job_secret,
    migrations,
    private_files,
    saved_models,
    stores,
)
from estimator_harness.storage import record as records
from estimator_harness.storage.disk.store import LOCK_FILE
from estimator_harness.storage.layout import LEASES, Layout, Phase
from estimator_harness.storage.metrics import MetricsFile
from estimator_harness.storage.record import ModelRecord, RunRecord
from estimator_harness.storage.store import FencingToken

_OPENED_CHECKPOINTS = "initial_checkpoints.json"
_LAYOUTS = "columns.json"
_NAN_BATCH = "nan_batch.npz"
# A flush skips these: scratch space, locks, and checkpoints, which have their own protocol.
_NOT_FLUSHED = ("staging", "workers", "checkpoint", "checkpoints", "damaged", LOCK_FILE, LEASES)
_SHARE_IT = "Give all of them one folder on a shared disk, or a bucket's URL."


class OwnedDirectory(abc.ABC):
    """What the directories of a run and of a search have in common."""

    record_name: str
    kind: str
    # The files that are replaced whole, as patterns.
    _replaced: tuple[str, ...]
    # The subfolders that other processes write.
    _apart: tuple[str, ...] = ()

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        root: Path | None = None,
        phases: Mapping[str, Phase] | None = None,
        history: Sequence[str] = (),
    ) -> None:
        """Locates the directory, and reads nothing yet.

        `root` is an enclosing folder whose files belong to the run too, such as a script's
        model_dir.

        `phases` and `history` add other code's files to its `Layout`.
        """
        name = os.fspath(path)
        if not name:
            raise UsageError("The run directory's name is empty. Give it a folder.")
        self.store, path = stores.resolve(name)
        self.path = Path(os.path.abspath(path))
        # What people and other processes know it by: for a bucket, `path` is a working copy.
        self.location = self.store.location(self.path)
        if wildcard := re.search(r"[*?[\\]", str(self.path)):
            raise UsageError(
                f"The run directory {self.location} has a '{wildcard[0]}' in its path, which "
                "TensorFlow would take for a wildcard. Choose a path without one."
            )
        self._record = self.path / self.record_name
        self._config = self.path / "config.yaml"
        self._seed = self.path / "seed.yaml"
        self._layout = Layout(
            root=root or self.path,
            run=self.path,
            apart=(*_NOT_FLUSHED, *self._apart),
            history=("logs", "metrics.jsonl", RunDirectory.record_name, *history),
            phases={self.record_name: Phase.RECORD, **(phases or {})},
        )
        self._lock = self.store.lock(self._layout)

    @abc.abstractmethod
    def find_record(self) -> object | None: ...

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def open_log(self, name: str) -> IO[bytes]:
        """Opens a log for appending."""
        self.log(name).parent.mkdir(parents=True, exist_ok=True)
        return self.log(name).open("ab")

    def read_config(self) -> Config:
        """Its seed is `seeds.UNKNOWN` if it was drawn and this user can't read it."""
        if not self._has_config():  # The job was killed between its record and its config.
            return Config()
        config = recorded.read(self._config)
        if config.seed != seeds.UNKNOWN:
            return config
        with contextlib.suppress(HarnessError):  # The bucket may deny access to this one object.
            self.store.fetch(self._seed)
        return config.replace(seed=recorded.read_drawn_seed(self._seed) or seeds.UNKNOWN)

    def read_seed(self) -> int | None:
        """The seed that a resume must keep, or None if none is recorded yet."""
        if not self._has_config():
            return None
        seed = self.read_config().seed
        if seed == seeds.UNKNOWN:
            raise UsageError(
                f"The {self.kind}'s seed is in {self.store.location(self._seed)}, which is "
                "missing, damaged or readable by its owner alone. Resume as that user, restore the "
                "file, or start over in another run directory; warm_start can bring the weights."
            )
        return seed

    def _has_config(self) -> bool:
        return self.store.fetch(self._config).exists() or self._has_work()

    def _has_work(self) -> bool:
        return not self.store.names_in(self.path).isdisjoint(("checkpoints", "trials"))

    def write_config(self, config: Config) -> None:
        """A drawn seed goes first, to a file of its own that only its owner can read."""
        assert config.seed != seeds.UNKNOWN
        is_drawn = seeds.is_drawn(config.seed)
        if is_drawn and recorded.read_drawn_seed(self._seed) != config.seed:
            private_files.replace(self._seed, f"seed: {config.seed}\n".encode())
            self.flush()
        files.write_text(self._config, text.dump(config.to_public_mapping()))
        if not is_drawn:  # An earlier start, which saved nothing, may have drawn one.
            self._seed.unlink(missing_ok=True)

    def is_in_use(self) -> bool:
        return self._lock.is_held()

    def check_is_ours_or_empty(self) -> None:
        if self.store.is_file(self.path):
            raise UsageError(f"The run directory {self.location} is a file. Choose a folder.")
        if self.find_record() is not None:
            return
        # What a run leaves if it is killed before its first write, and what a new disk holds.
        harmless = {LOCK_FILE, files.partial_path(self._record).name, "lost+found"}
        names = self.store.names_in(self.path)
        harmless |= {LEASES, *fnmatch.filter(names, f"{job_secret.PREFIX}*")}
        logs = self.store.names_in(self.path / "logs") if "logs" in names else ()
        if names & {LOCK_FILE, LEASES} and fnmatch.filter(logs, "worker-*.log"):
            harmless.add("logs")  # Workers log from their start.
        others = sorted(names - harmless)
        if others:
            hint = " To start from its weights, set warm_start or continue_from."
            hint = hint if "checkpoint" in others else ""
            for kind, command in (("run", "train"), ("search", "search")):
                if f"{kind}.json" in others:
                    raise UsageError(
                        f"{self.location} holds a {kind}, and `{command}` resumes it. For a "
                        f"{self.kind}, choose a new or empty folder.{hint}"
                    )
            raise UsageError(
                f"{self.location} is not empty (it holds {others[0]}) and is not a {self.kind} "
                f"directory, so it is left alone. Choose a new or empty folder.{hint}"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder if need be, and keeps other processes out of it."""
        self.check_is_ours_or_empty()
        with contextlib.ExitStack() as stack:
            try:
                with files.explaining_full_disk(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(self._lock.held())
            except OSError as error:
                raise UsageError(
                    f"Can't write to the run directory {self.location}: {error.strerror}. "
                    "Choose another."
                ) from None
            self._remove_leftovers()  # An export fails on a leftover of the same second.
            stack.callback(self._remove_leftovers)
            yield

    @property
    def token(self) -> FencingToken | None:
        """Lets other processes write under this one's lock."""
        return self._lock.token

    def writing_for(self, token: FencingToken | None) -> contextlib.AbstractContextManager[object]:
        """Lets a worker write while its launcher or rank 0 holds the lock."""
        return self._lock.shared(token)

    def work_as(self, rank: int) -> None:
        """Call it before a worker's first write, which may append to an already stored file."""
        self._lock.work_as(rank)

    def flush(self) -> None:
        """Stores what this process has written. Records, commits and unlocking do it too."""
        self._lock.flush()

    def fetch_all(self, *, keeps_changes: bool = True) -> None:
        """Brings all files but the checkpoints up to date."""
        layout, pointer = self._layout, self._layout.root / "checkpoint"

        def is_other(file: Path) -> bool:
            return file != pointer and layout.is_kept(file)

        # The `checkpoint` file comes first, since the files that it names were stored before it.
        self.store.fetch(pointer, layout.is_kept, keeps_changes=keeps_changes)
        self.store.fetch(layout.root, is_other, keeps_changes=keeps_changes)

    def clear_staging(self) -> None:
        """Removes what is left of an unfinished checkpoint. A search has none of its own."""
        files.remove(self.path / "staging")

    def _remove_leftovers(self) -> None:
        """Removes what killed processes have left: earlier ones, and this job's own."""
        scratch.remove_abandoned()
        for name in self._replaced:
            for path in self.path.glob(str(files.partial_path(Path(name)))):
                files.remove(path)


class RunDirectory(OwnedDirectory):
    record_name = "run.json"
    kind = "run"
    _replaced = (
        *(record_name, "config.yaml", "seed.yaml", "checkpoint", _OPENED_CHECKPOINTS),
        *("checkpoints/*/manifest.json", "workers/*/checkpoint", _LAYOUTS, _NAN_BATCH),
    )

    def __init__(self, path: str | os.PathLike[str], **layout: Any) -> None:
        super().__init__(path, **layout)
        self.checkpoints = self.store.checkpoints(self.path, self._lock)
        self.metrics = MetricsFile(self.store, self.path / "metrics.jsonl")
        self.exports = self.path / "exports"

    def _remove_leftovers(self) -> None:
        super()._remove_leftovers()
        saved_models.remove_unfinished(self.exports.rglob("temp-*"))

    def worker_log(self, rank: int) -> Path:
        return self.log(f"worker-{rank}")

    def open_worker_log(self, rank: int) -> IO[bytes]:
        return self.open_log(f"worker-{rank}")

    def worker_folder(self, rank: int) -> Path:
        """A worker's scratch folder, which holds nothing that a resume needs."""
        return self.path / "workers" / str(rank)

    def model_dir(self, rank: int) -> Path:
        """The Estimator's model_dir. Each worker has its own, so that their hooks don't collide."""
        return self.worker_folder(rank) if rank else self.path

    def secret_store(self) -> job_secret.SecretFiles:
        return job_secret.SecretFiles([self.path], _SHARE_IT)

    def check_is_shared(self, collective: Collective) -> None:
        """Raises unless all workers see this folder. Every worker must call it.

        Without a shared folder, checkpoints would lack the other workers' files.
        """
        if not self.store.is_local or collective.size == 1:
            return
        name = collective.broadcast_object("token", f"seen-{secrets.token_hex(8)}")
        token = self.path / "workers" / name
        if collective.rank == 0:
            token.parent.mkdir(exist_ok=True)
            token.touch()
        collective.barrier("token is written")
        deadline = time.monotonic() + job_secret.SHARING_SECS
        while (
            not (is_seen := name in self.store.names_in(token.parent))
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        everyone = collective.all_gather_object("token is seen", is_seen)
        if collective.rank == 0:
            token.unlink()
        if not all(everyone):
            raise UsageError(
                f"Worker {everyone.index(False)} does not see the files of worker 0 in "
                f"{self.location}. {_SHARE_IT}"
            )

    def prepare_model_dir(self, rank: int, step: int | None) -> None:
        """Makes `step`, or none, the checkpoint that Estimator finds in a worker's model_dir."""
        self.model_dir(rank).mkdir(parents=True, exist_ok=True)
        self.checkpoints.point_at(step, self.model_dir(rank))

    def find_record(self) -> RunRecord | None:
        def build(values: dict[str, Any], version: int) -> RunRecord:
            values = migrations.run_record(values, version, self.read_config)
            return RunRecord(**{**values, "model": ModelRecord(**values["model"])})

        return records.read_versioned(self.store, self._record, records.FORMAT, build)

    def recorded_engine(self) -> str | None:
        """The engine that a resume should keep."""
        record = self.find_record()
        return record.engine if record and self._has_work() else None

    def read_record(self) -> RunRecord:
        record = self.find_record()
        if record is None:
            cause = "it has no run.json of ours" if self._exists() else "it does not exist"
            raise UsageError(
                f"{self.location} is not a run directory: {cause}. "
                "Name the folder that `train` wrote."
            )
        return record

    def _exists(self) -> bool:
        return self.path.exists() if self.store.is_local else bool(self.store.names_in(self.path))

    def write_record(self, record: RunRecord, *, may_wait: bool = False) -> None:
        """Writes run.json. With `may_wait`, a bucket gets it later, in the background."""
        records.write_versioned(self._record, records.FORMAT, record)
        if not may_wait:
            self.flush()

    def read_opened_checkpoints(self) -> dict[str, Any]:
        """What was in the checkpoints that the model starts from, which may be gone by now."""
        path = self.store.fetch(self.path / _OPENED_CHECKPOINTS)
        return json.loads(path.read_bytes()) if path.exists() else {}

    def write_opened_checkpoints(self, listings: dict[str, Any]) -> None:
        if listings:
            files.write_json(self.path / _OPENED_CHECKPOINTS, listings)

    def read_layouts(self) -> dict[str, Any] | None:
        """What the rows of the model's variables stand for, if the run has recorded that."""
        path = self.store.fetch(self.path / _LAYOUTS)
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else None
        except ValueError:
            raise RunError(
                f"{self.store.location(path)} is damaged. Restore it from a backup, or delete it "
                "if no vocabulary has changed."
            ) from None

    def write_layouts(self, layouts: dict[str, Any]) -> None:
        files.write_text(self.path / _LAYOUTS, json.dumps(layouts) + "\n")

    def write_nan_batch(self, batch: Mapping[str, Any]) -> str:
        """Returns the file's location. Text is stored as bytes, so that no pickle is needed."""
        import numpy as np

        arrays = {name: np.asarray(value) for name, value in batch.items()}
        plain: Any = {name: a.astype("S") if a.dtype == object else a for name, a in arrays.items()}
        with files.replacing(self.path / _NAN_BATCH) as file:
            np.savez(file, **plain)
        return self.store.location(self.path / _NAN_BATCH)

    def step_to_resume(self) -> int | None:
        """The newest valid checkpoint's step, or None if the run has never saved."""
        record = self.find_record()
        has_saved = record is not None and record.has_saved
        step = self.checkpoints.latest_valid(is_expected=has_saved)
        if step is None and has_saved:
            raise RunError(
                f"The run in {self.location} has saved checkpoints, but they are gone. Restore one "
                "from a backup, or start over in another run directory."
            )
        return step
