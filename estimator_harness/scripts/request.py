"""What `exec --managed` has been asked to run, and the config keys that apply to a script."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from estimator_harness.cluster import jobs
from estimator_harness.config import sources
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

    @classmethod
    def resolve(
        cls, script: Script, tf1: bool, files: Sequence[str], assignments: Sequence[str]
    ) -> "ScriptRequest":
        given = sources.merge([*files, *map(sources.parse_assignment, assignments)]).values
        values, job, notes = jobs.resolve(given)
        return cls(script=script, tf1=tf1, config=_config(values), job=job, notes=notes)

    @property
    def command(self) -> dict[str, Any]:
        """What a second start must share with the first, to count as its resume."""
        script = self.script
        name = script.name if script.is_module else os.path.basename(script.name)
        return {"script": name, "arguments": list(script.arguments), "tf1": self.tf1}

    def to_json(self) -> dict[str, Any]:
        script = dataclasses.asdict(self.script)
        return {"script": script, "tf1": self.tf1, "config": self.config.to_mapping()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ScriptRequest":
        script = Script(**{**values["script"], "arguments": tuple(values["script"]["arguments"])})
        return cls(script=script, tf1=values["tf1"], config=Config.from_mapping(values["config"]))


def _config(values: dict[str, Any]) -> Config:
    if values.get("seed", 0) is None:
        raise UsageError(
            "A managed script can't have `seed: null`: a resume runs the script from its start, "
            "and must draw the same numbers. Give each run a seed of its own."
        )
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
