"""Tells a loss that is summed over its batch from one that is averaged."""

import tensorflow as tf

from estimator_harness.graphs import ancestry

_DIVISIONS = frozenset({"Mean", "RealDiv", "DivNoNan", "Div", "Reciprocal"})


def is_summed(loss: tf.Tensor) -> bool:
    """Whether a sum over the input reaches `loss` with no division on the way."""
    from_input = ancestry.fed_by(ancestry.reads_input, ancestry.ancestors([loss.op], control=False))
    pending, seen = [loss.op], {loss.op}
    while pending:
        op = pending.pop()
        if op not in from_input or op.type in _DIVISIONS:
            continue
        if op.type in ("Sum", "L2Loss") and op.inputs[0].shape.rank != 0:
            return True
        parents = {tensor.op for tensor in op.inputs if tensor.shape.rank in (0, None)} - seen
        seen |= parents
        pending += parents
    return False
