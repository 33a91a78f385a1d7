"""Adapts the user's training hooks to a run that may be interrupted."""

from collections.abc import Collection, Iterable

import tensorflow as tf

from estimator_harness.compat.private import hooks as stock_hooks
from estimator_harness.compat.tf_types import Hook
from estimator_harness.errors import UsageError
from estimator_harness.logs import logger


def adapt_hooks(
    hooks: Iterable[Hook], *, eval_dir: str | None = None, ignored_steps: Collection[int] = ()
) -> list[Hook]:
    """Returns the hooks to run in place of the user's.

    `eval_dir` and `ignored_steps` are for `stop_if_*` hooks, as in `stop_on_metric_hook`.
    """
    kept = []
    for hook in hooks:
        if isinstance(hook, tf.data.experimental.CheckpointInputPipelineHook):
            logger.info("CheckpointInputPipelineHook is left out: checkpoints hold the input.")
        elif stock_hooks.stops_on_metric(hook):
            kept.append(stock_hooks.stop_on_metric_hook(hook, eval_dir, ignored_steps))
        else:
            kept.append(hook)
    return kept


def refuse_waits_for_a_cluster(hooks: Iterable[Hook], graph: tf.Graph, first_step: int) -> None:
    """Refuses hooks and optimizers for parameter servers, which would wait here for ever."""
    if any(op.type.endswith("AccumulatorTakeGradient") for op in graph.get_operations()):
        raise UsageError(
            "SyncReplicasOptimizer applies gradients on a thread of its own, through queues that "
            "no checkpoint holds. Use the optimizer inside it, with context.wrap_optimizer: "
            "`workers` and `accumulate_steps` give it the global batch's gradients."
        )
    for hook in hooks:
        if stock_hooks.awaited_step(hook) > first_step:
            raise UsageError(
                f"GlobalStepWaiterHook waits for others to reach step "
                f"{stock_hooks.awaited_step(hook)}, but all workers start together. Leave it out."
            )


def inexact_causes(hooks: Iterable[Hook]) -> list[str]:
    if any(map(stock_hooks.has_clock_timer, filter(stock_hooks.stops_on_predicate, hooks))):
        return ["an early-stopping hook asks by the clock (give it run_every_steps instead)"]
    return []
