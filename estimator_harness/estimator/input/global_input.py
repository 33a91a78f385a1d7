"""How the batches that the workers read make up the batch of a step."""

import os

import tensorflow as tf

from estimator_harness.compat.private import datasets
from estimator_harness.errors import UsageError
from estimator_harness.estimator.input.input_fns import ModelInput
from estimator_harness.estimator.plan import Plan
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.graphs import ancestry, batching, pipelines, provenance
from estimator_harness.logs import logger
from estimator_harness.loop.state import JOINED_BATCHES, REPLICAS, SYNC_REPLICAS
from estimator_harness.parallel.global_batch import GlobalBatch, Reading


def batch_of(plan: Plan, source: ModelInput) -> GlobalBatch | None:
    """Returns a step's global batch, or None if a step is one batch on one worker."""
    config = plan.config
    if plan.collective.size == 1 and config.accumulate_steps == 1:
        return None
    if plan.distribution.kind in (REPLICAS, SYNC_REPLICAS):
        return None
    dataset = None if source.dataset is None else datasets.dataset_op(source.dataset)
    if plan.distribution.kind == JOINED_BATCHES:
        return _of_tasks(plan, source, dataset)
    has_size = "global_batch_size" in config.hyperparameters
    return GlobalBatch(
        (source.features, source.labels),
        plan.collective,
        reading=_reading(plan, source),
        reads_per_step=config.accumulate_steps,
        dataset=dataset,
        per_slot_size=config.per_slot_batch_size() if has_size else None,
    )


def _of_tasks(plan: Plan, source: ModelInput, dataset: tf.Operation | None) -> GlobalBatch:
    """The joined batch has a fixed size only if the tasks' batches are alike, and none can end."""
    is_endless = dataset is not None and (
        plan.max_steps is not None or batching.is_endless(dataset)
    )
    shapes: list[list[int | None]] = [
        tensor.shape[:1].as_list() if tensor.shape.rank else [] for tensor in source.tensors
    ]
    everyone = plan.collective.all_gather_object("tasks' batches", (is_endless, shapes))
    return GlobalBatch(
        (source.features, source.labels),
        plan.collective,
        reading=Reading.TASKS,
        reads_per_step=1,
        dataset=dataset,
        per_slot_size=None,
        has_fixed_parts=all(theirs == (True, shapes) for theirs in everyone),
        may_be_copies=plan.distribution.has_parameter_servers,
    )


def _reading(plan: Plan, source: ModelInput) -> Reading:
    if plan.collective.size == 1:
        return Reading.SAME
    if not plan.config.auto_wrap:
        return Reading.SHARDS
    ops = ancestry.ancestors(source.tensors)
    is_timed = any(op.type.startswith("QueueDequeue") for op in ops) or (
        not plan.config.deterministic and pipelines.depends_on_timing(pipelines.behind(ops))
    )
    # A task of a cluster may have chosen a shard of its own, which must not go unnoticed.
    if not is_timed or "TF_CONFIG" in os.environ:
        return Reading.SAME
    logger.info("The input's order may depend on timing, so all workers take rank 0's batches.")
    return Reading.RANK_0


def check_readers(plan: Plan, model: ModelGraph) -> None:
    """Refuses input that bypasses the input_fn's result, since only that is joined."""
    if model.batch is None or model.batch.parts == 1:
        return
    inputs = {tensor.op for tensors in model.batch.tensors for tensor in tensors}
    reached = ancestry.ancestors([model.spec.loss, model.spec.train_op], stop_at=inputs)
    for op in ancestry.in_order(filter(ancestry.reads_input, reached)):
        is_sharded = "ShardDataset" in ancestry.op_types(pipelines.behind(ancestry.ancestors([op])))
        if plan.config.accumulate_steps > 1 or is_sharded or op in model.input_ops:
            raise UsageError(
                f"A step joins {model.batch.parts} batches of the training input into one, but the "
                f"model also takes values from the input at {provenance.user_line(op)}. Have the "
                "input_fn return all of them as features, if need be with Dataset.zip."
            )
