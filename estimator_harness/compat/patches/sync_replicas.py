"""Takes the place of SyncReplicasOptimizer's accumulators, token queue and thread."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches import patching, table

# Takes `replicas_to_aggregate` and this worker's gradients, and returns their means.
Aggregate = Callable[[int, list[Any]], list[Any]]


@contextlib.contextmanager
def aggregated_by(aggregate: Aggregate) -> Iterator[None]:
    def apply_gradients(
        optimizer: Any, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        if global_step is None:
            raise ValueError("Global step is required to check staleness")
        patching.override(
            optimizer,
            chief_init_op=tf.no_op(),
            local_step_init_op=tf.no_op(),
            ready_for_local_init_op=tf.constant([], tf.string),
        )
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        means = aggregate(optimizer._replicas_to_aggregate, [gradient for gradient, _ in pairs])
        variables = [variable for _, variable in pairs]
        with tf.compat.v1.get_default_graph().name_scope(""):  # As stock names the slots.
            update = optimizer._opt.apply_gradients(zip(means, variables, strict=True), global_step)
            if optimizer._variable_averages is None:
                return update
            with tf.control_dependencies([update]):
                return optimizer._variable_averages.apply(optimizer._variables_to_average)

    def do_nothing(*_: Any) -> None:
        pass

    idle_runner = types.SimpleNamespace(create_threads=lambda *_, **__: [])
    wrappers: dict[str, patching.Wrapper] = {
        "SyncReplicasOptimizer.apply_gradients": lambda _: apply_gradients,
        "SyncReplicasOptimizer.get_chief_queue_runner": lambda _: lambda _: idle_runner,
        "SyncReplicasOptimizer.get_init_tokens_op": lambda _: lambda *_, **__: tf.no_op(),
        "_SyncReplicasOptimizerHook.begin": lambda _: do_nothing,
        "_SyncReplicasOptimizerHook.after_create_session": lambda _: do_nothing,
    }
    with patching.wrapping(table.SYNC_REPLICAS, wrappers):
        yield
