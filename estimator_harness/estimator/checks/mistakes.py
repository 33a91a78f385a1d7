"""Classic mistakes that Estimator lets pass, as far as a graph shows them."""

import re
from collections.abc import Iterator

import tensorflow as tf

from estimator_harness.compat.private import strategies
from estimator_harness.graphs import ancestry, random_ops

_Keys = tf.compat.v1.GraphKeys
_AVERAGES = re.compile(r"moving_|ExponentialMovingAverage")
_DROPOUT = re.compile(r"(^|/)dropout(_\d+)?/")


def in_training(loss: tf.Tensor, run_ops: set[tf.Operation], *, has_hooks: bool) -> Iterator[str]:
    """Yields warnings about training. `run_ops` are those of the first step and its hooks."""
    if names := _never_updated(loss.graph, run_ops, has_hooks=has_hooks):
        yield (
            f"The model builds updates that training never runs, so {_first_and_count(names)} "
            "will keep its first value. Group them with the train_op: "
            "tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS), a Keras layer's "
            "`updates`, or the result of an ExponentialMovingAverage's `apply`."
        )
    penalties = loss.graph.get_collection(_Keys.REGULARIZATION_LOSSES)
    # A resource variable's penalty is built again where it is used, so look for its name too.
    is_penalised = any("/Regularizer" in op.name for op in run_ops)
    if penalties and not is_penalised and run_ops.isdisjoint(penalty.op for penalty in penalties):
        yield (
            f"The model has regularizers, such as '{penalties[0].op.name}', that are no part of "
            "the loss. Add tf.compat.v1.losses.get_regularization_loss() to it."
        )
    loss_ops = ancestry.ancestors([loss], control=False)
    for op in ancestry.in_order(loss_ops):
        if op.type.endswith("SoftmaxCrossEntropyWithLogits") and _is_softmax(op.inputs[0].op):
            yield (
                f"'{op.name}' takes logits, but gets the result of a softmax, so the model will "
                "learn slowly. Leave the last layer's activation out."
            )
    yield from _broadcast_labels(loss_ops)


def in_validation(ops: set[tf.Operation]) -> Iterator[str]:
    """Yields warnings about the `ops` that one batch of a validation runs."""
    for op in ancestry.in_order(ops):
        if random_ops.is_random(op.type) and _DROPOUT.search(op.name) and _always_drops(op, ops):
            yield (
                f"Dropout is on in validation ('{op.name}'). If that is not meant, apply it only "
                "where mode is TRAIN."
            )
            return


def _always_drops(op: tf.Operation, ops: set[tf.Operation]) -> bool:
    """Whether the dropout has a constant rate above zero, and is outside any branch."""
    scope = op.name[: _DROPOUT.search(op.name).end()]  # type: ignore[union-attr]
    masks = [op for op in ops if op.type == "GreaterEqual" and op.name.startswith(scope)]
    is_in_branch = not op.graph.is_fetchable(op)
    return not is_in_branch and any(tf.get_static_value(mask.inputs[1]) for mask in masks)


def _never_updated(graph: tf.Graph, run_ops: set[tf.Operation], *, has_hooks: bool) -> list[str]:
    ops = set(graph.get_operations())
    variables = strategies.components(graph.get_collection(_Keys.GLOBAL_VARIABLES))
    trained = strategies.components(graph.get_collection(_Keys.TRAINABLE_VARIABLES))
    trainable = {variable.op for variable in trained}
    initializers = ancestry.ancestors(variable.initializer for variable in variables)
    updates = tf.nest.flatten(graph.get_collection(_Keys.UPDATE_OPS))
    declared = ancestry.ancestors(
        update for update in updates if isinstance(update, tf.Operation | tf.Tensor | tf.Variable)
    )
    from_input = ancestry.fed_by(ancestry.reads_input, ops)
    from_weights = ancestry.fed_by(trainable.__contains__, ops)
    updated = ancestry.writers(run_ops)
    writers = ancestry.writers(ops - initializers)

    def is_forgotten(variable: tf.Operation, writer: tf.Operation) -> bool:
        if _AVERAGES.search(variable.name):
            return writer in from_input or writer in from_weights
        return writer in declared or (writer in from_input and not has_hooks)

    return [
        variable.op.name
        for variable in variables
        if variable.op not in updated
        and variable.op not in trainable
        and any(is_forgotten(variable.op, writer) for writer in writers.get(variable.op, ()))
    ]


def _is_softmax(op: tf.Operation) -> bool:
    while op.type in ("Identity", "Reshape", "Cast"):
        op = op.inputs[0].op
    return op.type == "Softmax"


def _broadcast_labels(loss_ops: set[tf.Operation]) -> Iterator[str]:
    from_input = ancestry.fed_by(ancestry.reads_input, loss_ops)
    from_weights = ancestry.fed_by(lambda op: op.type.startswith("Var"), loss_ops)
    for op in ancestry.in_order(loss_ops):
        sources = {tensor.op for tensor in op.inputs}
        if op.type in ("Sub", "SquaredDifference") and sources <= from_input:
            shapes = [tensor.shape for tensor in op.inputs]
            flat, column = sorted(shapes, key=lambda shape: shape.rank or 0)
            is_square = (flat.rank, column.rank) == (1, 2) and column[1] == 1 and flat[0] != 1
            if is_square and sum(tensor.op in from_weights for tensor in op.inputs) == 1:
                yield (
                    f"'{op.name}' takes the shapes {flat} and {column}, and so compares every "
                    "prediction with every label. Reshape one to match the other."
                )


def _first_and_count(names: list[str]) -> str:
    more = f", like {len(names) - 1} more," if len(names) > 1 else ""
    return f"'{names[0]}'{more}"
