"""One request to train: a model, its config and its run directory."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

from estimator_harness.config import sources, text
from estimator_harness.config.schema import Config
from estimator_harness.distributed import environment
from estimator_harness.errors import UsageError
from estimator_harness.runs.directory import RunDirectory
from estimator_harness.trial import loading, user_flags


@dataclasses.dataclass(frozen=True)
class Request:
    model: loading.ModelSource
    config: Config
    directory: RunDirectory
    # The user's own flags, to be parsed once the model has defined them.
    flag_arguments: Sequence[str] = ()

    @classmethod
    def resolve(
        cls,
        model: loading.Model,
        config_sources: Sequence[sources.Source | None],
        run_dir: str | os.PathLike[str] | None,
        flag_arguments: Sequence[str] = (),
    ) -> "Request":
        source = loading.locate(model)
        all_sources = [source.config_file, *config_sources]
        config = sources.resolve(all_sources)
        if (size := environment.job_size()) > 1:
            if config.workers not in (1, size):
                raise UsageError(
                    f"Config key 'workers' is {config.workers}, but this job was started with "
                    f"{size}. Leave the key out under horovodrun and mpirun."
                )
            config = sources.resolve([*all_sources, {"workers": size, "hosts": None}])
        directory = RunDirectory(os.path.join("runs", source.name) if run_dir is None else run_dir)
        return cls(source, config, directory, flag_arguments)

    def to_json(self) -> dict[str, Any]:
        """For a worker's process."""
        return {
            "model": self.model.reference,
            "config": text.dump(self.config.to_mapping()),  # JSON would turn number keys to text.
            "run_dir": str(self.directory.path),
            "flags": [*user_flags.for_workers(), *self.flag_arguments],
            "sys_path": [os.path.abspath(each) for each in sys.path],
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Request":
        sys.path[:] = values["sys_path"]
        return cls(
            loading.locate(values["model"]),
            Config.from_mapping(text.parse_yaml(values["config"], "The launcher's config")),
            RunDirectory(values["run_dir"]),
            values["flags"],
        )
