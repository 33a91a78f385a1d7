"""Finds the ways in which a train_op would not do what the config says."""

import re

import tensorflow as tf

from estimator_harness.errors import UsageError
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger
from estimator_harness.precision import policy

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape|\w+_grad)/")
_SCALING_NEEDED = "With float16, the loss must be scaled"


def check(model: ModelGraph, *, has_own_hooks: bool) -> None:
    if policy.requires_scaling():
        _check_scale_sees_gradients(model, has_own_hooks=has_own_hooks)
        _check_updates_are_scaled(model)
    trainable = {variable.op for variable in tf.compat.v1.trainable_variables()}
    could_run = model.all_ops if has_own_hooks else model.ops
    if trainable and trainable.isdisjoint(
        ancestry.writers(set(could_run) - ancestry.initializers())
    ):
        logger.warning(
            "The train_op changes no trainable variable. A current Keras optimizer does that "
            "in a graph, unless it has been through context.wrap_optimizer."
        )


def _check_updates_are_scaled(model: ModelGraph) -> None:
    watched, ops = model.path.watched, model.ops
    gradients = {op for op in ops if _GRADIENT_SCOPE.search(op.name)}
    unwatched = gradients & ancestry.fed_by(ancestry.reads_input, ops, stop_at=watched)
    writers = ancestry.writers(ancestry.fed_by(unwatched.__contains__, ops, stop_at=watched))
    weights = ancestry.ancestors([model.spec.loss, *gradients], control=False)
    trainable = [variable.op for variable in tf.compat.v1.trainable_variables()]
    missed = [op for op in trainable if op in writers and op in weights]
    if missed or not watched:
        trained = f"'{missed[0].name}'" if missed else "the model"
        raise UsageError(
            f"{_SCALING_NEEDED}, but the updates that train {trained} go round that. "
            "Wrap each optimizer: optimizer = context.wrap_optimizer(optimizer). For updates that "
            "you write yourself, take the gradients with context.gradients(loss, variables)."
        )


def _check_scale_sees_gradients(model: ModelGraph, *, has_own_hooks: bool) -> None:
    path = model.path
    if path.scales_in_function:
        raise UsageError(
            "With float16, the loss scale must see whether gradients have overflowed, but they "
            "are taken inside a tf.cond, a loop or a tf.function. Take them outside it, with "
            "context.gradients, or use bfloat16."
        )
    if has_own_hooks and path.watched and not path.watched & model.ops:
        raise UsageError(
            f"{_SCALING_NEEDED}, and the scale follows the train_op's gradients, but only hooks "
            "run optimizers. Put one into the train_op, or use bfloat16."
        )
