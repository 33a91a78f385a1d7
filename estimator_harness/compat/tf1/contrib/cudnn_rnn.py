"""The cells that run, on any device, the weights that `CudnnLSTM` and `CudnnGRU` have saved."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf1.contrib.rnn import LSTMBlockCell

v1 = tf.compat.v1


class CudnnCompatibleLSTMCell(LSTMBlockCell):
    def __init__(self, num_units: int, reuse: Any = None) -> None:
        super().__init__(num_units, forget_bias=0, reuse=reuse, name="cudnn_compatible_lstm_cell")


class CudnnCompatibleGRUCell(tf.compat.v1.nn.rnn_cell.GRUCell):
    """Applies the reset gate after the state's projection, where GRUCell does so before it."""

    def __init__(self, num_units: int, reuse: Any = None, kernel_initializer: Any = None) -> None:
        super().__init__(num_units, reuse=reuse, kernel_initializer=kernel_initializer)

    def build(self, inputs_shape: Any) -> None:
        units, depth = self._num_units, tf.compat.dimension_value(inputs_shape[1])
        if depth is None:
            raise ValueError(f"The cell must know the depth of its inputs: {inputs_shape}.")
        self._gates = self._add_layer("gates", depth + units, 2 * units, bias=1)
        self._from_input = self._add_layer("candidate/input_projection", depth, units, bias=0)
        self._from_state = self._add_layer("candidate/hidden_projection", units, units, bias=0)
        self.built = True

    def _add_layer(self, name: str, depth: int, units: int, bias: float) -> list[Any]:
        return [
            self.add_weight(f"{name}/kernel", [depth, units], initializer=self._kernel_initializer),
            self.add_weight(f"{name}/bias", [units], initializer=v1.constant_initializer(bias)),
        ]

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        affine = v1.nn.xw_plus_b
        gates = tf.sigmoid(affine(tf.concat([inputs, state], 1), *self._gates))
        reset, update = tf.split(gates, 2, axis=1)
        candidate = affine(inputs, *self._from_input) + reset * affine(state, *self._from_state)
        state = update * state + (1 - update) * tf.tanh(candidate)
        return state, state
