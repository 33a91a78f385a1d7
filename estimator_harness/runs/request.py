"""What the user has asked to run. Each way in has a subclass, which says what its workers do."""

import abc
import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from estimator_harness.cluster import jobs
from estimator_harness.cluster.signing import SecretStore
from estimator_harness.config.schema import Config

if TYPE_CHECKING:
    from estimator_harness.runs.worker import Worker

_Request = TypeVar("_Request", bound="Request")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(abc.ABC):
    # Whether rank 0's output goes to the screen as it is. Otherwise it goes to the run's log.
    shares_screen: ClassVar[bool]
    # Whether all workers return from `work`. Otherwise it is rank 0 that lets the others go.
    ends_together: ClassVar[bool]

    config: Config
    # Another launcher's job, whose tasks are the workers.
    job: jobs.Job | None = None
    # What the user should be told of the config and the job.
    notes: Sequence[str] = ()
    # The keys that the user has not given, and for which a resume takes the recorded values.
    unset: frozenset[str] = frozenset()

    @property
    def is_chief(self) -> bool:
        """Whether this process speaks for the run, as all do but a joined job's later ranks."""
        return self.job is None or self.job.rank == 0

    @property
    def launches_workers(self) -> bool:
        return self.job is None and (self.config.workers > 1 or bool(self.config.hosts))

    @property
    def cluster(self) -> jobs.Cluster | None:
        """The cluster in TF_CONFIG, if the user's code is to see it and its tasks do the work."""
        found, job = jobs.find_cluster(), jobs.find()
        if job and not (self.job and job.launcher == jobs.TF_CONFIG):
            return None
        return None if self.launches_workers else found

    def with_recorded(self: _Request, recorded: Config, keys: Collection[str]) -> _Request:
        """Takes these keys from a run's recorded config."""
        values = recorded.to_mapping()
        config = self.config.replace(**{key: values[key] for key in keys})
        return dataclasses.replace(self, config=config)

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]:
        """What a worker's process needs in order to make the same request."""

    @classmethod
    @abc.abstractmethod
    def from_json(cls, values: dict[str, Any]) -> "Request": ...

    @abc.abstractmethod
    def engine(self) -> str:
        """Chooses the engine for several workers. A resume keeps the one that it has had."""

    @abc.abstractmethod
    def secret_store(self) -> SecretStore:
        """Where the tasks of a joined job can share their secret."""

    @property
    @abc.abstractmethod
    def logs_location(self) -> str:
        """Where a message should send the user for the workers' logs."""

    @abc.abstractmethod
    def owning(self) -> contextlib.AbstractContextManager["Request"]:
        """Entered by the one process that answers for the run: the launcher, or else rank 0.

        It yields the request as the run has settled it, which all workers then get.
        """

    @abc.abstractmethod
    def in_worker(self, launched_rank: int | None) -> contextlib.AbstractContextManager[object]:
        """Entered by each worker before its engine starts, and so before TensorFlow's import.

        It gets the worker's rank if our own launcher has started the process.
        """

    @abc.abstractmethod
    def work(self, worker: "Worker") -> None:
        """Does one worker's part of the run."""
