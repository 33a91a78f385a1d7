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
    if not cells_fw or any(len(each) != len(cells_fw) for each in lists):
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
