"""Momentum with layer-wise adaptive rate scaling, for very large batches."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.opt.kernels import apply_kernel
from estimator_harness.compat.tf_types import Variable


class LARSOptimizer(tf.compat.v1.train.Optimizer):
    """A weight whose name has a part in `skip_list`, or a sparse gradient, gets plain momentum."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        skip_list: Sequence[str] | None = None,
        use_nesterov: bool = False,
    ) -> None:
        if momentum < 0 or weight_decay < 0:
            raise ValueError("LARSOptimizer's momentum and weight_decay must not be negative.")
        super().__init__(use_locking=False, name=name)
        self._learning_rate, self._momentum = learning_rate, momentum
        self._weight_decay, self._eeta, self._epsilon = weight_decay, eeta, epsilon
        self._skip_list, self._use_nesterov = skip_list or (), use_nesterov

    def _create_slots(self, var_list: list[Variable]) -> None:
        for var in var_list:
            self._zeros_slot(var, "momentum", self._name)

    def _rate(self, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(self._call_if_callable(self._learning_rate), dtype)

    def _apply_dense(self, grad: Any, var: Variable) -> tf.Operation:
        rate = self._rate(grad.dtype)
        if not any(part in var.name for part in self._skip_list):
            size, slope = tf.norm(var), tf.norm(grad)
            trust = self._eeta * size / (slope + self._weight_decay * size + self._epsilon)
            rate *= tf.where((size > 0) & (slope > 0), trust, 1)
            grad += self._weight_decay * var
        return self._apply_momentum("ApplyMomentum", var, lr=1.0, grad=rate * grad)

    _resource_apply_dense = _apply_dense

    def _apply_sparse(self, grad: Any, var: Variable) -> tf.Operation:
        return self._resource_apply_sparse(grad.values, var, grad.indices)

    def _resource_apply_sparse(self, grad: Any, var: Variable, indices: Any) -> tf.Operation:
        rate = self._rate(grad.dtype)
        return self._apply_momentum("SparseApplyMomentum", var, lr=rate, grad=grad, indices=indices)

    def _apply_momentum(self, kernel: str, var: Variable, **inputs: Any) -> tf.Operation:
        variables = {"var": var, "accum": self.get_slot(var, "momentum")}
        return apply_kernel(
            kernel, variables, momentum=self._momentum, use_nesterov=self._use_nesterov, **inputs
        )
