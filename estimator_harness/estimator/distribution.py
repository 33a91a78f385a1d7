"""Decides what a step means for a job that was written for several devices or tasks.

docs/distributed-jobs.md has the table that this module implements.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import psutil
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.jobs import Cluster
from estimator_harness.compat.private import strategies
from estimator_harness.compat.private.strategies import Strategy
from estimator_harness.compat.tf_types import RunConfig, Variable
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger
from estimator_harness.loop.state import JOINED_BATCHES, REPLICAS, RunState

# The workers share out one global batch, as they do for a model that knows of no cluster.
GLOBAL_BATCH = None

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Rebuild(BaseException):
    """Raised on every worker when the model or its input shows that a step has another meaning."""

    def __init__(self, kind: str | None) -> None:
        self.kind = kind


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distribution:
    kind: str | None = GLOBAL_BATCH
    # The Estimator's own RunConfig, if the input_fn and the model_fn are to see its cluster.
    cluster_config: RunConfig | None = None
    has_parameter_servers: bool = False
    # The user's strategy, and the devices of this worker's replicas.
    strategy: Strategy | None = None
    devices: Sequence[str] = ()
    # How many tasks read an input of their own.
    tasks: int = 1

    @property
    def has_own_inputs(self) -> bool:
        return self.kind is not GLOBAL_BATCH and (self.tasks > 1 or self.kind != REPLICAS)

    @property
    def local_replicas(self) -> int:
        return len(self.devices) if self.kind == REPLICAS else 1

    @property
    def batches_per_step(self) -> int:
        return self.tasks * self.local_replicas

    @property
    def step_increment(self) -> int:
        return self.tasks if self.kind == JOINED_BATCHES else 1

    @property
    def shuffles_apart(self) -> bool:
        """Whether stock would give each task's unseeded shuffles another order."""
        config = self.cluster_config
        return self.has_own_inputs and (config is None or config.tf_random_seed is None)

    def input_context(self, rank: int) -> tf.distribute.InputContext | None:
        if self.strategy is None:
            return None
        if strategies.is_for_one_device(self.strategy):
            return tf.distribute.InputContext()
        replicas = self.batches_per_step if self.kind == REPLICAS else 1
        return tf.distribute.InputContext(self.tasks, rank if self.tasks > 1 else 0, replicas)

    def as_kind(self, kind: str | None, collective: Collective) -> "Distribution":
        tasks = 1 if kind is GLOBAL_BATCH else collective.size
        return dataclasses.replace(self, kind=kind, tasks=tasks)


def choose(config: RunConfig, collective: Collective, cluster: Cluster | None) -> Distribution:
    """`cluster` is that of TF_CONFIG, if its tasks are the workers."""
    strategy = strategies.for_training(config)
    if strategy is not None and strategies.is_for_tpus(strategy):
        raise UsageError("The RunConfig has a TPUStrategy, and the harness can't train on TPUs.")
    if strategies.has_remote_cluster(config):
        raise UsageError(
            "The RunConfig's experimental_distribute has a remote_cluster, whose servers the "
            "harness does not use. Remove it, and run the script on each task, with a TF_CONFIG."
        )
    devices = strategies.local_devices(strategy) if strategy else []
    is_for_servers = strategy is not None and strategies.is_for_parameter_servers(strategy)
    has_servers = cluster is not None and (bool(cluster.servers) or is_for_servers)
    chosen = Distribution(
        cluster_config=config if cluster else None,
        has_parameter_servers=has_servers,
        strategy=strategy,
        devices=devices,
    )
    is_mirrored = not (strategy is None or is_for_servers or strategies.is_for_one_device(strategy))
    if cluster and is_mirrored and collective.size > 1:
        return chosen.as_kind(REPLICAS, collective)
    if len(devices) > 1 and collective.size > 1:
        raise UsageError(
            f"The strategy has {len(devices)} replicas in each of {collective.size} workers, which "
            "only a mirrored strategy in a TF_CONFIG cluster can combine. Use one worker, give the "
            "strategy one device, or use MultiWorkerMirroredStrategy with a TF_CONFIG."
        )
    if len(devices) > 1:
        return chosen.as_kind(REPLICAS, collective)
    if has_servers and collective.size > 1:
        return chosen.as_kind(JOINED_BATCHES, collective)
    return chosen


def for_state(chosen: Distribution, state: RunState, collective: Collective) -> Distribution:
    """A run that has trained goes on in the way that it began."""
    if state.step == state.first_step:
        return chosen
    if not state.replicas:  # It was saved in format 1, whose runs saw no cluster or strategy.
        return Distribution()
    if state.distribution is GLOBAL_BATCH:
        return chosen.as_kind(GLOBAL_BATCH, collective)
    has_strategy = state.distribution != REPLICAS or chosen.kind == REPLICAS
    resumed = chosen.as_kind(state.distribution, collective)
    if not has_strategy or [resumed.tasks, resumed.local_replicas] != state.replicas:
        tasks, local = state.replicas
        raise UsageError(
            f"The run has trained on {tasks} x {local} batches a step (tasks x devices), and its "
            f"place in the input means nothing to {chosen.tasks} x {chosen.local_replicas}. "
            "Resume it with the same cluster and strategy, or start a new run from its weights."
        )
    return resumed


def record(distribution: Distribution, state: RunState) -> None:
    if state.step == state.first_step:
        state.distribution = distribution.kind
        state.replicas = [distribution.tasks, distribution.local_replicas]


def announce(distribution: Distribution, collective: Collective) -> None:
    if distribution.kind == JOINED_BATCHES and collective.rank == 0:
        _announce_once(distribution.tasks)


@functools.cache  # A script may call `train` for each epoch.
def _announce_once(tasks: int) -> None:
    logger.info(
        "The %d tasks train synchronously. A step takes one batch from each, updates the model "
        "once, and advances the global step by their number. So there are fewer updates than "
        "with parameter servers, and the learning rate may need to be higher.",
        tasks,
    )


def check_fits_one_worker(variables: Sequence[Variable]) -> None:
    """Parameter servers may have held more between them than any one worker can."""
    size = sum((v.shape.num_elements() or 0) * v.dtype.base_dtype.size for v in variables)
    limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.exists() else ""
    memory = min(psutil.virtual_memory().total, int(limit) if limit.isdecimal() else 2**63)
    if size > memory:
        raise UsageError(
            f"The model's variables take {size / 2**30:.1f} GiB, and this worker has "
            f"{memory / 2**30:.1f} GiB of memory. Every worker holds all of them, since the ps "
            "tasks hold none. Move the large embeddings to eh.embedding's sharded tables, or give "
            "the workers more memory."
        )
