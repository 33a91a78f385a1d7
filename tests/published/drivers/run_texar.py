"""An encoder, and a decoder with attention that extends tf.contrib.seq2seq's classes."""

import common
import tensorflow as tf
import texar.tf as tx

CELL = {"rnn_cell": {"kwargs": {"num_units": 8}}}


def model_fn(features, mode):
    lengths = tf.fill([8], 5)
    words = tx.modules.WordEmbedder(vocab_size=10, hparams={"dim": 4})(features)
    memory, _ = tx.modules.UnidirectionalRNNEncoder(hparams=CELL)(words, sequence_length=lengths)
    hparams = {**CELL, "attention": {"kwargs": {"num_units": 8}}}
    decoder = tx.modules.AttentionRNNDecoder(memory, lengths, vocab_size=10, hparams=hparams)
    outputs, _, _ = decoder(inputs=words, sequence_length=lengths)
    loss = tx.losses.sequence_sparse_softmax_cross_entropy(features, outputs.logits, lengths)
    train_op = tx.core.get_train_op(loss, global_step=tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, outputs.sample_id, loss, train_op)


rows = (common.draws(64, 5) * 10).astype("int32")
common.train_evaluate_predict(tf.estimator.Estimator(model_fn, "out"), common.batches(rows))
