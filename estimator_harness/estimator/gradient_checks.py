"""Finds the ways in which a train_op would not do what the config says."""

import re
from collections.abc import Iterable

import tensorflow as tf

from estimator_harness.config.schema import Config
from estimator_harness.embedding.table import INSERTION
from estimator_harness.errors import UsageError
from estimator_harness.estimator.train_graph import ModelGraph
from estimator_harness.graphs import ancestry, losses
from estimator_harness.logs import logger
from estimator_harness.precision import policy

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape|\w+_grad)/")
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})


def check(model: ModelGraph, config: Config, *, has_own_hooks: bool) -> set[tf.Operation]:
    """Returns the trainable variables that are no weights, but each worker's own state."""
    path, ops, loss = model.path, model.ops, model.spec.loss
    sharing = f"accumulate_steps={config.accumulate_steps}"
    if config.workers > 1 and not config.auto_wrap:
        sharing = f"workers={config.workers}"
    worker_state = set()
    is_auto = model.auto_wrap is not None
    # What auto_wrap can't average, it has every worker compute alike.
    shares = config.accumulate_steps if is_auto else path.shares
    if shares > 1 or policy.requires_scaling():
        need = f"{sharing}, gradients must be averaged"
        need = need if path.shares > 1 else "float16, the loss must be scaled"
        worker_state = _check_updates(model, config, need)
        _check_optimizers_in_hooks(model, config, need, has_own_hooks=has_own_hooks)
    if config.accumulate_steps > 1 and ancestry.ancestors([loss]) & path.reduced:
        raise UsageError(
            "With accumulate_steps, the loss is read for each batch and the update is made once, "
            "but this loss waits for the update. Return the loss without that control dependency."
        )
    trainable = {each.op for each in tf.compat.v1.trainable_variables()}
    could_run = loss.graph.get_operations() if has_own_hooks else ops
    if trainable and trainable.isdisjoint(
        ancestry.writers(set(could_run) - ancestry.initializers())
    ):
        logger.warning(
            "The train_op changes no trainable variable. A current Keras optimizer does that "
            "in a graph, unless it has been through context.wrap_optimizer."
        )
    if path.reduced_late and not is_auto:
        logger.warning(
            "The model takes its gradients itself, and they are averaged in apply_gradients. With "
            "%s, anything that it does to them before, such as clipping, sees only a share of the "
            "batch. Take them with context.gradients(loss, variables).",
            sharing,
        )
    if shares > 1 and losses.is_summed(loss):
        logger.warning(
            "The loss seems to be a sum over the batch, but gradients are averaged: with %s they "
            "are 1/%d of the whole batch's. Make the loss a mean, as with "
            "loss_reduction=SUM_OVER_BATCH_SIZE.",
            sharing,
            shares,
        )
    return worker_state


def _check_updates(model: ModelGraph, config: Config, need: str) -> set[tf.Operation]:
    """Looks at each trainable variable that a value of this one batch changes."""
    path, ops = model.path, model.ops
    local = path.local_ops(ops)
    local_writers = ancestry.writers(op for op in local if INSERTION not in op.name)
    gradients = {op for op in ops if _GRADIENT_SCOPE.search(op.name)}
    from_gradients = ancestry.fed_by(gradients.__contains__, ops, stop_at=path.reduced)
    weights = ancestry.ancestors([model.spec.loss, *gradients], control=False)
    worker_state = set()
    for variable in tf.compat.v1.trainable_variables():
        name, writers = variable.op.name, local_writers.get(variable.op, [])
        if name in path.updated_in_functions:
            _check_branches(name, writers, local, config)
            writers = [op for op in writers if not ancestry.calls_function(op)]
        if not writers:
            continue
        if variable.op in weights and any(op in from_gradients or _applies(op) for op in writers):
            raise _missing_wrapper(need, f"'{name}'")
        if not path.has_updates:
            raise _missing_wrapper(need, f"'{name}'")
        worker_state.add(variable.op)
        if variable.op in weights and path.shares > 1:
            _note_state(name, config)
    if not path.has_updates:
        raise _missing_wrapper(need, "the model")
    return worker_state


def _applies(op: tf.Operation) -> bool:
    return any("Apply" in name for name in ancestry.op_types([op]))


def _missing_wrapper(need: str, trained: str) -> UsageError:
    return UsageError(
        f"With {need}, but the updates that train {trained} go round that. Wrap each optimizer: "
        "optimizer = context.wrap_optimizer(optimizer). For updates that you write yourself, take "
        "the gradients with context.gradients(loss, variables)."
    )


def _check_branches(
    name: str, writers: Iterable[tf.Operation], local: set[tf.Operation], config: Config
) -> None:
    if config.workers > 1 and any(
        op.type in _BRANCHES and op.inputs[0].op in local for op in writers
    ):
        raise UsageError(
            f"With workers={config.workers}, all must take the same branch, but the tf.cond that "
            f"updates '{name}' depends on a worker's own batch or on a random number. Choose the "
            "branch by the global step."
        )


def _note_state(name: str, config: Config) -> None:
    cause = f"'{name}' is state that each batch sets, as a stateful RNN's is"
    if config.accumulate_steps > 1:
        raise UsageError(
            f"accumulate_steps cuts a batch into pieces, but {cause}, so each piece would start "
            "from the state of another's rows. Leave accumulate_steps at 1."
        )
    logger.warning("%s. Each worker keeps its own, and rank 0's is validated and exported.", cause)


def _check_optimizers_in_hooks(
    model: ModelGraph, config: Config, need: str, *, has_own_hooks: bool
) -> None:
    path, graph = model.path, model.spec.loss.graph
    if path.scales_in_function:
        raise UsageError(
            "With float16, the loss scale must see whether gradients have overflowed, but they "
            "are taken inside a tf.cond, a loop or a tf.function. Take them outside it, with "
            "context.gradients, or use bfloat16."
        )
    if not has_own_hooks:
        return
    from_gradients = ancestry.fed_by(path.reduced.__contains__, set(graph.get_operations()))
    if not ancestry.state_writers(from_gradients - model.ops):
        return
    if config.accumulate_steps > 1:
        raise UsageError(
            "accumulate_steps can't add up the gradients of an optimizer that a hook runs. Put "
            "its update into the train_op, or leave accumulate_steps at 1."
        )
    if policy.requires_scaling() and not path.reduced & model.ops:
        raise UsageError(
            f"With {need}, and the scale follows the train_op's gradients, but only hooks run "
            "optimizers. Put one into the train_op, or use bfloat16."
        )
