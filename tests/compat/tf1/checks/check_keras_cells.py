"""A checkpoint with TensorFlow 2's names for the weights of recurrent layers is restored too."""

import pytest
import tensorflow as tf
from graphs import assert_close, normal

layers = tf.keras.layers
# As Keras 2.15 names them, and as TensorFlow 1.15 did.
SCOPES = {
    "lstm/lstm_cell/{}": "lstm/{}",
    "rnn/stacked_rnn_cells/lower/{}": "rnn/{}",
    "rnn/stacked_rnn_cells/upper/{}": "rnn/{}_1",
}


@pytest.fixture
def variables():
    cells = [layers.SimpleRNNCell(2, name=name) for name in ("lower", "upper")]
    steps = layers.LSTM(2, return_sequences=True, unroll=True)(tf.ones([1, 2, 2]))
    tf.train.MomentumOptimizer(0.1, 0.9).minimize(layers.RNN(cells, unroll=True)(steps))
    by_name = {each.op.name: each for each in tf.global_variables()}
    return {
        longer.format(weight) + slot: by_name[shorter.format(weight) + slot]
        for longer, shorter in SCOPES.items()
        for weight in ("kernel", "recurrent_kernel", "bias")
        for slot in ("", "/Momentum")
    }


def save(values, path):
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.Saver({name: tf.Variable(value) for name, value in values.items()})
        session.run(tf.global_variables_initializer())
        return saver.save(session, str(path))


def test_longer_names_are_restored_unless_one_is_missing(variables, tmp_path):
    values = {
        name: normal(*each.shape.as_list()) + number
        for number, (name, each) in enumerate(variables.items())
    }
    saver = tf.train.Saver(sharded=True)
    with tf.Session() as session:
        saver.restore(session, save(values, tmp_path / "whole"))
        assert_close(session.run(variables), values)
        del values["lstm/lstm_cell/bias"]
        with pytest.raises(tf.errors.NotFoundError):
            saver.restore(session, save(values, tmp_path / "partial"))
