"""`tf.contrib.rnn`, `.cudnn_rnn` and `.crf`."""

import numpy as np
import tensorflow as tf
from probing import cases, given, no_gradients, normal, unsized
from tensorflow.contrib import crf, cudnn_rnn, rnn
from tensorflow.contrib.rnn import LayerRNNCell

LENGTHS = [4, 2, 0]
CLIPPED = {"forget_bias": 0.5, "cell_clip": 0.3, "use_peephole": True}


@cases(
    basic=lambda: rnn.BasicRNNCell(3),
    basic_lstm=lambda: rnn.BasicLSTMCell(3),
    lstm=lambda: rnn.LSTMCell(3, use_peepholes=True, cell_clip=0.3, num_proj=2),
    stacked=lambda: rnn.MultiRNNCell([rnn.GRUCell(2), rnn.ResidualWrapper(rnn.GRUCell(2))]),
    wrapped=lambda: rnn.DeviceWrapper(rnn.DropoutWrapper(rnn.GRUCell(2)), "/cpu:0"),
    block=lambda: rnn.LSTMBlockCell(3),
    clipped_block=lambda: rnn.LSTMBlockCell(3, **CLIPPED),
    normalized=lambda: rnn.LayerNormBasicLSTMCell(5, norm_gain=0.5, norm_shift=0.1),
    not_normalized=lambda: rnn.LayerNormBasicLSTMCell(3, layer_norm=False),
    output_projection=lambda: rnn.OutputProjectionWrapper(rnn.GRUCell(3), 2, tf.nn.relu),
    input_projection=lambda: rnn.InputProjectionWrapper(rnn.GRUCell(3), 4),
    cudnn_lstm=lambda: cudnn_rnn.CudnnCompatibleLSTMCell(3),
    cudnn_gru=lambda: cudnn_rnn.CudnnCompatibleGRUCell(3),
)
def probe_cells(make):
    cell = make()
    steps = rnn.static_rnn(cell, tf.unstack(given("x", 2, 3, 2)), dtype=tf.float32)
    return steps, isinstance(cell, rnn.RNNCell), issubclass(rnn.GRUCell, LayerRNNCell)


def probe_a_block_cell_in_a_loop():
    state = rnn.LSTMStateTuple(given("c", 3, 5), given("h", 3, 5))
    cell = rnn.LSTMBlockCell(5, cell_clip=0.3)
    return tf.nn.dynamic_rnn(cell, given("x", 3, 4, 2), LENGTHS, state)


def probe_static_rnns():
    steps = tf.unstack(rnn.transpose_batch_time(given("x", 3, 2, 2)))
    cells = [rnn.GRUCell(2), rnn.GRUCell(3)]
    both = rnn.static_bidirectional_rnn(*cells, steps, dtype=tf.float32)

    class Saver:
        def state(self, name):
            return given(name, 3, 2)

        def save_state(self, name, state):
            return tf.identity(state)

    return both, rnn.static_state_saving_rnn(rnn.BasicRNNCell(2), steps, Saver(), "saved")


@cases(plain=({}, None), clipped=(CLIPPED, [4, 2, 1]))
def probe_fused_cells(case):
    x, (options, lengths) = given("x", 4, 3, 2), case
    state = (given("c", 3, 5), given("h", 3, 5))
    backward = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(5, **options))
    return [
        rnn.LSTMBlockFusedCell(5, **options)(x, initial_state=state, sequence_length=lengths),
        backward(x, dtype=tf.float32, sequence_length=lengths),
    ]


@no_gradients
def probe_stacked_directions():
    cells = [[rnn.BasicRNNCell(units) for units in (3, 2)] for _ in range(2)]
    x = given("x", 3, 4, 2)
    return rnn.stack_bidirectional_dynamic_rnn(*cells, x, dtype=tf.float32, sequence_length=LENGTHS)


@cases(
    padded_with_zero=([4, 2, 1], 0),
    padded_with_the_count=([2, 1, 4], 3),
    one_step=([1, 1, 1], 0),
    empty_row=([3, 0, 2], 0),
)
def probe_crf(case):
    lengths, padding = np.int32(case[0]), case[1]
    time = lengths.max()
    tags = np.random.RandomState(0).randint(3, size=(3, time))
    tags = tf.constant(np.where(np.arange(time) < lengths[:, None], tags, padding), tf.int32)
    inputs, lengths = unsized(given("inputs", 3, time, 3), axes=2), tf.constant(lengths)
    if padding:
        # In TensorFlow 1.15, a pair of paddings would be beyond the end of the transitions.
        return crf.crf_unary_score(tags, lengths, inputs)
    tags = unsized(tags, axes=2)
    likelihood, transitions = crf.crf_log_likelihood(inputs, tags, lengths)
    best, score = crf.crf_decode(inputs, transitions, lengths)
    return likelihood, best * tf.sequence_mask(lengths, time, tf.int32), score


def probe_crf_padded_after_a_low_tag():
    tags, lengths = tf.constant([[1, 0, 3], [2, 1, 0]]), tf.constant([2, 3])
    return crf.crf_log_likelihood(given("inputs", 2, 3, 3), tags, lengths)


def probe_crf_parts():
    inputs, transitions = given("inputs", 2, 3, 4), given("transitions", 4, 4)
    tags, lengths = tf.constant([[1, 0, 3], [2, 1, 0]]), tf.constant([2, 3])
    path, score = crf.viterbi_decode(normal("scores", 5, 4), normal("transitions", 4, 4))
    return [
        crf.crf_binary_score(tags, lengths, transitions),
        crf.crf_sequence_score(inputs, tags, lengths, transitions),
        crf.crf_log_norm(inputs, lengths, transitions),
        [list(map(int, path)), score],
    ]
