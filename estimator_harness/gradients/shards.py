"""What an update of a table's shard may and may not do."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from estimator_harness.compat.tf_types import Optimizer
from estimator_harness.errors import UsageError
from estimator_harness.gradients.gradient_path import Pairs, is_shard
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger

_CLIPPING_OPTIONS = ("clipnorm", "global_clipnorm", "clipvalue")
_NORMS = frozenset({"Sum", "L2Loss", "Mean", "Max", "EuclideanNorm"})


def check_update(optimizer: Optimizer, pairs: Pairs, *, has_own_scale: bool) -> None:
    """Refuses what would make a table's training depend on the number of workers."""
    for gradient, variable in pairs:
        if gradient is None or not is_shard(variable):
            continue
        name = variable.op.name
        if not isinstance(gradient, tf.IndexedSlices):
            raise UsageError(
                f"The table '{name}' has a dense gradient, as from a penalty on all its rows, but "
                "a worker has only its shard. Put the penalty on the vectors that are looked up."
            )
        if any(getattr(optimizer, option, None) for option in _CLIPPING_OPTIONS):
            raise _no_clipping(name)
        if has_own_scale:
            raise UsageError(
                f"A stock loss-scale optimizer would see one shard of '{name}' alone. "
                "Use eh.precision.configure_optimizer, or the config's precision."
            )


def check_unclipped(
    name: str, gradient_ops: set[tf.Operation], train_ops: set[tf.Operation]
) -> None:
    """Refuses a train_op that clips the gradient that `gradient_ops` give, or takes its norm."""
    for op in ancestry.fed_by(gradient_ops.__contains__, train_ops):
        is_norm = op.type in _NORMS and op.outputs[0].shape.num_elements() == 1
        if (is_norm and op.outputs[0].dtype.is_floating) or "clip_by_value" in op.name:
            raise _no_clipping(name)


def _no_clipping(name: str) -> UsageError:
    return UsageError(
        f"Clipping would see one worker's share of the gradient of the table '{name}'. Clip the "
        "other variables only; split_embedding_variable_from_others finds them."
    )


@contextlib.contextmanager
def warning_of_sweeps(optimizer: Optimizer, pairs: Pairs) -> Iterator[None]:
    """Warns if the ops made in the block compute anything that is the size of a whole shard."""
    shards = [
        variable for gradient, variable in pairs if is_shard(variable) and gradient is not None
    ]
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations()) if shards else 0
    yield
    if not shards:
        return
    new_ops = set(graph.get_operations()[before:])
    variables = tf.compat.v1.global_variables()
    initializers = ancestry.ancestors(variable.initializer for variable in variables)
    inputs = (tensor for op in new_ops - initializers for tensor in op.inputs)
    shapes = {tuple(tensor.shape) for tensor in inputs if tensor.shape.rank == 2}
    dense = [variable for _, variable in pairs if not is_shard(variable)]
    # The other use of this op, to sum a gradient's duplicate rows, takes a Unique's second output.
    densifies = any(
        op.type == "UnsortedSegmentSum"
        and (op.inputs[1].op.type, op.inputs[1].value_index) != ("Unique", 1)
        for op in new_ops
    )
    for shard in shards:
        if shard.grows and densifies:
            raise UsageError(
                f"{type(optimizer).__name__} makes the gradient of '{shard.op.name}' dense, "
                "which a dynamic table's can't be. Use the one in tf.keras.optimizers.legacy."
            )
        # A dense variable of the very same shape would be mistaken for it.
        if tuple(shard.shape) in shapes - {tuple(variable.shape) for variable in dense}:
            logger.warning(
                "%s sweeps the whole table '%s' at every step. With Adagrad, "
                "eh.embedding.LazyAdam, or the SGD and Ftrl of tf.keras.optimizers.legacy, a step "
                "costs only its own rows.",
                type(optimizer).__name__,
                shard.op.name,
            )
