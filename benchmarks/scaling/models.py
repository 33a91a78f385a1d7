"""A TensorFlow 1 script that knows nothing of workers: `models.py MODEL MODEL_DIR ROWS STEPS`."""

import sys

import numpy as np
import tensorflow as tf

name, model_dir, rows, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
random = np.random.default_rng(0)
RECORDS, WORDS, LENGTH, TAGS = 4096, 2000, 64, 9


def batch_norm(features, labels):
    """An MLP with batch norm, and class weights that are counted from the batch."""
    hidden = features["x"]
    for width in (512, 256):
        hidden = tf.layers.dense(hidden, width, use_bias=False)
        hidden = tf.nn.relu(tf.layers.batch_normalization(hidden, training=True))
    counts = tf.reduce_sum(tf.one_hot(labels, 10), 0)
    weights = tf.gather(tf.reduce_mean(counts) / tf.maximum(counts, 1), labels)
    return tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dense(hidden, 10), weights)


def bert(features, labels):
    """Google's classifier, with four layers of 128 units and its usual dropout."""
    from bert import modeling, run_classifier

    config = modeling.BertConfig(WORDS, 128, 4, 4, 512, max_position_embeddings=LENGTH)
    ids, mask = features["ids"], tf.sequence_mask(features["length"], LENGTH, tf.int32)
    return run_classifier.create_model(config, True, ids, mask, 0 * ids, labels, 10, False)[0]


def tagger(features, labels):
    """A bidirectional LSTM with a CRF."""
    vectors = tf.nn.embedding_lookup(tf.get_variable("words", [WORDS, 100]), features["ids"])
    cells = [tf.nn.rnn_cell.LSTMCell(128) for _ in range(2)]
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(
        *cells, tf.nn.dropout(vectors, rate=0.3), features["length"], dtype=tf.float32
    )
    scores = tf.layers.dense(tf.concat(outputs, -1), TAGS)
    tags = features["ids"] % TAGS
    return -tf.reduce_mean(tf.contrib.crf.crf_log_likelihood(scores, tags, features["length"])[0])


def input_fn():
    features = {
        "ids": random.integers(0, WORDS, (RECORDS, LENGTH), "int32"),
        "length": random.integers(LENGTH // 2, LENGTH + 1, RECORDS, "int32"),
    }
    if name == "batch_norm":
        features = {"x": random.normal(size=(RECORDS, 784)).astype("float32")}
    labels = random.integers(0, 10, RECORDS, "int32")
    # The batches are made once, so that the figure is the model's and not the input's.
    batches = tf.data.Dataset.from_tensor_slices((features, labels))
    return batches.batch(rows, drop_remainder=name == "bert").cache().repeat()


def model_fn(features, labels, mode):
    loss = globals()[name](features, labels)
    tf.summary.scalar("loss_by_step", loss)  # Whose times the benchmark reads.
    update = tf.train.AdamOptimizer(1e-4).minimize(loss, tf.train.get_global_step())
    train_op = tf.group(update, tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


config = tf.estimator.RunConfig(tf_random_seed=0, save_summary_steps=10)
tf.estimator.Estimator(model_fn, model_dir, config).train(input_fn, steps=steps)
