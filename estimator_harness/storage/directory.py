"""Where things are in a run directory, and who may write to it."""

import abc
import contextlib
import fnmatch
import functools
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from estimator_harness import scratch
from estimator_harness.cluster.collective import Collective
from estimator_harness.config import recorded, seeds, text
from estimator_harness.config.schema import Config
from estimator_harness.errors import HarnessError, RunError, UsageError
from estimator_harness.storage import files, job_secret, lock, private_files, saved_models
from estimator_harness.storage import record as records
from estimator_harness.storage.bucket import claims, mirror, writer
from estimator_harness.storage.bucket.checkpoints import BucketCheckpoints
from estimator_harness.storage.bucket.claims import Claims, Fence, Ticket
from estimator_harness.storage.bucket.layout import Layout
from estimator_harness.storage.bucket.writer import Writer
from estimator_harness.storage.checkpoints import CheckpointStore
from estimator_harness.storage.metrics import MetricsFile
from estimator_harness.storage.record import ModelRecord, RunRecord

_OPENED_CHECKPOINTS = "initial_checkpoints.json"
_SHARE_IT = "Give all of them one folder on a shared disk, or a bucket's URL."


class OwnedDirectory(abc.ABC):
    """What the directories of a run and of a search have in common."""

    record_name: str
    kind: str
    # The files that are replaced whole, as patterns.
    _replaced: tuple[str, ...]
    # Its folders that other processes write.
    _apart: tuple[str, ...] = ()

    def __init__(self, path: str | os.PathLike[str], root: Path | None = None) -> None:
        """`root` is a folder around it whose files belong to it too, as a script's model_dir."""
        name = os.fspath(path)
        if not name:
            raise UsageError("The run directory's name is empty. Give it a folder.")
        self.path = Path(os.path.abspath(mirror.local_path(name)))
        # What people and other processes know it by: for a bucket, `path` is a working copy.
        self.location = mirror.location(self.path)
        if wildcard := re.search(r"[*?[\\]", str(self.path)):
            raise UsageError(
                f"The run directory {self.location} has a '{wildcard[0]}' in its path, which "
                "TensorFlow would take for a wildcard. Choose a path without one."
            )
        self._record = self.path / self.record_name
        self._config = self.path / "config.yaml"
        self._seed = self.path / "seed.yaml"
        self._lock = self.path / "lock"
        self._mirror = bucket = mirror.mirror_of(self.path)
        self._claims = Claims(bucket.client, bucket.key(self.path)) if bucket else None
        self._layout = Layout(root or self.path, self.path, self._apart)

    @abc.abstractmethod
    def find_record(self) -> object | None: ...

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def open_log(self, name: str) -> IO[bytes]:
        """For appending."""
        self.log(name).parent.mkdir(parents=True, exist_ok=True)
        return self.log(name).open("ab")

    def read_config(self) -> Config:
        """Its seed is `seeds.UNKNOWN` if it was drawn and this user can't read it."""
        if not self._has_config():  # The job was killed between its record and its config.
            return Config()
        config = recorded.read(self._config)
        if config.seed != seeds.UNKNOWN:
            return config
        with contextlib.suppress(HarnessError):  # A bucket may keep this one object from us.
            mirror.refresh(self._seed)
        return config.replace(seed=recorded.read_drawn_seed(self._seed) or seeds.UNKNOWN)

    def read_seed(self) -> int | None:
        """The seed that a resume must keep, or None if none is recorded yet."""
        if not self._has_config():
            return None
        seed = self.read_config().seed
        if seed == seeds.UNKNOWN:
            raise UsageError(
                f"The {self.kind}'s seed is in {mirror.location(self._seed)}, which is missing, "
                "damaged or readable by its owner alone. Resume as that user, restore the file, "
                "or start over in another run directory; warm_start can bring the weights."
            )
        return seed

    def _has_config(self) -> bool:
        mirror.refresh(self._config)
        return self._config.exists() or self._has_work()

    def _has_work(self) -> bool:
        return not mirror.names_in(self.path).isdisjoint(("checkpoints", "trials"))

    def write_config(self, config: Config) -> None:
        """A drawn seed goes first, to a file of its own that only its owner can read."""
        assert config.seed != seeds.UNKNOWN
        is_drawn = seeds.is_drawn(config.seed)
        if is_drawn and recorded.read_drawn_seed(self._seed) != config.seed:
            private_files.replace(self._seed, f"seed: {config.seed}\n".encode())
            writer.upload_changes(self.path)
        files.write_text(self._config, text.dump(config.to_public_mapping()))
        if not is_drawn:  # An earlier start, which saved nothing, may have drawn one.
            self._seed.unlink(missing_ok=True)

    def is_in_use(self) -> bool:
        return self._claims.is_held() if self._claims else lock.is_held(self._lock)

    def check_is_ours_or_empty(self) -> None:
        if (self.path.exists() and not self.path.is_dir()) or mirror.is_object(self.path):
            raise UsageError(f"The run directory {self.location} is a file. Choose a folder.")
        if self.find_record() is not None:
            return
        # What a run leaves if it is killed before its first write, and what a new disk holds.
        harmless = {self._lock.name, files.partial_path(self._record).name, "lost+found"}
        names = mirror.names_in(self.path)
        harmless |= {claims.FOLDER, *fnmatch.filter(names, f"{job_secret.PREFIX}*")}
        logs = mirror.names_in(self.path / "logs") if "logs" in names else ()
        if names & {self._lock.name, claims.FOLDER} and fnmatch.filter(logs, "worker-*.log"):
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
    def claim(self) -> Iterator[None]:
        """Creates the folder if need be, and keeps other processes out of it."""
        self.check_is_ours_or_empty()
        with contextlib.ExitStack() as stack:
            try:
                with files.explaining_full_disk(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    if self._claims:
                        fence = stack.enter_context(self._claims.holding())
                        stack.enter_context(Writer(self._layout, fence))
                    else:
                        stack.enter_context(lock.hold(self._lock))
            except OSError as error:
                raise UsageError(
                    f"Can't write to the run directory {self.location}: {error.strerror}. "
                    "Choose another."
                ) from None
            stack.callback(self._remove_leftovers)
            yield

    @property
    def ticket(self) -> Ticket | None:
        """What lets other processes write for this one's claim. A disk needs none."""
        own = writer.writer_of(self.path)
        return own.fence.ticket if own else None

    def writing_for(self, ticket: Ticket | None) -> contextlib.AbstractContextManager[object]:
        """For a worker, while its launcher or rank 0 holds the claim."""
        if self._claims is None or ticket is None or ticket == self.ticket:
            return contextlib.nullcontext()
        return Writer(self._layout, Fence(self._claims, ticket))

    def work_as(self, rank: int) -> None:
        """Before a worker's first write, which in a bucket needs the files that it adds to."""
        if own := writer.writer_of(self.path):
            own.work_as(rank)

    def refresh_all(self, *, keeps_changes: bool = True) -> None:
        """All but the checkpoints."""
        if self._mirror:
            layout, pointer = self._layout, self._layout.root / "checkpoint"
            # That file first, since what it names was uploaded before it.
            refresh = functools.partial(self._mirror.refresh, keeps_changes=keeps_changes)
            refresh(pointer, layout.is_mirrored)
            refresh(layout.root, lambda file: file != pointer and layout.is_mirrored(file))

    def _remove_leftovers(self) -> None:
        """What killed processes have left: earlier ones, and this job's workers and trials."""
        scratch.remove_abandoned()
        for name in self._replaced:
            for path in self.path.glob(str(files.partial_path(Path(name)))):
                files.remove(path)


class RunDirectory(OwnedDirectory):
    record_name = "run.json"
    kind = "run"
    _replaced = (
        *(record_name, "config.yaml", "seed.yaml", "checkpoint", _OPENED_CHECKPOINTS),
        *("checkpoints/*/manifest.json", "workers/*/checkpoint"),
    )

    def __init__(self, path: str | os.PathLike[str], root: Path | None = None) -> None:
        super().__init__(path, root)
        bucket = self._mirror
        self.checkpoints = (
            BucketCheckpoints(self.path, bucket) if bucket else CheckpointStore(self.path)
        )
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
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
        """The Estimator's model_dir: one each, so that the workers' hooks don't collide."""
        return self.worker_folder(rank) if rank else self.path

    def secret_store(self) -> job_secret.SecretFiles:
        return job_secret.SecretFiles([self.path], _SHARE_IT)

    def check_is_shared(self, collective: Collective) -> None:
        """Every worker calls it. Without it, checkpoints would lack the other workers' files."""
        if self._mirror or collective.size == 1:
            return
        name = collective.broadcast_object("token", f"seen-{secrets.token_hex(8)}")
        token = self.path / "workers" / name
        if collective.rank == 0:
            token.parent.mkdir(exist_ok=True)
            token.touch()
        collective.barrier("token is written")
        deadline = time.monotonic() + job_secret.SHARING_SECS
        while (
            not (is_seen := name in mirror.names_in(token.parent)) and time.monotonic() < deadline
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
        """Has Estimator find the checkpoint of `step` there, or none."""
        self.model_dir(rank).mkdir(parents=True, exist_ok=True)
        self.checkpoints.point_at(step, self.model_dir(rank))

    def find_record(self) -> RunRecord | None:
        def build(values: dict[str, Any]) -> RunRecord:
            if "engine" not in values:  # It is from a release that had Horovod alone.
                with contextlib.suppress(HarnessError):  # Those who need the config report it.
                    values["engine"] = "horovod" if self.read_config().workers > 1 else None
            return RunRecord(**{**values, "model": ModelRecord(**values["model"])})

        return records.read_versioned(self._record, records.FORMAT, build)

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
        return bool(mirror.names_in(self.path)) if self._mirror else self.path.exists()

    def write_record(self, record: RunRecord, *, may_wait: bool = False) -> None:
        """With `may_wait`, it goes to a bucket later, in the background."""
        records.write_versioned(self._record, records.FORMAT, record)
        if not may_wait:
            writer.upload_changes(self.path)

    def read_opened_checkpoints(self) -> dict[str, Any]:
        """What was in the checkpoints that the model starts from, which may be gone by now."""
        path = self.path / _OPENED_CHECKPOINTS
        mirror.refresh(path)
        return json.loads(path.read_bytes()) if path.exists() else {}

    def write_opened_checkpoints(self, listings: dict[str, Any]) -> None:
        if listings:
            files.write_json(self.path / _OPENED_CHECKPOINTS, listings)

    def step_to_resume(self) -> int | None:
        """The newest whole checkpoint's step, or None if the run has never saved."""
        record = self.find_record()
        has_saved = record is not None and record.has_saved
        step = self.checkpoints.latest_whole(is_expected=has_saved)
        if step is None and has_saved:
            raise RunError(
                f"The run in {self.location} has saved checkpoints, but they are gone. Restore one "
                "from a backup, or start over in another run directory."
            )
        return step
