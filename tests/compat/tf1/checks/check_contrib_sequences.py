"""The project's own `tf.contrib.crf`, `.rnn` and `.seq2seq`, against NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from graphs import assert_close, normal, run, variable_names

crf, rnn, seq2seq = tf.contrib.crf, tf.contrib.rnn, tf.contrib.seq2seq


def path_scores(scores, transitions):
    """Each possible sequence of tags, and its score."""
    return {
        path: sum(scores[time, tag] for time, tag in enumerate(path))
        + sum(transitions[pair] for pair in itertools.pairwise(path))
        for path in itertools.product(range(len(transitions)), repeat=len(scores))
    }


@pytest.mark.parametrize(("lengths", "dtype"), [([4, 2, 1, 3], "int64"), ([1, 1], "int32")])
def test_a_crf_agrees_with_trying_all_paths(lengths, dtype):
    scores, lengths = normal(len(lengths), max(lengths), 3), np.array(lengths, dtype)
    tags = np.random.default_rng(0).integers(3, size=scores.shape[:2]).astype(dtype)
    inputs = tf.placeholder_with_default(scores, [None, None, 3])
    likelihood, transitions = crf.crf_log_likelihood(inputs, tags, lengths)
    assert variable_names() == ["transitions"]
    decoded, gradient = (
        crf.crf_decode(inputs, transitions, lengths),
        tf.gradients(likelihood, inputs),
    )
    likelihood, transitions, (best, best_score), (gradient,) = run(
        [likelihood, transitions, decoded, gradient]
    )
    for row, length in enumerate(lengths):
        paths = path_scores(scores[row, :length], transitions)
        norm, winner = np.log(np.exp(list(paths.values())).sum()), max(paths, key=paths.get)
        assert_close(likelihood[row], paths[tuple(tags[row, :length])] - norm)
        assert best[row].tolist() == [*winner, *[0] * (max(lengths) - length)]
        assert_close(best_score[row], paths[winner])
        assert_close(
            crf.viterbi_decode(scores[row, :length], transitions), (list(winner), paths[winner])
        )
        expected = np.zeros_like(scores[row])
        expected[range(length), tags[row, :length]] = 1
        for path, score in paths.items():
            expected[range(length), path] -= np.exp(score - norm)
        assert_close(gradient[row], expected)


def test_an_empty_row_has_a_likelihood_of_one():
    likelihood, _ = crf.crf_log_likelihood(tf.constant(normal(1, 2, 3)), [[1, 2]], [0])
    assert run(likelihood) == [0]


def test_a_crfs_padding_may_be_any_number():
    inputs, transitions = tf.constant(normal(1, 4, 3)), normal(3, 3)
    found = [
        crf.crf_log_likelihood(inputs, [[1, 2, padding, padding]], [2], transitions)[0]
        for padding in (3, -1, 0)
    ]
    assert_close(run(found[:2]), run(found[2:] * 2))


def lstm(x, lengths, kernel, bias, peepholes=(0, 0, 0), *, forget_bias=1, clip=np.inf, state=None):
    """`x` is [time, batch, depth]. Returns the outputs, and the last c and h."""

    def sigmoid(value):
        return 1 / (1 + np.exp(-value))

    c, h = state or [np.zeros([x.shape[1], len(bias) // 4])] * 2
    outputs = []
    for time, step in enumerate(x):
        i, j, f, o = np.split(np.hstack([step, h]) @ kernel + bias, 4, axis=1)
        kept = c * sigmoid(f + forget_bias + peepholes[1] * c)
        new_c = np.clip(kept + sigmoid(i + peepholes[0] * c) * np.tanh(j), -clip, clip)
        new_h = np.tanh(new_c) * sigmoid(o + peepholes[2] * new_c)
        inside = (time < np.array(lengths))[:, None]
        c, h = np.where(inside, new_c, c), np.where(inside, new_h, h)
        outputs.append(new_h * inside)
    return np.stack(outputs), (c, h)


def reversed_rows(x, lengths):
    x = x.copy()
    for row, length in enumerate(lengths):
        x[:length, row] = x[:length, row][::-1]
    return x


X, LENGTHS = normal(4, 3, 2), [4, 2, 0]
OPTIONS = {"forget_bias": 0.5, "cell_clip": 0.3, "use_peephole": True}


def run_with_weights(fetches):
    return run([fetches, {each.op.name: each for each in tf.global_variables()}])


@pytest.mark.parametrize("fused", [False, True])
def test_block_cells_are_lstms(fused):
    state = (normal(3, 5), normal(3, 5) / 2)
    initial = rnn.LSTMStateTuple(*map(tf.constant, state))
    if fused:
        scope, cell = "lstm_fused_cell", rnn.LSTMBlockFusedCell(5, **OPTIONS)
        result = cell(tf.constant(X), initial_state=initial, sequence_length=LENGTHS)
    else:
        scope, cell = "rnn/lstm_cell", rnn.LSTMBlockCell(5, **OPTIONS)
        result = tf.nn.dynamic_rnn(cell, tf.constant(X), LENGTHS, initial, time_major=True)
    assert result[0].shape.as_list() == [4, 3, 5]
    found, weights = run_with_weights(result)
    names = ["kernel", "bias", "w_i_diag", "w_f_diag", "w_o_diag"]
    kernel, bias, *peepholes = (weights.pop(f"{scope}/{name}") for name in names)
    assert not weights
    expected = lstm(X, LENGTHS, kernel, bias, peepholes, forget_bias=0.5, clip=0.3, state=state)
    assert_close((found[0], tuple(found[1])), expected)


def test_a_fused_cell_has_the_gradients_of_a_plain_one():
    x, kernel = tf.constant(X), tf.constant_initializer(normal(7, 20))
    with tf.variable_scope("both", initializer=kernel):
        fused = rnn.LSTMBlockFusedCell(5)(x, dtype=tf.float32, sequence_length=[3, 2, 1])
        plain = tf.nn.dynamic_rnn(
            tf.nn.rnn_cell.LSTMCell(5), x, [3, 2, 1], dtype=tf.float32, time_major=True
        )
    variables = tf.trainable_variables()
    assert_close(
        *run(
            [
                tf.gradients([outputs**2, state.c], [x, *own])
                for (outputs, state), own in ((fused, variables[:2]), (plain, variables[2:]))
            ]
        )
    )


@pytest.mark.parametrize("lengths", [LENGTHS, None])
def test_a_reversed_cell_reads_each_row_from_its_end(lengths):
    cell = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(5))
    found, weights = run_with_weights(
        cell(tf.constant(X), dtype=tf.float32, sequence_length=lengths)
    )
    lengths = lengths or [4] * 3
    own = (weights[f"lstm_fused_cell/{name}"] for name in ("kernel", "bias"))
    outputs, state = lstm(reversed_rows(X, lengths), lengths, *own)
    assert_close((found[0], tuple(found[1])), (reversed_rows(outputs, lengths), state))


def test_each_stacked_layer_reads_both_directions():
    forward, backward = ([rnn.LSTMCell(units) for units in (3, 2)] for _ in range(2))
    result = rnn.stack_bidirectional_dynamic_rnn(
        forward,
        backward,
        tf.constant(X),
        dtype=tf.float32,
        sequence_length=LENGTHS,
        time_major=True,
    )
    (outputs, forward_states, backward_states), weights = run_with_weights(result)
    x = X
    for depth in range(2):
        scope = f"stack_bidirectional_rnn/cell_{depth}/bidirectional_rnn"
        (onward, first), (back, second) = (
            lstm(
                each,
                LENGTHS,
                *(weights[f"{scope}/{way}/lstm_cell/{n}"] for n in ("kernel", "bias")),
            )
            for way, each in (("fw", x), ("bw", reversed_rows(x, LENGTHS)))
        )
        x = np.concatenate([onward, reversed_rows(back, LENGTHS)], axis=2)
        assert_close((*forward_states[depth], *backward_states[depth]), (*first, *second))
    assert_close(outputs, x)
    with pytest.raises(ValueError, match="for each layer"):
        rnn.stack_bidirectional_dynamic_rnn(forward, backward[:1], X)


def test_cells_of_the_users_own_can_extend_the_base_classes():
    assert issubclass(rnn.LSTMCell, rnn.LayerRNNCell) and issubclass(rnn.LayerRNNCell, rnn.RNNCell)


def test_tile_batch_repeats_rows():
    tiled = seq2seq.tile_batch({"x": X, "n": tf.placeholder_with_default([7, 8], [None])}, 3)
    assert (tiled["x"].shape.as_list(), tiled["n"].shape.as_list()) == ([12, 3, 2], [None])
    assert_close(run(tiled), {"x": X.repeat(3, axis=0), "n": np.repeat([7, 8], 3)})


def test_gather_tree_follows_the_parents():
    generator, lengths, end = np.random.default_rng(0), [5, 3, 0, 9], 6
    ids, parents = (generator.integers(top, size=(5, 4, 3), dtype="int32") for top in (7, 3))
    expected = np.full_like(ids, end)
    for row, beam in itertools.product(range(4), range(3)):
        path, source = [], beam
        for time in reversed(range(min(lengths[row], 5))):
            path.insert(0, ids[time, row, source])
            source = parents[time, row, source]
        path = list(itertools.takewhile(lambda each: each != end, path))
        expected[: len(path), row, beam] = path
    assert run(seq2seq.gather_tree(ids, parents, lengths, end)).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("averages", "sums", "axis"),
    [
        ((True, True), (False, False), None),
        ((True, False), (False, False), 1),
        ((False, True), (False, False), 0),
        ((False, False), (False, False), ()),
        ((False, False), (True, True), None),
        ((False, False), (True, False), 1),
        ((False, False), (False, True), 0),
    ],
)
def test_sequence_loss(averages, sums, axis):
    logits, targets = normal(2, 3, 4), np.array([[0, 3, 1], [2, 2, 0]])
    weights = np.float32([[1, 2, 0.5], [3, 1, 0]])
    chosen = np.take_along_axis(logits, targets[..., None], 2)[..., 0]
    expected = (np.log(np.exp(logits).sum(2)) - chosen) * weights
    if axis != ():
        expected = expected.sum(axis) / (weights if any(averages) else weights != 0).sum(axis)
    assert_close(run(seq2seq.sequence_loss(logits, targets, weights, *averages, *sums)), expected)


def test_sequence_loss_does_not_both_average_and_sum():
    with pytest.raises(ValueError, match="not both"):
        seq2seq.sequence_loss(normal(1, 1, 2), [[0]], [[1.0]], sum_over_batch=True)
