"""Classic mistakes that Estimator lets pass, as far as a graph shows them."""

import re
from collections.abc import Iterator

import tensorflow as tf

from estimator_harness.graphs import ancestry, random_ops

_Keys = tf.compat.v1.GraphKeys
_AVERAGES = re.compile(r"moving_|ExponentialMovingAverage")
_DROPOUT = re.compile(r"(^|/)dropout(_\d+)?/")


def in_training(loss: tf.Tensor, run_ops: set[tf.Operation], *, has_hooks: bool) -> Iterator[str]:
    """`run_ops` are those that the first step and its hooks have run."""
    if names := _never_updated(loss.graph, run_ops, has_hooks=has_hooks):
        yield (
            f"The model builds updates that training never runs, so {_some(names)} will keep its "
            "first value. Group them with the train_op: tf.compat.v1.get_collection("
            "tf.compat.v1.GraphKeys.UPDATE_OPS), a Keras layer's `updates`, or the result of "
            "an ExponentialMovingAverage's `apply`."
        )
    penalties = loss.graph.get_collection(_Keys.REGULARIZATION_LOSSES)
    # That of a resource variable is built again where it is used.
    is_penalised = any("/Regularizer" in op.name for op in run_ops)
    if penalties and not is_penalised and run_ops.isdisjoint(each.op for each in penalties):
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
    """`ops` are those that one batch of a validation runs."""
    for op in ancestry.in_order(ops):
        if random_ops.is_random(op.type) and _DROPOUT.search(op.name) and _always_drops(op, ops):
            yield (
                f"Dropout is on in validation ('{op.name}'). If that is not meant, apply it only "
                "where mode is TRAIN."
            )
            return


def _always_drops(op: tf.Operation, ops: set[tf.Operation]) -> bool:
    """Not if a tensor gives the rate, or a branch decides."""
    scope = op.name[: _DROPOUT.search(op.name).end()]  # type: ignore[union-attr]
    masks = [each for each in ops if each.type == "GreaterEqual" and each.name.startswith(scope)]
    is_in_branch = not op.graph.is_fetchable(op)
    return not is_in_branch and any(tf.get_static_value(each.inputs[1]) for each in masks)


def _never_updated(graph: tf.Graph, run_ops: set[tf.Operation], *, has_hooks: bool) -> list[str]:
    ops = set(graph.get_operations())
    variables = graph.get_collection(_Keys.GLOBAL_VARIABLES)
    trainable = {each.op for each in graph.get_collection(_Keys.TRAINABLE_VARIABLES)}
    initializers = ancestry.ancestors(each.initializer for each in variables)
    updates = tf.nest.flatten(graph.get_collection(_Keys.UPDATE_OPS))
    declared = ancestry.ancestors(
        each for each in updates if isinstance(each, tf.Operation | tf.Tensor | tf.Variable)
    )
    from_input = ancestry.fed_by(ancestry.reads_input, ops)
    from_weights = ancestry.fed_by(trainable.__contains__, ops)
    updated, writers = ancestry.writers(run_ops), ancestry.writers(ops - initializers)

    def is_forgotten(variable: tf.Operation, writer: tf.Operation) -> bool:
        if _AVERAGES.search(variable.name):
            return writer in from_input or writer in from_weights
        return writer in declared or (writer in from_input and not has_hooks)

    return [
        each.op.name
        for each in variables
        if each.op not in updated
        and each.op not in trainable
        and any(is_forgotten(each.op, writer) for writer in writers.get(each.op, ()))
    ]


def _is_softmax(op: tf.Operation) -> bool:
    while op.type in ("Identity", "Reshape", "Cast"):
        op = op.inputs[0].op
    return op.type == "Softmax"


def _broadcast_labels(loss_ops: set[tf.Operation]) -> Iterator[str]:
    from_input = ancestry.fed_by(ancestry.reads_input, loss_ops)
    from_weights = ancestry.fed_by(lambda op: op.type.startswith("Var"), loss_ops)
    for op in ancestry.in_order(loss_ops):
        if op.type in ("Sub", "SquaredDifference") and from_input >= {t.op for t in op.inputs}:
            flat, column = sorted((each.shape for each in op.inputs), key=lambda s: s.rank or 0)
            is_square = (flat.rank, column.rank) == (1, 2) and column[1] == 1 and flat[0] != 1
            if is_square and sum(each.op in from_weights for each in op.inputs) == 1:
                yield (
                    f"'{op.name}' takes the shapes {flat} and {column}, and so compares every "
                    "prediction with every label. Reshape one to match the other."
                )


def _some(names: list[str]) -> str:
    return f"'{names[0]}'" + (f", like {len(names) - 1} more," if names[1:] else "")
