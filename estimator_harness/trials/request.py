"""One request to train: a model, its config and its run directory."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from estimator_harness import logs, signals
from estimator_harness.cluster import engines, jobs
from estimator_harness.cluster.signing import SecretStore
from estimator_harness.compat import versions
from estimator_harness.config import modes, ranges, seeds, sources, text
from estimator_harness.config.determined import experiment
from estimator_harness.config.schema import Config, Trait, keys_with
from estimator_harness.errors import RunError, UsageError
from estimator_harness.loading import importing, model_source, user_flags
from estimator_harness.logs import logger
from estimator_harness.runs import launch, lifecycle
from estimator_harness.runs.request import Request
from estimator_harness.runs.worker import Worker
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.record import COMPLETED, RUNNING
from estimator_harness.storage.store import FencingToken
from estimator_harness.trials import admission, config_warnings
from estimator_harness.trials import worker as trial_worker

_EVALUATOR_POLL_SECS = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialRequest(Request):
    shares_screen = False
    ends_together = True

    model: model_source.ModelSource
    directory: RunDirectory
    # The user's own flags, to be parsed once the model has defined them.
    flag_arguments: Sequence[str] = ()
    # Whether it is a search's trial that asks, after each validation, if it should go on.
    can_be_pruned: bool = False
    batches_to_check: int | None = None
    # For another process: whether the user's binary has set up absl's logging.
    starts_logging: bool = False
    # Whether the config says `seed: null`, which a run with a chosen seed does not satisfy.
    needs_drawn_seed: bool = False
    # That of the directory's lock, once it is held.
    token: FencingToken | None = None

    @classmethod
    def resolve(
        cls,
        model: model_source.Model,
        config_sources: Sequence[sources.Source | None],
        run_dir: str | os.PathLike[str] | None,
        flag_arguments: Sequence[str] = (),
    ) -> "TrialRequest":
        given = [sources.read(source) for source in config_sources]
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
            "mode": modes.infer_mode(str(metric)) or "min",
            **dict.fromkeys(keys_with(Trait.AUTO), "auto"),
        }
        config = Config.from_mapping(defaults | values)
        directory = RunDirectory(os.path.join("runs", source.name) if run_dir is None else run_dir)
        notes = [*merged.notes, *job_notes, *config_warnings.about(config, source, own_config)]
        return cls(
            model=source,
            config=config,
            directory=directory,
            flag_arguments=flag_arguments,
            notes=notes,
            unset=frozenset(defaults.keys() - values.keys()),
            needs_drawn_seed=needs_drawn_seed,
            job=job,
        )

    def resuming(self, recorded: Config) -> "TrialRequest":
        """Takes from a run's recorded config the keys that the user has left unset."""
        request = self.with_recorded(recorded, self.unset)
        notes = config_warnings.about_mode(request.config) if "mode" in self.unset else ()
        return dataclasses.replace(request, notes=[*self.notes, *notes])

    @property
    def has_ranges(self) -> bool:
        return bool(ranges.names(self.config.hyperparameters))

    def tell_notes(self) -> None:
        versions.warn_if_untested()
        for note in self.notes:
            logger.warning("%s", note)

    def parse_flags(self, *, with_logging: bool = True) -> None:
        """Call it once the model has been imported, and so has defined its flags."""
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
        return {
            "model": self.model.reference,
            "config": text.dump(self.config.to_mapping()),  # JSON would turn number keys to text.
            "run_dir": self.directory.location,
            "flags": user_flags.for_workers(self.flag_arguments),
            "sys_path": [os.path.abspath(folder) for folder in sys.path],
            "can_be_pruned": self.can_be_pruned,
            "starts_logging": self.starts_logging or user_flags.logs_as_a_binary(),
            "token": self.token and dataclasses.asdict(self.token),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TrialRequest":
        sys.path[:] = values["sys_path"]
        directory = RunDirectory(values["run_dir"])
        directory.store.assume_reachable()
        return cls(
            model=model_source.locate(values["model"]),
            config=Config.from_mapping(text.parse_yaml(values["config"], "The launcher's config")),
            directory=directory,
            flag_arguments=values["flags"],
            can_be_pruned=values["can_be_pruned"],
            starts_logging=values["starts_logging"],
            token=values["token"] and FencingToken(**values["token"]),
        )

    @property
    def cluster(self) -> jobs.Cluster | None:
        """With `auto_wrap`, the tasks read one input, which must not be sharded by TF_CONFIG."""
        cluster = None if self.config.auto_wrap else super().cluster
        record = cluster and self.directory.find_record()
        return None if record and not record.sees_cluster else cluster

    @property
    def is_chief(self) -> bool:
        cluster = jobs.find_cluster()
        is_idle = cluster and cluster.task_type in (jobs.PARAMETER_SERVER, jobs.EVALUATOR)
        return super().is_chief and not is_idle

    def engine(self) -> str:
        if self.job is None:
            self.check_can_be_imported("Workers")
        file, packages = self.model.file, engines.PACKAGES.items()
        called = [name for name, package in packages if file and importing.imports(file, package)]
        recorded = self.directory.recorded_engine()
        return engines.choose(self.config, self.job, recorded=recorded, called=called)

    def secret_store(self) -> SecretStore:
        return self.directory.secret_store()

    @property
    def logs_location(self) -> str:
        return self.directory.store.location(self.directory.worker_log(0).parent)

    @contextlib.contextmanager
    def owning(self) -> Iterator["TrialRequest"]:
        directory = self.directory
        admission.check_config(self)  # So that a refusal neither makes a folder nor waits for it.
        with logs.capture() as log, directory.locked():
            settled = admission.check_config(self)  # Another job may have ended meanwhile.
            with lifecycle.recording_failure(directory):
                settled.tell_notes()
                try:
                    yield dataclasses.replace(settled, token=directory.token)
                except Exception:  # A killed or frozen worker can't log the cause itself.
                    if self.launches_workers and directory.find_record():
                        log.move_to(directory.open_log("launcher"))
                    raise

    @contextlib.contextmanager
    def in_worker(self, launched_rank: int | None) -> Iterator[None]:
        if launched_rank is None:
            yield
            return
        with logs.capture() as log, self.directory.writing_for(self.token):
            self.directory.work_as(launched_rank)
            # At once, since a crash would take with it what is still held back.
            log.move_to(self.directory.open_worker_log(launched_rank))
            yield

    def work(self, worker: Worker) -> None:
        if self.job is None:
            trial_worker.train(self, worker)
            return
        # A joined task has made its own request, and only rank 0 knows what the run has settled.
        workers, own = worker.collective, (self.config.to_mapping(), self.token)
        config, token = workers.broadcast_object("settled request", own)
        with self.directory.writing_for(token):
            trial_worker.train(self.resuming(Config.from_mapping(config)), worker)
        workers.barrier("last write")  # Before rank 0 gives up the lock.

    def run(self) -> None:
        """Trains the model, or resumes its run."""
        launch.refuse_in_a_worker()
        with signals.handled() as stop, importing.own_search_path():
            cluster = jobs.find_cluster()
            if cluster and cluster.task_type == jobs.EVALUATOR:
                self._wait_for_the_workers()
            else:
                launch.run(self, stop)

    def _wait_for_the_workers(self) -> None:
        with logs.beside_other_output():
            logger.info("The workers validate and export, so this evaluator waits for their end.")
        has_run = False
        while True:
            state = (record := self.directory.find_record()) and record.state
            if state == COMPLETED:
                return
            if has_run and state != RUNNING:
                raise RunError("The job has stopped before its end. Worker 0 says why.")
            has_run = state == RUNNING
            time.sleep(_EVALUATOR_POLL_SECS)


def _is_mode_of_another_metric(
    own_config: dict[Any, Any], given: list[dict[Any, Any]], metric: Any
) -> bool:
    """Whether the user has changed the metric of the model's own config, and not its mode."""
    if any("mode" in values or experiment.is_experiment(values) for values in given):
        return False
    others = [{key: values[key] for key in values if key != "metric"} for values in given]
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
