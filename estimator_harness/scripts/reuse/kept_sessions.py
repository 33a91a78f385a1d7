"""Whether a session can serve another call, and is worth keeping for one."""

from collections.abc import Collection, Sequence

import psutil
import tensorflow as tf

from estimator_harness.graphs import ancestry, file_reads, random_ops

# These resources last for one batch.
_TEMPORARY = ("TensorArray", "Stack", "TemporaryVariable")
# Between calls, a session may take this share of the machine's memory.
_MAX_MEMORY_SHARE = 0.05


def repeats(
    ops: set[tf.Operation], table_ops: set[tf.Operation], variables: Sequence[tf.Variable]
) -> bool:
    """Whether loading the variables makes a session that has run a model's ops as good as new."""
    types, own = ancestry.op_types(ops), {variable.op for variable in variables}
    return (
        not any("PyFunc" in name or random_ops.is_random(name) for name in types)
        and not any(map(ancestry.has_hidden_state, types))
        and not any(map(ancestry.reads_input, ops))
        and not file_reads.may_go_stale(ops)
        and table_ops.isdisjoint(own)
        and all(
            state in own or state.type.startswith(_TEMPORARY)
            for state in ancestry.writers(ops - table_ops)
        )
    )


def is_small(graph: tf.Graph, variables: Collection[tf.Variable]) -> bool:
    """Stock frees a session's memory after each call, and the next one may need it."""
    constants = [op.outputs[0] for op in graph.get_operations() if op.type == "Const"]
    size = sum(
        (held.shape.num_elements() or 0) * held.dtype.size for held in (*variables, *constants)
    )
    fits = size < _MAX_MEMORY_SHARE * psutil.virtual_memory().total
    return bool(fits and not tf.config.get_visible_devices("GPU"))
