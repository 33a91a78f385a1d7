"""Builds the parts of a training graph that a strategy, or a cluster of tasks, needs."""

import contextlib
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.patches import sync_replicas
from estimator_harness.compat.private import strategies
from estimator_harness.compat.private.strategies import Strategy
from estimator_harness.compat.tf_types import EstimatorSpec, Variable
from estimator_harness.errors import UsageError
from estimator_harness.estimator.distribution import Distribution, Rebuild, check_fits_one_worker
from estimator_harness.graphs import ancestry
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.loop.state import REPLICAS, SYNC_REPLICAS
from estimator_harness.parallel.replica_group import ReplicaGroup


def group_for(distribution: Distribution, collective: Collective) -> ReplicaGroup | None:
    """None if the replicas are all in this process, where the user's own strategy joins them."""
    if distribution.kind in (REPLICAS, SYNC_REPLICAS) and distribution.has_own_inputs:
        return ReplicaGroup(collective, distribution.local_replicas)
    return None


def strategy_for(distribution: Distribution, group: ReplicaGroup | None) -> Strategy | None:
    """None also for a strategy of one replica, which changes no result."""
    if distribution.kind != REPLICAS:
        return None
    return (
        strategies.WorkersStrategy(distribution.devices, group) if group else distribution.strategy
    )


def aggregating(group: ReplicaGroup | None) -> contextlib.AbstractContextManager[None]:
    """Gives a SyncReplicasOptimizer the mean of the tasks' gradients, as its accumulators would."""

    def aggregate(replicas_to_aggregate: int, gradients: list[Any]) -> list[Any]:
        if group is None:
            raise Rebuild(SYNC_REPLICAS)
        if replicas_to_aggregate != group.size:
            raise UsageError(
                f"The SyncReplicasOptimizer aggregates {replicas_to_aggregate} gradients, and the "
                f"cluster has {group.size} tasks that train. Which of them count would depend on "
                f"their speed. Set replicas_to_aggregate to {group.size}."
            )
        dense = [[value] for value in gradients if not isinstance(value, tf.IndexedSlices)]
        means = iter(group.reduce(dense, is_mean=True))
        return [
            group.mean_by_row(value) if isinstance(value, tf.IndexedSlices) else next(means)
            for value in gradients
        ]

    return sync_replicas.aggregated_by(aggregate)


def aggregating_one_task() -> contextlib.AbstractContextManager[None]:
    """For a job that is tried without its cluster. The mean of one gradient is that gradient."""

    def aggregate(replicas_to_aggregate: int, gradients: list[Any]) -> list[Any]:
        if replicas_to_aggregate != 1:
            raise UsageError(
                f"The SyncReplicasOptimizer aggregates {replicas_to_aggregate} gradients, but "
                "there is no cluster. Set replicas_to_aggregate to 1, or start that many tasks "
                "with a TF_CONFIG."
            )
        return gradients

    return sync_replicas.aggregated_by(aggregate)


def finish(
    spec: EstimatorSpec, distribution: Distribution, group: ReplicaGroup | None
) -> tuple[EstimatorSpec, list[Variable]]:
    """Returns the spec to run, and the global variables whose values differ between replicas.

    Rank 0 alone writes the checkpoint. So what each worker computes from its own batch, such as
    batch norm's moving averages, is averaged after every step. That gives the mean which a
    strategy would save.
    """
    variables = tf.compat.v1.global_variables()
    if distribution.has_parameter_servers:
        check_fits_one_worker(variables)
    if distribution.cluster_config:
        strategies.place_on_this_task(spec.loss.graph)
    if group is None:
        return spec, strategies.components(filter(strategies.is_per_replica, variables))
    written = _written_from_own_batch(spec.train_op)
    differing = [v for v in variables if any(c.op in written for c in strategies.components([v]))]
    averaged = [strategies.components([v]) for v in differing if _is_averaged(v, distribution)]
    if averaged:
        with tf.control_dependencies([spec.train_op]):
            spec = spec._replace(train_op=group.average(averaged))
    return spec, strategies.components(differing)


def _written_from_own_batch(train_op: tf.Operation) -> set[tf.Operation]:
    ops = ancestry.ancestors([train_op])
    shared = {op for op in ops if is_collective_op(op.name) or op.type in ("Shape", "Size")}
    return set(ancestry.state_writers(ancestry.fed_by(ancestry.reads_input, ops, stop_at=shared)))


def _is_averaged(variable: Variable, distribution: Distribution) -> bool:
    if distribution.kind == SYNC_REPLICAS:
        return bool(variable.dtype.is_floating)
    return bool(variable.aggregation == tf.VariableAggregation.MEAN)
