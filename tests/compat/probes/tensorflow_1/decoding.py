"""`tf.contrib.seq2seq`."""

import numpy as np
import tensorflow as tf
from probing import cases, error_of, given, new_session, no_gradients, normal, unsized
from tensorflow.contrib import rnn, seq2seq
from tensorflow.contrib.seq2seq.python.ops import attention_wrapper

LENGTHS, MEMORY_LENGTHS, WORDS, END = [3, 1, 2], [4, 2, 3], 6, 2
STARTS = [0, 1, 5]


def table():
    return given("table", WORDS, 3)


def inputs():
    return unsized(given("inputs", 3, 4, 3), axes=2)


def decode(helper, cell=None, units=WORDS, **options):
    cell = cell or rnn.GRUCell(4)
    state = cell.zero_state(helper.batch_size, tf.float32)
    decoder = seq2seq.BasicDecoder(cell, helper, state, tf.layers.Dense(units))
    assert isinstance(decoder, seq2seq.Decoder) and isinstance(helper, seq2seq.Helper)
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, **options)
    assert isinstance(outputs, seq2seq.BasicDecoderOutput)
    return outputs, state, lengths


@cases(
    plain={},
    imputed={"impute_finished": True, "output_time_major": True, "scope": "own"},
    cut_short={"maximum_iterations": 2},
)
def probe_training_helper(options):
    return decode(seq2seq.TrainingHelper(inputs(), unsized(LENGTHS)), **options)


@no_gradients
def probe_training_helper_with_time_first_and_full_rows():
    return decode(seq2seq.TrainingHelper(given("x", 3, 3, 2), LENGTHS, time_major=True))


@no_gradients
def probe_a_length_beyond_the_inputs_fails():
    outputs = decode(seq2seq.TrainingHelper(given("x", 3, 2, 2), unsized(LENGTHS)))
    with new_session() as session:
        return error_of(session.run, outputs)


def sharp(helper):
    """Decodes with logits so far apart that a draw gives the best id."""
    cell = rnn.OutputProjectionWrapper(rnn.GRUCell(4), WORDS, activation=lambda x: x * 1e5)
    decoder = seq2seq.BasicDecoder(cell, helper, cell.zero_state(3, tf.float32))
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, maximum_iterations=4)
    return outputs.sample_id, state, lengths


@cases(always=1.0, never=0.0)
def probe_scheduled_embedding(probability):
    return sharp(seq2seq.ScheduledEmbeddingTrainingHelper(inputs(), LENGTHS, table(), probability))


@cases(outputs=False, function_and_auxiliary=True)
def probe_scheduled_outputs(has_extras):
    extras = {}
    if has_extras:
        extras = {"next_inputs_fn": tf.tanh, "auxiliary_inputs": given("extra", 3, 4, 2)}

    helper = seq2seq.ScheduledOutputTrainingHelper(inputs(), LENGTHS, 1.0, **extras)
    return decode(helper, units=3)


@no_gradients
@cases(greedy=seq2seq.GreedyEmbeddingHelper, drawn=seq2seq.SampleEmbeddingHelper)
def probe_embedding_helpers(helper):
    return sharp(helper(table(), STARTS, END))


@no_gradients
def probe_draws_follow_the_softmax():
    helper = seq2seq.SampleEmbeddingHelper(table(), STARTS, END, softmax_temperature=2.0, seed=1)
    ids = helper.sample(0, tf.tile([[0.0, 2 * np.log(4)]], [40000, 1]), None)
    scheduled = seq2seq.ScheduledOutputTrainingHelper(tf.zeros([40000, 1, 1]), [1] * 40000, 0.3)
    shares = (ids, scheduled.sample(0, None, None))
    return [tf.round(10 * tf.reduce_mean(tf.cast(each, tf.float32))) for each in shares]


@no_gradients
def probe_inference_helper():
    helper = seq2seq.InferenceHelper(
        tf.tanh, [3], tf.float32, given("first", 3, 3), lambda x: x[:, 0] > 0.5, tf.negative
    )
    return decode(helper, units=3, maximum_iterations=4)


@no_gradients
def probe_custom_helper():
    helper = seq2seq.CustomHelper(
        lambda: (tf.constant([False, True, False]), given("first", 3, WORDS)),
        lambda time, outputs, state: tf.argmin(outputs, 1, output_type=tf.int32),
        lambda time, outputs, state, sample_ids: (time >= [1, 0, 2], outputs, state / 2),
    )
    cell = rnn.GRUCell(WORDS)
    return seq2seq.dynamic_decode(seq2seq.BasicDecoder(cell, helper, given("state", 3, WORDS)))


class Located(seq2seq.BahdanauAttention):
    """A subclass of the kind that speech models have, which reads private attributes."""

    def __call__(self, query, state):
        score = tf.reduce_sum(self.keys * self.query_layer(query)[:, None], 2) / self._num_units
        alignments = self._probability_fn(score + state, state)
        return alignments, alignments + state


class Uniform(attention_wrapper._BaseAttentionMechanism):
    def __init__(self, units, memory, lengths):
        layer = tf.layers.Dense(units, name="keys", dtype=tf.float32)
        super().__init__(None, memory, lambda score, _: tf.nn.softmax(score), lengths, layer)

    def __call__(self, query, state):
        score = attention_wrapper._maybe_mask_score(self._keys[:, :, 0], [2, 2, 1], None, -9.0)
        return self._probability_fn(score, state), state


@cases(
    luong=(seq2seq.LuongAttention, {}),
    scaled=(seq2seq.LuongAttention, {"scale": True, "score_mask_value": -1.0}),
    hard=(seq2seq.LuongAttention, {"probability_fn": seq2seq.hardmax}),
    bahdanau=(seq2seq.BahdanauAttention, {"custom_key_value_fn": lambda k, v: (2 * k, k)}),
    normalized=(seq2seq.BahdanauAttention, {"normalize": True}),
    monotonic=(seq2seq.BahdanauMonotonicAttention, {"normalize": True, "score_bias_init": -1.0}),
    recursive=(seq2seq.LuongMonotonicAttention, {"scale": True, "mode": "recursive"}),
    hard_monotonic=(seq2seq.LuongMonotonicAttention, {"mode": "hard"}),
    subclass=(Located, {}),
    base_subclass=(Uniform, {}),
)
def probe_a_step_of_attention(case):
    kind, options = case
    mechanism = kind(4, given("memory", 3, 4, 5), MEMORY_LENGTHS, **options)
    assert isinstance(mechanism, seq2seq.AttentionMechanism)
    first = mechanism.initial_state(3, tf.float32)
    step = attention_wrapper._compute_attention(mechanism, given("query", 3, 4), first, None)
    return step, mechanism.keys, mechanism.alignments_size, mechanism.batch_size


def probe_monotonic_functions():
    stops, before = tf.sigmoid(given("stops", 2, 4)), tf.nn.softmax(given("before", 2, 4))
    modes = {
        mode: seq2seq.monotonic_attention(stops, before, mode) for mode in ("parallel", "hard")
    }
    own = issubclass(
        seq2seq.LuongMonotonicAttention, attention_wrapper._BaseMonotonicAttentionMechanism
    )
    return modes, seq2seq.safe_cumprod(stops, axis=1), own


def attending(kinds, repeats=1, **options):
    memory, lengths = (
        seq2seq.tile_batch(each, repeats)
        for each in (unsized(given("memory", 3, 4, 5), axes=2), unsized(MEMORY_LENGTHS))
    )
    mechanisms = tf.nest.map_structure(lambda kind: kind(4, memory, lengths), kinds)
    return seq2seq.AttentionWrapper(rnn.LSTMCell(4), mechanisms, **options)


@cases(
    one=(seq2seq.BahdanauAttention, {"attention_layer_size": 3, "alignment_history": True}),
    two=(
        [seq2seq.LuongAttention, seq2seq.BahdanauAttention],
        {"attention_layer_size": [2, 3], "output_attention": False, "name": "both"},
    ),
)
def probe_attention_in_training(case):
    cell = attending(case[0], **case[1])
    helper = seq2seq.TrainingHelper(inputs(), unsized(LENGTHS))
    outputs, state, lengths = decode(helper, cell, impute_finished=True)
    assert isinstance(state, seq2seq.AttentionWrapperState)
    return outputs, state, lengths, cell.output_size


def probe_attention_with_given_parts():
    first = rnn.LSTMStateTuple(given("c", 3, 4), given("h", 3, 4))
    cell = attending(
        seq2seq.LuongAttention,
        attention_layer=tf.layers.Dense(2, name="mix"),
        cell_input_fn=lambda inputs, attention: inputs + attention,
        initial_cell_state=first,
    )
    state = cell.zero_state(3, tf.float32).clone(attention=given("attention", 3, 2))
    return cell(given("step", 3, 2), state)


def probe_training_and_inference_share_variables():
    embedding, memory, outputs = table(), given("memory", 3, 4, 5), []
    helpers = [
        seq2seq.TrainingHelper(inputs(), LENGTHS),
        seq2seq.GreedyEmbeddingHelper(embedding, STARTS, END),
    ]
    for reuse, helper in zip((None, True), helpers):
        with tf.variable_scope("decode", reuse=reuse):
            mechanism = seq2seq.BahdanauAttention(4, memory)
            cell = seq2seq.AttentionWrapper(rnn.GRUCell(4), mechanism, 2)
            cell = rnn.OutputProjectionWrapper(cell, WORDS, reuse=reuse)
            decoder = seq2seq.BasicDecoder(cell, helper, cell.zero_state(3, tf.float32))
            outputs.append(seq2seq.dynamic_decode(decoder, maximum_iterations=3)[0].sample_id)
    return outputs


@no_gradients
@cases(
    plain=(None, {}),
    length=(None, {"length_penalty_weight": 0.8}),
    coverage=(seq2seq.BahdanauAttention, {"coverage_penalty_weight": 0.5}),
    unordered=(seq2seq.LuongAttention, {"reorder_tensor_arrays": False}),
)
def probe_beam_search(case):
    kind, options = case
    if kind:
        cell = attending(kind, repeats=3, attention_layer_size=3, alignment_history=True)
        starts = unsized(STARTS)
        state = cell.zero_state(3 * tf.size(starts), tf.float32)
    else:
        cell, starts = rnn.MultiRNNCell([rnn.GRUCell(4), rnn.GRUCell(3)]), STARTS
        state = seq2seq.tile_batch((given("lower", 3, 4), given("upper", 3, 3)), 3)
    decoder = seq2seq.BeamSearchDecoder(
        cell, table(), starts, END, state, 3, tf.layers.Dense(WORDS), **options
    )
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, maximum_iterations=6)
    assert isinstance(outputs, seq2seq.FinalBeamSearchDecoderOutput)
    assert isinstance(outputs.beam_search_decoder_output, seq2seq.BeamSearchDecoderOutput)
    assert isinstance(state, seq2seq.BeamSearchDecoderState)
    return outputs, state, lengths


def probe_gather_tree():
    ids, parents = (np.random.RandomState(top).randint(top, size=(5, 4, 3)) for top in (7, 3))
    return seq2seq.gather_tree(np.int32(ids), np.int32(parents), [5, 3, 0, 9], 6)


def probe_sequence_loss():
    logits, targets = given("logits", 2, 3, 4), tf.constant([[0, 3, 1], [2, 2, 0]])
    weights = tf.constant([[1, 2, 0.5], [3, 1, 0]])
    switches = [(1, 1, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 1, 0)]
    return [seq2seq.sequence_loss(logits, targets, weights, *each) for each in switches]


def probe_mistakes():
    memory, cell = tf.constant(normal("memory", 2, 3, 4)), rnn.GRUCell(3)
    luong = seq2seq.LuongAttention(4, memory)
    state = tf.zeros([4, 3])
    return [
        error_of(luong, tf.zeros([2, 3]), None),
        error_of(seq2seq.AttentionWrapper, cell, memory),
        error_of(seq2seq.AttentionWrapper, cell, [luong], [1, 2]),
        error_of(seq2seq.GreedyEmbeddingHelper, memory[0], 0, 1),
        error_of(seq2seq.BasicDecoder, cell, None, state),
        error_of(seq2seq.dynamic_decode, cell),
        error_of(seq2seq.monotonic_attention, state, state, "soft"),
    ]
