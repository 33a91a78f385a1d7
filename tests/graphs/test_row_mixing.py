"""The check of the graph agrees with what a model really does to the halves of a batch."""

import numpy as np
import pytest
import tensorflow as tf

from estimator_harness.graphs import batch_reductions
from estimator_harness.graphs.row_mixing import MixesRows

v1 = tf.compat.v1
ROWS = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def count(x):
    return tf.shape(x)[0]


def attention(x):
    tokens = tf.reshape(x, [-1, 2, 2])
    return tf.nn.softmax(tf.matmul(tokens, tokens, transpose_b=True)) @ tokens


def bag_of_values(x):
    sparse = tf.sparse.from_dense(tf.nn.relu(x))
    ids = sparse.with_values(sparse.indices[:, 1])
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(ROWS), ids, sparse)


MODELS = {
    "dense": lambda x: tf.nn.softmax(tf.concat([x, x * x], 1) @ ROWS)[:, 1:],
    "attention": attention,
    "einsum_by_row": lambda x: tf.einsum("bd,bd->b", x, x),
    "time_major": lambda x: tf.reduce_sum(tf.transpose(x)[1:], 0),
    "last_axis": lambda x: x[..., None, 1:] - tf.reduce_max(x[:, None], -1, keepdims=True),
    "top_of_a_row": lambda x: tf.nn.top_k(tf.reverse(x, [1]), 2).values,
    "masked": lambda x: tf.boolean_mask(x, x[:, 0] > 0),
    "own_positions": lambda x: tf.gather(tf.reshape(x, [-1]), tf.range(count(x)) * 4 + 1),
    "sparse": bag_of_values,
    "loop": lambda x: tf.map_fn(tf.sin, x),
    "mixup": lambda x: x * tf.reverse(x, [0]),
    "rolled_labels": lambda x: x * tf.cast(tf.roll(tf.cast(x, tf.int32), 1, 0), tf.float32),
    "rolled_by_index": lambda x: x * tf.gather(x, (tf.range(count(x)) + 1) % count(x)),
    "neighbours": lambda x: x[1:] * x[:-1],
    "first_row": lambda x: x * x[0],
    "negatives": lambda x: tf.matmul(x, x, transpose_b=True),
    "einsum_negatives": lambda x: tf.einsum("ad,bd->ab", x, x),
    "pairs": lambda x: x[:, :1] - tf.transpose(x[:, :1]),
    "distances": lambda x: x[:, None] - x[None],
    "hard_examples": lambda x: tf.nn.top_k(x[:, 0], 2).values,
    "list_softmax": lambda x: tf.nn.softmax(x[:, 0]),
    "softmax_on_axis_0": lambda x: tf.nn.softmax(x, 0),
    "halves": lambda x: tf.multiply(*tf.split(x, 2)),
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "running_sum": lambda x: tf.cumsum(x),
    "class_sums": lambda x: (
        x * tf.math.unsorted_segment_sum(x, tf.cast(x[:, 0] > 0, tf.int32), 2)[0]
    ),
    "extra_rows": lambda x: tf.concat([x, ROWS], 0),
    "in_a_function": lambda x: tf.function(lambda y: y * tf.reverse(y, [0]))(x),
}


@pytest.mark.parametrize("name", MODELS)
def test_rows_are_said_to_mix_if_and_only_if_they_do(name):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        loss = tf.reduce_sum(tf.square(MODELS[name](x)))
        whole, first, second = (session.run(loss, {x: each}) for each in (ROWS, ROWS[:4], ROWS[4:]))
        try:
            batch_reductions.parts_of(loss, {x.op})
            is_said_to_mix = False
        except MixesRows:
            is_said_to_mix = True
    assert is_said_to_mix == (abs(first + second - whole) > 1e-3)
