"""One request to train: a model, its config and its run directory."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator_harness.cluster import jobs
from estimator_harness.compat import versions
from estimator_harness.config import modes, ranges, seeds, sources, text
from estimator_harness.config.determined import experiment
from estimator_harness.config.schema import AUTO_KEYS, Config
from estimator_harness.errors import UsageError
from estimator_harness.loading import model_source, user_flags
from estimator_harness.logs import logger
from estimator_harness.runs import config_warnings
from estimator_harness.storage.bucket.mirror import mirror_of
from estimator_harness.storage.directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Request:
    model: model_source.ModelSource
    config: Config
    directory: RunDirectory
    # The user's own flags, to be parsed once the model has defined them.
    flag_arguments: Sequence[str] = ()
    # What the user should be told of the config.
    notes: Sequence[str] = ()
    # Whether it is a search's trial that asks, after each validation, if it should go on.
    can_be_pruned: bool = False
    batches_to_check: int | None = None
    # For another process: whether the user's binary has set up absl's logging.
    starts_logging: bool = False
    # The keys that the user has not given, and for which a resume takes the recorded values.
    unset: frozenset[str] = frozenset()
    # Whether the config says `seed: null`, which a run with a chosen seed does not satisfy.
    needs_drawn_seed: bool = False
    # Another launcher's job, whose tasks are the workers.
    job: jobs.Job | None = None

    @classmethod
    def resolve(
        cls,
        model: model_source.Model,
        config_sources: Sequence[sources.Source | None],
        run_dir: str | os.PathLike[str] | None,
        flag_arguments: Sequence[str] = (),
    ) -> "Request":
        given = [sources.read(each) for each in config_sources]
        source, default_config = locate(model, given)
        own_config = sources.read(default_config)
        merged = sources.merge([own_config, *given])
        values, job, job_notes = jobs.resolve(merged.values)
        metric = values.get("metric", "loss")
        if _is_mode_of_another_metric(own_config, given, metric):
            values.pop("mode", None)
        if needs_drawn_seed := values.get("seed", 0) is None:
            del values["seed"]
        defaults = {
            "seed": seeds.draw(),
            # Admission refuses a new run whose metric does not tell. A resume has its own mode.
            "mode": modes.usual(str(metric)) or "min",
            **dict.fromkeys(AUTO_KEYS, "auto"),
        }
        config = Config.from_mapping(defaults | values)
        directory = RunDirectory(os.path.join("runs", source.name) if run_dir is None else run_dir)
        notes = [*merged.notes, *job_notes, *config_warnings.about(config, source, own_config)]
        return cls(
            source,
            config,
            directory,
            flag_arguments,
            notes,
            unset=frozenset(defaults.keys() - values.keys()),
            needs_drawn_seed=needs_drawn_seed,
            job=job,
        )

    def resuming(self, recorded: Config) -> "Request":
        """Takes from a run's recorded config the keys that the user has left unset."""
        values = recorded.to_mapping()
        config = self.config.replace(**{key: values[key] for key in self.unset})
        notes = config_warnings.about_mode(config) if "mode" in self.unset else ()
        return dataclasses.replace(self, config=config, notes=[*self.notes, *notes])

    @property
    def is_chief(self) -> bool:
        """Whether this process speaks for the run, as all do but a joined job's later ranks."""
        return self.job is None or self.job.rank == 0

    @property
    def has_ranges(self) -> bool:
        return bool(ranges.names(self.config.hyperparameters))

    def tell_notes(self) -> None:
        versions.warn_if_untested()
        for note in self.notes:
            logger.warning("%s", note)

    def parse_flags(self, *, with_logging: bool = True) -> None:
        """Once the model has been imported."""
        user_flags.parse(self.flag_arguments)
        asks_for_logging = self.starts_logging or user_flags.has_logging_flags()
        if with_logging and asks_for_logging and not user_flags.logs_as_a_binary():
            user_flags.start_logging()

    def check_can_be_imported(self, importers: str) -> None:
        if self.model.reference is None:
            raise UsageError(
                f"{importers} can't import the trial {self.model.class_name}. "
                "Define it at the top level of a .py file."
            )

    def to_json(self) -> dict[str, Any]:
        """For a worker's process."""
        return {
            "model": self.model.reference,
            "config": text.dump(self.config.to_mapping()),  # JSON would turn number keys to text.
            "run_dir": self.directory.location,
            "flags": user_flags.for_workers(self.flag_arguments),
            "sys_path": [os.path.abspath(each) for each in sys.path],
            "can_be_pruned": self.can_be_pruned,
            "starts_logging": self.starts_logging or user_flags.logs_as_a_binary(),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Request":
        sys.path[:] = values["sys_path"]
        directory = RunDirectory(values["run_dir"])
        if bucket := mirror_of(directory.path):
            bucket.client.is_known_to_work = True
        return cls(
            model_source.locate(values["model"]),
            Config.from_mapping(text.parse_yaml(values["config"], "The launcher's config")),
            directory,
            values["flags"],
            can_be_pruned=values["can_be_pruned"],
            starts_logging=values["starts_logging"],
        )


def _is_mode_of_another_metric(
    own_config: dict[Any, Any], given: list[dict[Any, Any]], metric: Any
) -> bool:
    """Whether the user has changed the metric of the model's own config, and not its mode."""
    if any("mode" in each or experiment.is_experiment(each) for each in given):
        return False
    others = [{key: each[key] for key in each if key != "metric"} for each in given]
    own_metric = sources.merge([own_config, *others]).values.get("metric")
    return own_metric not in (None, metric)


def locate(
    model: model_source.Model, given: list[dict[Any, Any]]
) -> tuple[model_source.ModelSource, sources.Source | None]:
    """The model and its own config. An experiment file's entrypoint picks the trial."""
    own_config = None
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if (
            path.is_file()
            and path.suffix in (".yaml", ".yml")
            and _entrypoint([sources.read(path)])
        ):
            model, own_config = path.parent, path
        elif (path / "config.yaml").is_file() and _entrypoint([sources.read(path / "config.yaml")]):
            own_config = path / "config.yaml"
    source = model_source.locate(model, _entrypoint([sources.read(own_config), *given]))
    return source, own_config or source.config_file


def _entrypoint(configs: list[dict[Any, Any]]) -> str | None:
    return next(filter(None, map(experiment.entrypoint, reversed(configs))), None)
