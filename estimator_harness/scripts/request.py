"""What `exec --managed` has been asked to run."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from estimator_harness import logs
from estimator_harness.cluster import engines, jobs
from estimator_harness.cluster.signing import SecretStore
from estimator_harness.compat.restore import keras2
from estimator_harness.config import seeds, sources
from estimator_harness.config.schema import Config, Trait, keys_with
from estimator_harness.errors import Interrupted, UsageError
from estimator_harness.runs.request import Request
from estimator_harness.runs.worker import Worker
from estimator_harness.scripts import script as scripts
from estimator_harness.scripts import worker as script_worker
from estimator_harness.scripts.script import Script
from estimator_harness.storage import job_secret, stores
from estimator_harness.storage.scripts.model_dir import RUN_FOLDER

# The script's own exporters and `keep_checkpoint_max` decide what is kept.
_DEFAULTS = {"auto_wrap": True, "keep_best": 0}
# The flags by which scripts usually take their model_dir.
_OUTPUT_FLAG = re.compile(r"--?(checkpoint|job|model|out|output|train)[-_]?(dir|path)")
# The flags by which they usually learn which task of a cluster they are.
_TASK_FLAG = re.compile(r"--?((job|task|worker)[-_]?(name|type|index|id)?|index|rank|role)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptRequest(Request):
    shares_screen = True
    ends_together = False

    script: Script
    tf1: bool
    # The stopped script's engine, once it is known.
    recorded_engine: str | None = None
    # False once the script has differed from the stopped one before its first `train`.
    may_open_early: bool = True
    # The model_dir whose journal is to be open from the script's first line.
    resumes_in: str | None = None
    # The TF_CONFIG that the script sets by itself, once that is known.
    own_tf_config: str | None = None
    # None if the script runs inside another program's process, or in a launched worker.
    own_process: script_worker.OwnProcess | None = None

    @classmethod
    def resolve(
        cls, script: Script, tf1: bool, files: Sequence[str], assignments: Sequence[str]
    ) -> "ScriptRequest":
        given = sources.merge([*files, *map(sources.parse_assignment, assignments)]).values
        values, job, notes = jobs.resolve(given)
        unset = frozenset(key for key in ("seed", "mode") if values.get(key) is None)
        config = _config({**values, "seed": seeds.draw()} if "seed" in unset else values)
        return cls(script=script, tf1=tf1, config=config, job=job, notes=notes, unset=unset)

    @property
    def command(self) -> dict[str, Any]:
        """What a second start must share with the first, to count as its resume."""
        script = self.script
        name = script.name if script.is_module else os.path.basename(script.name)
        return {"script": name, "arguments": list(script.arguments), "tf1": self.tf1}

    @property
    def shared_command(self) -> dict[str, Any]:
        """What the tasks of a job must have in common."""
        words = [word for argument in self.script.arguments for word in argument.split("=", 1)]
        pairs = itertools.pairwise(["", *words])
        shared = [word for flag, word in pairs if not _TASK_FLAG.fullmatch(flag)]
        return {**self.command, "arguments": shared} if self.cluster else self.command

    def in_own_cluster(self) -> "ScriptRequest":
        """The request of a task of the cluster that is now in TF_CONFIG."""
        given = {key: value for key, value in self.config.to_mapping().items() if key != "workers"}
        values, job, _ = jobs.resolve(given)
        return dataclasses.replace(self, config=Config.from_mapping(values), job=job)

    def to_json(self) -> dict[str, Any]:
        return {
            "script": dataclasses.asdict(self.script),
            "tf1": self.tf1,
            "config": self.config.to_mapping(),
            "unset": sorted(self.unset),
            "recorded_engine": self.recorded_engine,
            "may_open_early": self.may_open_early,
            "resumes_in": self.resumes_in,
            "own_tf_config": self.own_tf_config,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ScriptRequest":
        script = Script(**{**values["script"], "arguments": tuple(values["script"]["arguments"])})
        config, unset = Config.from_mapping(values["config"]), frozenset(values["unset"])
        return cls(**{**values, "script": script, "config": config, "unset": unset})

    def engine(self) -> str:
        return engines.choose(self.config, self.job, recorded=self.recorded_engine)

    def secret_store(self) -> SecretStore:
        """Guesses the shared folders, since tasks join before the script names its model_dir."""
        words = [word for argument in self.script.arguments for word in argument.split("=", 1)]
        names = [value for flag, value in itertools.pairwise(words) if _OUTPUT_FLAG.fullmatch(flag)]
        names.append(os.environ.get("AIP_CHECKPOINT_DIR", ""))  # Vertex AI's.
        usable = [name for name in names if stores.is_bucket_url(name) or not stores.is_url(name)]
        folders = [Path(os.path.abspath(stores.local_path(name))) for name in usable if name]
        fix = (
            "Give the script its shared folder as --model_dir or --output_dir, or set "
            f"{job_secret.VARIABLE} to the same random text in every task."
        )
        return job_secret.SecretFiles([*folders, *job_secret.own_folders()], fix)

    @property
    def logs_location(self) -> str:
        return f"MODEL_DIR/{RUN_FOLDER}/logs"

    @contextlib.contextmanager
    def owning(self) -> Iterator["ScriptRequest"]:
        """Locks nothing, since rank 0 locks each model_dir when the script trains there."""
        if not self.launches_workers:
            yield self
            return
        with logs.beside_other_output():
            try:
                yield self
            except Interrupted:
                logs.logger.info("Stopped. Run the same command again to resume.")
                raise

    @contextlib.contextmanager
    def in_worker(self, launched_rank: int | None) -> Iterator[None]:
        if self.tf1:
            scripts.enable_tf1(self.script)
        else:
            keras2.serve_as_keras()
        yield

    def work(self, worker: Worker) -> None:
        script_worker.run(self, worker)


def _config(values: dict[str, Any]) -> Config:
    config, keys = Config.from_mapping({**_DEFAULTS, **values}), keys_with(Trait.SCRIPTS)
    if unfit := [key for key in values if key not in keys]:
        raise UsageError(
            f"Config key '{unfit[0]}' does not apply to a script, whose own code and flags "
            f"decide that. A managed script takes these keys: {', '.join(keys)}."
        )
    if config.workers > 1 and not config.auto_wrap:
        raise UsageError(
            f"With workers={config.workers}, a script needs auto_wrap, since it makes no wrap_* "
            "calls. Leave auto_wrap on."
        )
    return config
