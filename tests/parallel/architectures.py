"""Small models of the usual kinds. Each takes a batch of `records`, and returns its loss."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
layers = tf.keras.layers
ROWS, STEPS, WORDS = 26, 5, 11

_random = np.random.default_rng(0)
_LENGTHS = _random.integers(1, STEPS + 1, ROWS)
_IDS = _random.integers(1, WORDS, (ROWS, STEPS)) * (np.arange(STEPS) < _LENGTHS[:, None])
COLUMNS = {
    "x": _random.normal(size=(ROWS, 4)).astype("f"),
    "image": _random.normal(size=(ROWS, 4, 4, 2)).astype("f"),
    "label": _random.integers(0, 3, ROWS),
    "ids": _IDS,
    "length": _LENGTHS,
    "text": [" ".join(f"w{each}" for each in row if each) for row in _IDS],
}


def records():
    return tf.data.Dataset.from_tensor_slices(COLUMNS)


def cross_entropy(logits, labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def classify(hidden, batch):
    return tf.reduce_mean(cross_entropy(v1.layers.dense(hidden, 3), batch["label"]))


def embedded(ids, width=4):
    return tf.nn.embedding_lookup(v1.get_variable("table", [WORDS, width]), ids)


def tag(hidden, batch):
    mask = tf.sequence_mask(batch["length"], tf.shape(hidden)[1], tf.float32)
    losses = cross_entropy(v1.layers.dense(hidden, 3), batch["ids"] % 3)
    return v1.losses.compute_weighted_loss(losses, mask)


def mlp(batch):
    return classify(tf.nn.dropout(v1.layers.dense(batch["x"], 8, tf.nn.relu), 0.3), batch)


def class_weights(batch):
    counts = tf.math.bincount(tf.cast(batch["label"], tf.int32), minlength=3, dtype=tf.float32)
    weights = 1 / tf.gather(counts, batch["label"])
    logits = v1.layers.dense(batch["x"], 3)
    return v1.losses.sparse_softmax_cross_entropy(batch["label"], logits, weights)


def fraction_of_zeros(batch):
    """Canned models report it. It counts in a branch."""
    hidden = v1.layers.dense(batch["x"], 8, tf.nn.relu)
    return classify(hidden, batch) + tf.nn.zero_fraction(hidden)


def root_of_a_sum(batch):
    return tf.sqrt(tf.reduce_sum(tf.square(v1.layers.dense(batch["x"], 2) - 1)))


def batch_norm(batch):
    hidden = v1.layers.batch_normalization(v1.layers.dense(batch["x"], 6), training=True)
    return classify(tf.tanh(hidden), batch)


def convolutions(batch):
    hidden = v1.layers.conv2d(batch["image"], 3, 3, padding="same")
    hidden = tf.tanh(v1.layers.batch_normalization(hidden, training=True, fused=True))
    hidden = v1.layers.average_pooling2d(v1.layers.max_pooling2d(hidden, 2, 1), 2, 1)
    return classify(v1.layers.flatten(hidden), batch)


def in_batch_negatives(batch):
    left, right = v1.layers.dense(batch["x"], 4), tf.reduce_mean(embedded(batch["ids"]), 1)
    scores = tf.matmul(left, right, transpose_b=True)
    return tf.reduce_mean(cross_entropy(scores, tf.range(tf.shape(scores)[0])))


def hard_examples(batch):
    losses = cross_entropy(v1.layers.dense(batch["x"], 3), batch["label"])
    return tf.reduce_mean(tf.sort(losses)[-2:]) + tf.reduce_logsumexp(losses)


def padded_text(batch):
    words = tf.sparse.to_dense(v1.string_split(batch["text"]), "<pad>")
    vectors = embedded(tf.strings.to_hash_bucket_fast(words, WORDS))
    return classify(tf.reduce_mean(vectors, 1), batch)


def ragged_text(batch):
    ids = tf.strings.to_hash_bucket_fast(tf.strings.split(batch["text"]), WORDS)
    return classify(tf.reduce_mean(embedded(ids), 1), batch)


def sparse_lookup(batch):
    table = v1.get_variable("table", [WORDS, 4])
    ids = tf.sparse.from_dense(batch["ids"])
    return classify(tf.nn.safe_embedding_lookup_sparse(table, ids), batch)


def attention(batch):
    """As BERT does it, on matrices with a row for each token."""
    size = batch["ids"].shape[0] or tf.shape(batch["ids"])[0]
    tokens = tf.reshape(embedded(batch["ids"]) + v1.get_variable("places", [STEPS, 4]), [-1, 4])

    def heads():
        projected = tf.reshape(v1.layers.dense(tokens, 4), [size, STEPS, 2, 2])
        return tf.transpose(projected, [0, 2, 1, 3])

    mask = tf.ones([size, STEPS, 1]) * tf.cast(batch["ids"] > 0, tf.float32)[:, None]
    scores = tf.matmul(heads(), heads(), transpose_b=True) + (mask[:, None] - 1) * 100
    mixed = tf.matmul(tf.nn.dropout(tf.nn.softmax(scores), 0.1), heads())
    mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [size * STEPS, 4])
    hidden = tf.reshape(layers.LayerNormalization()(mixed + tokens), [size, STEPS, 4])
    return classify(tf.squeeze(hidden[:, 0:1], 1), batch)


def keras_attention(batch):
    vectors = embedded(batch["ids"])
    return tag(layers.MultiHeadAttention(2, 2)(vectors, vectors), batch)


def time_major(batch):
    by_time = v1.layers.dense(tf.transpose(embedded(batch["ids"]), [1, 0, 2]), 3, tf.tanh)
    return tag(tf.transpose(by_time, [1, 0, 2]), batch)


def dynamic_rnn(batch):
    cells = [v1.nn.rnn_cell.LSTMCell(3), v1.nn.rnn_cell.GRUCell(3)]
    outputs, _ = v1.nn.bidirectional_dynamic_rnn(
        *cells, embedded(batch["ids"]), batch["length"], dtype=tf.float32
    )
    return tag(tf.concat(outputs, -1), batch)


def keras_lstm(batch):
    lstm = layers.LSTM(3, return_sequences=True)
    return tag(lstm(embedded(batch["ids"]), mask=batch["ids"] > 0), batch)


def function(batch):
    kernel = v1.get_variable("kernel", [4, 4], use_resource=True)
    centered = tf.function(lambda x: tf.tanh(x @ kernel) - tf.reduce_mean(x @ kernel, 0))
    return classify(centered(batch["x"]), batch)


def branch(batch):
    hidden = v1.layers.dense(batch["x"], 4)
    is_high = tf.reduce_mean(batch["x"]) > 0
    return classify(tf.cond(is_high, lambda: tf.tanh(hidden), lambda: hidden * hidden), batch)


def loop_across_rows(batch):
    def turn(index, hidden):
        return index + 1, tf.tanh(hidden - tf.reduce_mean(hidden, 0))

    hidden = v1.layers.dense(batch["x"], 4)
    return classify(tf.while_loop(lambda index, _: index < 3, turn, [0, hidden])[1], batch)


def gradient_penalty(batch):
    scores = v1.layers.dense(v1.layers.dense(batch["x"], 4, tf.tanh), 1)
    (slopes,) = tf.gradients(scores, batch["x"])
    return tf.reduce_mean(scores) + tf.reduce_mean(tf.square(tf.norm(slopes, axis=1) - 1))


MODELS = [
    *(mlp, class_weights, root_of_a_sum, batch_norm, convolutions, in_batch_negatives),
    *(hard_examples, padded_text, ragged_text, sparse_lookup, attention, keras_attention),
    *(time_major, dynamic_rnn, keras_lstm, function, branch, loop_across_rows, gradient_penalty),
    fraction_of_zeros,
]


def training(loss_of):
    """With clipping, which sees how a sparse gradient is arranged."""

    def model(batch):
        loss, variables = loss_of(batch), v1.trainable_variables()
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            gradients, _ = tf.clip_by_global_norm(
                tf.gradients(loss, variables, gate_gradients=True), 0.5
            )
        with tf.control_dependencies([loss]):  # Or it might read a weight after its update.
            optimizer = v1.train.MomentumOptimizer(0.2, 0.5)
            return loss, optimizer.apply_gradients(zip(gradients, variables, strict=True))

    return model
