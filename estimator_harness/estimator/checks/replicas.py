"""Starts the workers' weights equal, and checks that they stay so."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import InconsistentState
from estimator_harness.gradients.gradient_path import is_shard

# Without op determinism, equal updates may differ in their last bits.
_TOLERANCE = 1e-4
_BROADCAST_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64, tf.bool)


def broadcast_op(variables: Sequence[tf.Variable], collective: Collective) -> tf.Operation:
    """Gives every worker rank 0's variables."""
    sendable = [variable for variable in variables if variable.dtype.base_dtype in _BROADCAST_TYPES]
    sent = sendable if collective.size > 1 else []
    values = collective.broadcast([variable.read_value() for variable in sent])
    return tf.group(*(variable.assign(value) for variable, value in zip(sent, values, strict=True)))


class DriftCheck:
    def __init__(
        self, variables: Sequence[tf.Variable], collective: Collective, *, bit_exact: bool
    ) -> None:
        self._collective = collective
        self._bit_exact = bit_exact
        trainable = {variable.op for variable in tf.compat.v1.trainable_variables()}
        self._digests = {
            variable.op.name: self._digest(variable)
            for variable in variables
            if collective.size > 1 and variable.op in trainable and not is_shard(variable)
        }

    def _digest(self, variable: tf.Variable) -> tf.Tensor:
        if self._bit_exact:
            return tf.fingerprint(tf.reshape(variable, [1, -1]))
        values = tf.cast(variable, tf.float64)
        return tf.stack([tf.reduce_sum(tf.nn.relu(sign * values)) for sign in (1, -1)])

    def run(self, session: Session, step: int) -> None:
        if not self._digests:
            return
        first, *others = self._collective.all_gather_object("digests", session.run(self._digests))
        tolerance = 0 if self._bit_exact else _TOLERANCE
        for rank, other in enumerate(others, start=1):
            for name, digest in first.items():
                if not np.allclose(digest, other[name], rtol=tolerance, atol=0, equal_nan=True):
                    raise InconsistentState(
                        f"The workers have drifted apart: at step {step}, '{name}' differs "
                        f"between workers 0 and {rank}, so no checkpoint was saved. A hook or an "
                        "op changes it outside a wrapped optimizer; make that the same on all."
                    )
