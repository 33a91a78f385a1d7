"""`tf.keras.experimental.PeepholeLSTMCell`."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.early_tf2 import keras_modules

_LSTMCell: Any = keras_modules.load("layers.rnn.lstm").LSTMCell


class PeepholeLSTMCell(_LSTMCell):
    """An LSTM cell whose three gates also see its state."""

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "hard_sigmoid",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("implementation", 1)
        super().__init__(units, activation, recurrent_activation, *args, **kwargs)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        # Each gets a copy, since one initializer would now give all three the same values.
        start = tf.keras.initializers.serialize(self.kernel_initializer)
        self._peepholes = [
            self.add_weight(f"{gate}_gate_peephole_weights", [self.units], initializer=start)
            for gate in ("input", "forget", "output")
        ]

    def _compute_carry_and_output(self, x: Any, h_tm1: Any, c_tm1: Any) -> Any:
        kernels = tf.split(self.recurrent_kernel, 4, axis=1)
        sums = [
            own + tf.matmul(h, kernel) for own, h, kernel in zip(x, h_tm1, kernels, strict=True)
        ]
        return self._compute_carry_and_output_fused(sums, c_tm1)

    def _compute_carry_and_output_fused(self, z: Any, c_tm1: Any) -> Any:
        entering, keeping, candidate, leaving = z
        gate, (to_entering, to_keeping, to_leaving) = self.recurrent_activation, self._peepholes
        c = gate(keeping + to_keeping * c_tm1) * c_tm1
        c += gate(entering + to_entering * c_tm1) * self.activation(candidate)
        return c, gate(leaving + to_leaving * c)
