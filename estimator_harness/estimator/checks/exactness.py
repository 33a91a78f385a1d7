"""Finds the state of a training graph that no checkpoint holds."""

from collections.abc import Iterator

import tensorflow as tf

from estimator_harness.graphs import ancestry, random_ops


def inexact_causes(
    ops: set[tf.Operation], *, replaced: set[tf.Operation], saved: set[tf.Operation]
) -> Iterator[str]:
    """Yields why a resume of `ops` may not be exact.

    Args:
        replaced: The random ops that have been made stateless.
        saved: The variables and tables that a checkpoint holds.
    """
    in_model = [op for op in ops - replaced if not ancestry.reads_input(op)]
    # What an iterator calls belongs to the input, which a resume replays.
    types = ancestry.op_types(op for op in in_model if op.type != "OneShotIterator")
    if unreached := sorted(filter(random_ops.is_random, types)):
        yield (
            f"the model has random ops whose state can't be saved ({', '.join(unreached)}), such "
            "as samplers and those in a tf.function, a tf.cond or a loop; use "
            "tf.random.stateless_* ops keyed on the global step there"
        )
    if any(_pools_at_random(op) for op in in_model):
        yield (
            "the model has unseeded fractional pooling, whose regions no seed can vary from step "
            "to step (give it a seed to pool the same regions at every step)"
        )
    if "Timestamp" in types:
        yield "the model reads the clock with tf.timestamp"
    if types & ancestry.PYTHON_OPS:
        yield (
            "the model calls a Python function, whose state can't be saved (if it has none, "
            "use tf.numpy_function with stateful=False)"
        )
    if any(op.type == "Placeholder" for op in ops):
        yield "a hook feeds the model, and only the state of an eh.RunHook is saved"
    if any("Unstage" in name for name in types):
        yield "a StagingArea holds values between steps (use a Dataset's prefetch instead)"
    written = ancestry.state_writers(ops)
    updates = [op for state in written.keys() & saved for op in written[state]]
    used = ancestry.ancestors(updates, control=False)
    for state in ancestry.in_order((written.keys() & used) - saved):
        yield (
            f"training changes and uses '{state.name}', which is in no collection that is saved "
            "(make it a global variable, or a table with checkpoint=True)"
        )


def _pools_at_random(op: tf.Operation) -> bool:
    is_pooling = op.type in ("FractionalMaxPool", "FractionalAvgPool")
    return is_pooling and not (op.get_attr("seed") or op.get_attr("seed2"))
