"""The cells of `tf.contrib.rnn` that take a whole sequence, of shape [time, batch, depth]."""

from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


class LSTMBlockFusedCell(tf.compat.v1.layers.Layer):
    """Its op is still in TensorFlow."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        reuse: Any = None,
        dtype: Any = None,
        name: str = "lstm_fused_cell",
    ) -> None:
        super().__init__(_reuse=reuse, name=name, dtype=dtype)
        self.num_units = num_units
        self._options = {
            "forget_bias": forget_bias,
            "cell_clip": -1 if cell_clip is None else cell_clip,
            "use_peephole": use_peephole,
        }

    def build(self, input_shape: Any) -> None:
        units, depth = self.num_units, tf.compat.dimension_value(input_shape[2])
        self._kernel = self.add_weight("kernel", [depth + units, 4 * units])
        self._bias = self.add_weight("bias", [4 * units], initializer=v1.zeros_initializer())
        gates = "ifo" if self._options["use_peephole"] else ""
        self._peepholes = [self.add_weight(f"w_{gate}_diag", [units]) for gate in gates]
        self.built = True

    def call(
        self, inputs: Any, initial_state: Any = None, dtype: Any = None, sequence_length: Any = None
    ) -> tuple[tf.Tensor, Any]:
        inputs = tf.convert_to_tensor(inputs)
        time, batch, _ = tf.unstack(tf.shape(inputs), 3)
        c, h = initial_state or [tf.zeros([batch, self.num_units], inputs.dtype)] * 2
        wci, wcf, wco = self._peepholes or [tf.zeros([self.num_units], inputs.dtype)] * 3
        lengths = tf.fill([batch], time) if sequence_length is None else sequence_length
        steps = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.cast(tf.reduce_max(lengths), tf.int64),
            x=inputs,
            w=self._kernel,
            b=self._bias,
            **{"cs_prev": c, "h_prev": h, "wci": wci, "wcf": wcf, "wco": wco, **self._options},
        )
        mask = tf.transpose(tf.sequence_mask(lengths, time, inputs.dtype))[:, :, None]
        last = tf.stack([tf.cast(lengths, tf.int32), tf.range(batch)], axis=1)
        state = (
            tf.gather_nd(tf.concat([[first], rest], axis=0), last)
            for first, rest in ((c, steps.cs), (h, steps.h))
        )
        outputs = tf.ensure_shape(steps.h * mask, [*inputs.shape[:2], self.num_units])
        return outputs, v1.nn.rnn_cell.LSTMStateTuple(*state)


class TimeReversedFusedRNN:
    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[tf.Tensor, Any]:
        def flipped(steps: Any) -> tf.Tensor:
            if sequence_length is None:
                return tf.reverse(steps, [0])
            return tf.reverse_sequence(steps, sequence_length, seq_axis=0, batch_axis=1)

        outputs, state = self._cell(
            flipped(inputs),
            initial_state=initial_state,
            dtype=dtype,
            sequence_length=sequence_length,
            scope=scope,
        )
        return flipped(outputs), state
