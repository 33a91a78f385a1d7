"""What an update of a table's shard may and may not do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.distributed.gradients import Pairs, is_shard
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry
from estimator_harness.logs import logger

_NORMS = frozenset({"Sum", "L2Loss", "Mean", "Max", "EuclideanNorm"})


def check_update(optimizer: Any, pairs: Pairs, *, has_own_scale: bool) -> None:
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
        if getattr(optimizer, "clipnorm", None) or getattr(optimizer, "global_clipnorm", None):
            raise _no_norms(name)
        if has_own_scale:
            raise UsageError(
                f"A stock loss-scale optimizer would see one shard of '{name}' alone. "
                "Use eh.precision.configure_optimizer, or the config's precision."
            )


def check_no_norms(
    name: str, gradient_ops: set[tf.Operation], train_ops: set[tf.Operation]
) -> None:
    """Refuses a train_op that takes a norm of a shard's gradient, which `gradient_ops` give."""
    for op in ancestry.fed_by(gradient_ops.__contains__, train_ops):
        if (
            op.type in _NORMS
            and op.outputs[0].dtype.is_floating
            and op.outputs[0].shape.num_elements() == 1
        ):
            raise _no_norms(name)


def _no_norms(name: str) -> UsageError:
    return UsageError(
        f"Clipping by norm would see one worker's shard of the table '{name}' alone. Clip the "
        "other variables only (see split_embedding_variable_from_others), or clip by value."
    )


@contextlib.contextmanager
def warning_of_sweeps(optimizer: Any, pairs: Pairs) -> Iterator[None]:
    """Warns if the ops made meanwhile compute anything that is the size of a whole shard."""
    shards = [
        variable for gradient, variable in pairs if is_shard(variable) and gradient is not None
    ]
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations()) if shards else 0
    yield
    if not shards:
        return
    new_ops = set(graph.get_operations()[before:])
    initializers = ancestry.ancestors(each.initializer for each in tf.compat.v1.global_variables())
    inputs = (tensor for op in new_ops - initializers for tensor in op.inputs)
    shapes = {tuple(each.shape) for each in inputs if each.shape.rank == 2}
    dense = [variable for _, variable in pairs if not is_shard(variable)]
    for shard in shards:
        # A dense variable of the very same shape would be mistaken for it.
        if tuple(shard.shape) in shapes - {tuple(variable.shape) for variable in dense}:
            logger.warning(
                "%s sweeps the whole table '%s' at every step. With SGD, Adagrad, a legacy Ftrl or "
                "eh.embedding.LazyAdam, and no weight decay, a step costs only its own rows.",
                type(optimizer).__name__,
                shard.op.name,
            )
