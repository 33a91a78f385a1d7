"""The loss of a whole batch, and its gradient, from the slices that the workers hold.

The workers add up the loss's reductions, and each runs a copy of its tail on those totals. The
copy's derivatives then say how much each of a worker's own reductions counts.
"""

from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat import gradients
from estimator_harness.graphs.batch_reductions import LossParts


class GlobalLoss:
    def __init__(
        self, loss: tf.Tensor, parts: LossParts, collective: Collective, weight: tf.Tensor
    ) -> None:
        """`weight` is how much this worker's rows count in a sum over the workers."""
        self._collective = collective
        # Each tensor that the tail reads, with its value for the whole batch, and the derivative
        # of that value by the tensor.
        self._inputs: list[tuple[tf.Tensor, tf.Tensor, Any]] = []
        with tf.name_scope("harness_global_loss"):
            self._add_reductions(parts.reductions, weight)
            # Every worker has them, and they count once.
            once = float(collective.rank == 0)
            for leaf in parts.leaves:
                self._inputs.append((leaf, tf.identity(leaf), once))
            values = {own.ref(): whole for own, whole, _ in self._inputs}
            for op in parts.tail:
                copy = gradients.copy_with_inputs(op, [values[each.ref()] for each in op.inputs])
                values.update(zip((each.ref() for each in op.outputs), copy.outputs, strict=True))
        self.value: tf.Tensor = values[loss.ref()]

    def _add_reductions(self, reductions: list[tf.Tensor], weight: tf.Tensor) -> None:
        if not reductions:
            return
        # Only a mean depends on its number of values.
        counts = [
            tf.cast(tf.size(each.op.inputs[0]) if each.op.type == "Mean" else 1, tf.float64)
            for each in reductions
        ]
        terms = []
        for reduction, count in zip(reductions, counts, strict=True):
            own = tf.reshape(tf.cast(reduction, tf.float64), [-1])
            terms += [tf.math.multiply_no_nan(own, weight * count), [weight * count]]
        sizes = [size for each in reductions for size in (each.shape.num_elements(), 1)]
        sums = tf.split(self._collective.sum(tf.stop_gradient(tf.concat(terms, 0))), sizes)
        for index, (reduction, count) in enumerate(zip(reductions, counts, strict=True)):
            total, share = sums[2 * index], weight
            if reduction.op.type == "Mean":
                all_count = sums[2 * index + 1][0]
                total, share = total / all_count, tf.math.divide_no_nan(weight * count, all_count)
            total = tf.reshape(tf.cast(total, reduction.dtype), reduction.shape)
            if reduction.op.type == "Shape":
                total = tf.concat([total[:1], reduction[1:]], 0)
            self._inputs.append((reduction, tf.identity(total), share))

    def targets(self, weight: Any) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Tensors with weights, whose gradient has the whole batch's as its mean over workers."""
        inputs = [each for each in self._inputs if each[0].dtype.is_floating]
        wholes = [whole for _, whole, _ in inputs]
        with tf.name_scope("harness_global_loss"):
            slopes = tf.gradients(self.value, wholes, weight, stop_gradients=wholes)
            return [
                (
                    own,
                    tf.convert_to_tensor(slope) * tf.cast(share * self._collective.size, own.dtype),
                )
                for (own, _, share), slope in zip(inputs, slopes, strict=True)
                if slope is not None
            ]
