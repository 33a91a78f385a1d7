"""Finds the ways in which a train_op would not do what the config says."""

import tensorflow as tf

from estimator_harness.config.schema import Config
from estimator_harness.distributed.gradients import GradientPath
from estimator_harness.embedding.table import INSERTION
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry, losses
from estimator_harness.logs import logger
from estimator_harness.precision import policy


def check(path: GradientPath, config: Config, ops: set[tf.Operation], loss: tf.Tensor) -> None:
    """`ops` are all those of the train_op."""
    trainable = tf.compat.v1.trainable_variables()
    sharing = f"accumulate_steps={config.accumulate_steps}"
    sharing = f"workers={config.workers}" if config.workers > 1 else sharing
    if path.shares > 1 or policy.requires_scaling():
        local = path.local_writers(ops)
        names = [
            each.op.name
            for each in trainable
            if any(INSERTION not in op.name for op in local.get(each.op, ()))
        ]
        if names or not path.reduced & ops:
            need = (
                f"{sharing}, gradients must be averaged"
                if path.shares > 1
                else "float16, the loss must be scaled"
            )
            which = f"'{names[0]}'" if names else "the model"
            raise UsageError(
                f"With {need}, but the gradients that train {which} go round that. "
                "Wrap each optimizer: optimizer = context.wrap_optimizer(optimizer)"
            )
    if config.accumulate_steps > 1 and ancestry.ancestors([loss.op]) & path.reduced:
        raise UsageError(
            "With accumulate_steps, the loss is read for each batch and the update is made once, "
            "but this loss waits for the update. Return the loss without that control dependency."
        )
    written = ancestry.writers(ops)
    if trainable and not any(variable.op in written for variable in trainable):
        logger.warning(
            "The train_op changes no trainable variable. A current Keras optimizer does that "
            "in a graph, unless it has been through context.wrap_optimizer."
        )
    if path.reduced_late:
        logger.warning(
            "The model takes its gradients itself, and they are averaged in apply_gradients. With "
            "%s, anything that it does to them before, such as clipping, sees only a share of the "
            "batch. Take them with context.gradients(loss, variables).",
            sharing,
        )
    if path.shares > 1 and losses.is_summed(loss):
        logger.warning(
            "The loss seems to be a sum over the batch, but gradients are averaged: with %s they "
            "are 1/%d of the whole batch's. Make the loss a mean, as with "
            "loss_reduction=SUM_OVER_BATCH_SIZE.",
            sharing,
            path.shares,
        )
