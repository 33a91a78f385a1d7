"""What `exec --managed` has been asked to run, and the config keys that apply to a script."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from estimator_harness.cluster import jobs
from estimator_harness.config import seeds, sources
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError
from estimator_harness.scripts.script import Script

KEYS = (
    *("seed", "deterministic", "checkpoint_every", "checkpoint_every_secs", "keep_latest"),
    *(
        "input_resume",
        "workers",
        "engine",
        "hosts",
        "max_restarts",
        "worker_timeout_secs",
        "auto_wrap",
    ),
    *("gradient_compression", "threads", "profile_steps", "metric", "mode"),
    *("fast_columns", "async_checkpoints"),
)
# The script's own exporters and `keep_checkpoint_max` decide what is kept.
_DEFAULTS = {"auto_wrap": True, "keep_best": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptRequest:
    script: Script
    tf1: bool
    config: Config
    # Another launcher's job, whose tasks are the workers, and what the user should be told of it.
    job: jobs.Job | None = None
    notes: Sequence[str] = ()
    # The keys that the user has not given, and for which a resume takes the recorded values.
    unset: frozenset[str] = frozenset()
    # False once the script has turned out not to take the stopped one's path to its first `train`.
    may_open_early: bool = True
    # The model_dir whose journal is to be open from the script's first line.
    resumes_in: str | None = None

    @classmethod
    def resolve(
        cls, script: Script, tf1: bool, files: Sequence[str], assignments: Sequence[str]
    ) -> "ScriptRequest":
        given = sources.merge([*files, *map(sources.parse_assignment, assignments)]).values
        values, job, notes = jobs.resolve(given)
        unset = frozenset(key for key in ("seed", "mode") if values.get(key) is None)
        config = _config({**values, "seed": seeds.draw()} if "seed" in unset else values)
        return cls(script=script, tf1=tf1, config=config, job=job, notes=notes, unset=unset)

    def resuming(self, recorded: Config, keys: Iterable[str]) -> "ScriptRequest":
        config = self.config.replace(**{key: getattr(recorded, key) for key in keys})
        return dataclasses.replace(self, config=config)

    @property
    def command(self) -> dict[str, Any]:
        """What a second start must share with the first, to count as its resume."""
        script = self.script
        name = script.name if script.is_module else os.path.basename(script.name)
        return {"script": name, "arguments": list(script.arguments), "tf1": self.tf1}

    def to_json(self) -> dict[str, Any]:
        return {
            "script": dataclasses.asdict(self.script),
            "tf1": self.tf1,
            "config": self.config.to_mapping(),
            "unset": sorted(self.unset),
            "may_open_early": self.may_open_early,
            "resumes_in": self.resumes_in,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ScriptRequest":
        script = Script(**{**values["script"], "arguments": tuple(values["script"]["arguments"])})
        return cls(
            script=script,
            tf1=values["tf1"],
            config=Config.from_mapping(values["config"]),
            unset=frozenset(values["unset"]),
            may_open_early=values["may_open_early"],
            resumes_in=values["resumes_in"],
        )


def _config(values: dict[str, Any]) -> Config:
    config = Config.from_mapping({**_DEFAULTS, **values})
    if unfit := [key for key in values if key not in KEYS]:
        raise UsageError(
            f"Config key '{unfit[0]}' does not apply to a script, whose own code and flags "
            f"decide that. A managed script takes these keys: {', '.join(KEYS)}."
        )
    if config.workers > 1 and not config.auto_wrap:
        raise UsageError(
            f"With workers={config.workers}, a script needs auto_wrap, since it makes no wrap_* "
            "calls. Leave auto_wrap on."
        )
    return config
