"""The parts of `tf.contrib.rnn` that `tf.nn` can express, with the same variable names."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf1 import private_modules

v1 = tf.compat.v1
LayerRNNCell = private_modules.module("python.ops.rnn_cell_impl").LayerRNNCell


class LSTMBlockCell(tf.compat.v1.nn.rnn_cell.LSTMCell):
    """It was LSTMCell as one op, with the same variables and gates."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: Any = None,
        reuse: Any = None,
        name: str = "lstm_cell",
    ) -> None:
        super().__init__(
            num_units,
            use_peepholes=use_peephole,
            cell_clip=cell_clip if cell_clip is not None and cell_clip > 0 else None,
            forget_bias=forget_bias,
            dtype=dtype,
            reuse=reuse,
            name=name,
        )

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, Any]:
        c, h = state
        gates = tf.nn.bias_add(tf.matmul(tf.concat([inputs, h], 1), self._kernel), self._bias)
        entering, candidate, keeping, leaving = tf.split(gates, 4, axis=1)
        if self._use_peepholes:
            entering, keeping = entering + self._w_i_diag * c, keeping + self._w_f_diag * c
        c = tf.sigmoid(keeping + self._forget_bias) * c + tf.sigmoid(entering) * tf.tanh(candidate)
        if self._cell_clip is not None:
            # The op's gradient went through the clip as if it weren't there.
            clipped = tf.clip_by_value(c, -self._cell_clip, self._cell_clip)
            c = tf.stop_gradient(clipped) + (c - tf.stop_gradient(c))
        if self._use_peepholes:
            leaving += self._w_o_diag * c
        h = tf.sigmoid(leaving) * tf.tanh(c)
        return h, v1.nn.rnn_cell.LSTMStateTuple(c, h)


class LayerNormBasicLSTMCell(tf.compat.v1.nn.rnn_cell.RNNCell):
    """Normalizes each gate and the state, and drops out parts of the candidate state."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Any = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: Any = None,
    ) -> None:
        """`input_size` had no effect in TensorFlow 1.15 either."""
        super().__init__(_reuse=reuse)
        self._num_units, self._forget_bias, self._activation = num_units, forget_bias, activation
        self._layer_norm, self._norm_gain, self._norm_shift = layer_norm, norm_gain, norm_shift
        self._keep_prob, self._seed = dropout_keep_prob, dropout_prob_seed

    @property
    def state_size(self) -> Any:
        return v1.nn.rnn_cell.LSTMStateTuple(self._num_units, self._num_units)

    @property
    def output_size(self) -> int:
        return self._num_units

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, Any]:
        c, h = state
        gates = _linear(tf.concat([inputs, h], 1), 4 * self._num_units)
        if not self._layer_norm:
            gates += v1.get_variable("bias", [4 * self._num_units], gates.dtype)
        scopes = ("input", "transform", "forget", "output")
        entering, candidate, keeping, leaving = map(self._norm, tf.split(gates, 4, axis=1), scopes)
        candidate = self._activation(candidate)
        if tf.is_tensor(self._keep_prob) or self._keep_prob < 1:
            candidate = tf.nn.dropout(candidate, rate=1 - self._keep_prob, seed=self._seed)
        c = c * tf.sigmoid(keeping + self._forget_bias) + tf.sigmoid(entering) * candidate
        c = self._norm(c, "state")
        h = self._activation(c) * tf.sigmoid(leaving)
        return h, v1.nn.rnn_cell.LSTMStateTuple(c, h)

    def _norm(self, values: tf.Tensor, scope: str) -> tf.Tensor:
        if not self._layer_norm:
            return values
        with v1.variable_scope(scope):
            gain, shift = (
                v1.get_variable(
                    name, [self._num_units], values.dtype, v1.constant_initializer(first)
                )
                for name, first in (("gamma", self._norm_gain), ("beta", self._norm_shift))
            )
        mean, variance = tf.nn.moments(values, [1], keepdims=True)
        return tf.nn.batch_normalization(values, mean, variance, shift, gain, 1e-12)


class _Projecting(tf.compat.v1.nn.rnn_cell.RNNCell):
    def __init__(self, cell: Any, units: int, activation: Any, reuse: Any) -> None:
        super().__init__(_reuse=reuse)
        self._cell, self._units, self._activation = cell, units, activation

    @property
    def state_size(self) -> Any:
        return self._cell.state_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)

    def _projected(self, values: tf.Tensor) -> tf.Tensor:
        values = _linear(values, self._units)
        values += v1.get_variable("bias", [self._units], values.dtype, v1.zeros_initializer())
        return self._activation(values) if self._activation else values


class OutputProjectionWrapper(_Projecting):
    def __init__(
        self, cell: Any, output_size: int, activation: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(cell, output_size, activation, reuse)

    @property
    def output_size(self) -> int:
        return self._units

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, Any]:
        outputs, state = self._cell(inputs, state)
        return self._projected(outputs), state


class InputProjectionWrapper(_Projecting):
    def __init__(
        self,
        cell: Any,
        num_proj: int,
        activation: Any = None,
        input_size: Any = None,
        reuse: Any = None,
    ) -> None:
        """`input_size` had no effect in TensorFlow 1.15 either."""
        super().__init__(cell, num_proj, activation, reuse)

    @property
    def output_size(self) -> Any:
        return self._cell.output_size

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, Any]:
        return self._cell(self._projected(inputs), state)


def _linear(values: tf.Tensor, units: int) -> tf.Tensor:
    """A cell that is called again reuses its scope, and so gets the same variables."""
    return tf.matmul(values, v1.get_variable("kernel", [values.shape[1], units], values.dtype))


def stack_bidirectional_dynamic_rnn(
    cells_fw: list[Any],
    cells_bw: list[Any],
    inputs: Any,
    initial_states_fw: list[Any] | None = None,
    initial_states_bw: list[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: int | None = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """Each layer reads both directions' outputs of the one before it."""
    unset = [None] * len(cells_fw)
    lists = (cells_fw, cells_bw, initial_states_fw or unset, initial_states_bw or unset)
    if not cells_fw or any(len(per_layer) != len(cells_fw) for per_layer in lists):
        raise ValueError(
            "Give one forward and one backward cell, and state if any, for each layer."
        )
    options = (dtype, parallel_iterations, swap_memory, time_major)
    states = []
    with v1.variable_scope(scope or "stack_bidirectional_rnn"):
        for depth, (forward, backward, *initial) in enumerate(zip(*lists, strict=True)):
            with v1.variable_scope(f"cell_{depth}"):
                outputs, state = v1.nn.bidirectional_dynamic_rnn(
                    forward, backward, inputs, sequence_length, *initial, *options
                )
                inputs = tf.concat(outputs, axis=2)
            states.append(state)
    forward_states, backward_states = zip(*states, strict=True)
    return inputs, forward_states, backward_states
