"""Composes models from blocks that take and give a tensor of the shape [rows, 3, 4].

Some keep rows apart, some mix them, and some have ops for which there is no rule.
"""

import numpy as np
import tensorflow as tf
from architectures import WORDS, cross_entropy, records, training, v1

import estimator_harness as eh


def weights(*shape, name="weights"):
    return v1.get_variable(name, shape, initializer=v1.truncated_normal_initializer(0, 0.5))


def rows_of(x):
    return x.shape[0] or tf.shape(x)[0]


def by_time(x, batch):
    flat = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4])
    return tf.transpose(tf.reshape(tf.tanh(flat @ weights(4, 4)), [3, -1, 4]), [1, 0, 2])


def mixed_by_reshaping(x, batch):
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3, 4])


def doubled(x, batch):
    first, second = tf.split(tf.tanh(tf.concat([x, x * x], 0) * weights(4)), 2)
    return first - second


def masked(x, batch):
    kept = tf.boolean_mask(x, batch["label"] > 0)
    return x + tf.reduce_sum(tf.tanh(kept * weights(4)), 0) / 12


def longest_row(x, batch):
    mask = tf.sequence_mask(batch["length"], dtype=tf.float32)
    return x * tf.reduce_mean(mask, 1)[:, None, None]


def distinct_ids(x, batch):
    distinct, places = tf.unique(batch["ids"][:, 0])
    vectors = tf.gather(weights(WORDS, 4), distinct)
    return x + tf.gather(vectors - tf.reduce_mean(vectors, 0), places)[:, None]


def words(x, batch):
    split = v1.string_split(batch["text"])
    ids = split.with_values(tf.strings.to_hash_bucket_fast(split.values, WORDS))
    return x + tf.nn.embedding_lookup_sparse(weights(WORDS, 4), ids, None, "sqrtn")[:, None]


def picked(x, batch):
    places = tf.stack([tf.range(rows_of(x)), tf.cast(batch["label"], tf.int32)], 1)
    return x * tf.gather_nd(x, places)[:, None]


def class_means(x, batch):
    means = tf.math.unsorted_segment_mean(x, batch["label"], 3)
    return x - 0.5 * tf.gather(means, batch["label"])


def pairs(x, batch):
    flat = tf.reshape(x, [-1, 12])
    scores = tf.nn.softmax(tf.matmul(flat, flat, transpose_b=True) / 12)
    return tf.reshape(scores @ flat, [-1, 3, 4])


def scanned(x, batch):
    kernel = weights(4, 4)
    steps = tf.scan(lambda state, step: tf.tanh(state @ kernel + step), tf.transpose(x, [1, 0, 2]))
    return tf.transpose(steps, [1, 0, 2])


def in_function(x, batch):
    kernel = tf.identity(weights(4))
    return tf.function(lambda x: tf.tanh(x * kernel) / tf.cast(tf.shape(x)[0], tf.float32))(x)


def in_python(x, batch):
    ranks = tf.numpy_function(
        lambda y: np.argsort(y, kind="stable").astype("f"), [batch["label"]], tf.float32, False
    )
    return x + tf.reshape(ranks, [-1, 1, 1]) / 12


@tf.custom_gradient
def centered_gradient(x):
    return tf.identity(x), lambda gradient: gradient - 0.5 * tf.reduce_mean(gradient, 0)


BLOCKS = {
    "dense": lambda x, _: tf.tanh(tf.tensordot(x, weights(4, 4), 1)),
    "einsum": lambda x, _: tf.einsum("ntd,ts->nsd", x, weights(3, 3)),
    "convolution": lambda x, _: tf.nn.conv1d(x, weights(2, 4, 4), 1, "SAME"),
    "attention": lambda x, _: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
    "shifted": lambda x, _: tf.pad(x[:, 1:], [[0, 0], [0, 1], [0, 0]]) + x[..., ::-1],
    "stacked": lambda x, _: tf.stack(tf.unstack(x, axis=1)[::-1], 1),
    "tiled": lambda x, _: x + tf.tile(tf.slice(x, [0, 0, 0], [-1, 1, -1]), [1, 3, 1]),
    "chosen": lambda x, batch: v1.where(batch["label"] > 0, x, -x * x),
    "embedded": lambda x, batch: x + tf.gather(weights(WORDS, 4), batch["ids"][:, :3]),
    "summed_in_time": lambda x, _: tf.cumsum(x, 1) / 2,
    "summed_over_rows": lambda x, _: tf.cumsum(x) / 6,
    "normalized": lambda x, _: tf.nn.l2_normalize(x, 0, epsilon=0.1),
    "batch_norm": lambda x, _: v1.layers.batch_normalization(x, training=True, epsilon=0.5),
    "largest": lambda x, _: x / (1 + tf.reduce_max(x * x, 0)),
    "mixup": lambda x, _: 0.7 * x + 0.3 * x[::-1],
    "rolled": lambda x, _: x - 0.5 * tf.roll(x, 1, 0),
    "first_row": lambda x, _: x + x[:1] - 0.5 * x[-1],
    "numbered": lambda x, _: x + tf.cast(tf.range(rows_of(x)), tf.float32)[:, None, None] / 12,
    "spectrum": lambda x, _: tf.math.real(tf.signal.fft(tf.complex(x, 0.0))) / 2,
    "branch": lambda x, _: tf.cond(tf.reduce_sum(x) > 0.1, lambda: tf.sin(x), lambda: x / 2),
    "custom_gradient": lambda x, _: centered_gradient(x),
    **{
        each.__name__: each
        for each in (
            *(by_time, mixed_by_reshaping, doubled, masked, longest_row, distinct_ids, words),
            *(picked, class_means, pairs, scanned, in_function, in_python),
        )
    },
}
LOSSES = {
    "mean": lambda losses, _: tf.reduce_mean(losses),
    "sum": lambda losses, _: tf.reduce_sum(losses) / 10,
    "masked": lambda losses, batch: v1.losses.compute_weighted_loss(losses, batch["length"] > 2),
    "root": lambda losses, _: tf.sqrt(tf.reduce_mean(losses * losses)),
    "worst": lambda losses, _: tf.reduce_logsumexp(losses),
}


def loss_of(blocks, loss):
    def model(batch):
        x = tf.reshape(tf.tanh(batch["x"] @ weights(4, 12, name="first")), [-1, 3, 4])
        for number, name in enumerate(blocks):
            with v1.variable_scope(f"block_{number}"):
                x = tf.ensure_shape(BLOCKS[name](x, batch), x.shape)
        logits = tf.reshape(x, [-1, 12]) @ weights(12, 3, name="last")
        return LOSSES[loss](cross_entropy(logits, batch["label"]), batch)

    return model


def model_fn(features, mode, params):
    model = loss_of(params["blocks"], params["loss"])
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, loss=model(features))
    loss, update = training(model)(features)
    with tf.control_dependencies([update]):
        train_op = v1.train.get_global_step().assign_add(1)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


class Drawn(eh.EstimatorTrial):
    def build_estimator(self):
        return tf.estimator.Estimator(model_fn, params=self.context.get_hparams())

    def _batches(self, rows):
        return self.context.wrap_dataset(rows).batch(self.context.get_per_slot_batch_size())

    def build_train_spec(self):
        return tf.estimator.TrainSpec(lambda: self._batches(records().repeat()))

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self._batches(records()))
