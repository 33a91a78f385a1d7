"""The project's own parts of `tf.contrib.data`, `.lookup` and `.layers`."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from graphs import assert_close, normal, run, variable_names

from estimator_harness import UsageError

data, lookup, layers = tf.contrib.data, tf.contrib.lookup, tf.contrib.layers


def all_values(source):
    tensor = source if tf.is_tensor(source) else source.make_one_shot_iterator().get_next()
    values = []
    with tf.Session() as session, contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            values.append(session.run(tensor).tolist())
    return values


def test_a_short_last_batch_is_dropped():
    numbers = tf.data.Dataset.range(5)
    assert all_values(numbers.apply(data.batch_and_drop_remainder(2))) == [[0, 1], [2, 3]]
    padded = data.padded_batch_and_drop_remainder(3, [None], np.int64(9))
    assert all_values(numbers.map(tf.range).apply(padded)) == [[[9, 9], [0, 9], [0, 1]]]


def test_sloppy_interleave_gives_each_element():
    mixed = tf.data.Dataset.range(4).apply(data.sloppy_interleave(tf.data.Dataset.range, 2))
    assert sorted(all_values(mixed)) == [0, 0, 0, 1, 1, 2]


def test_batches_of_features_are_read(tmp_path):
    with tf.python_io.TFRecordWriter(str(tmp_path / "rows")) as writer:
        for number in range(3):
            example = tf.train.Example()
            example.features.feature["n"].int64_list.value.append(number)
            writer.write(example.SerializeToString())
    features = {"n": tf.FixedLenFeature([], tf.int64)}
    batch = data.read_batch_features(
        str(tmp_path / "r*"), 4, features, randomize_input=False, num_epochs=2
    )
    assert all_values(batch["n"]) == [[0, 1, 2, 0], [1, 2]]


def test_tables_look_up_both_ways():
    words, asked, ids = ["a", "b"], tf.constant(["b", "z"]), tf.constant([1, 5], tf.int64)
    found = run(
        [
            lookup.index_table_from_tensor(mapping=words, num_oov_buckets=1).lookup(asked),
            lookup.string_to_index(asked, words),
            lookup.index_to_string_table_from_tensor(mapping=words, default_value="?").lookup(ids),
            lookup.index_to_string(ids, words),
        ]
    )
    assert [each.tolist() for each in found] == [[1, 2], [1, -1], [b"b", b"?"], [b"b", b"UNK"]]


def test_a_hash_table_has_its_init():
    table = lookup.HashTable(lookup.KeyValueTensorInitializer(["a"], [4]), -1, "shared")
    with tf.Session() as session:
        table.init.run()
        assert session.run(table.lookup(tf.constant(["a", "b"]))).tolist() == [4, -1]


def test_embed_sequence_makes_a_table_that_can_be_reused():
    table, ids = normal(5, 3), np.array([[4, 0], [1, 1]])
    first = layers.embed_sequence(ids, 5, 3, initializer=tf.constant_initializer(table))
    second = layers.embed_sequence(ids[0], scope="EmbedSequence", reuse=True)
    assert variable_names() == ["EmbedSequence/embeddings"]
    assert tf.contrib.framework.get_model_variables() == tf.global_variables()
    assert_close(run([first, second]), [table[ids], table[ids[0]]])
    with pytest.raises(ValueError, match="needs vocab_size"):
        layers.embed_sequence(ids)


def test_a_sparse_lookup_averages_and_skips_invalid_ids():
    table = normal(5, 3)
    ids = tf.SparseTensor([[0, 0], [0, 1], [0, 2]], np.int64([1, 3, -1]), [2, 3])
    found = run(layers.safe_embedding_lookup_sparse([tf.constant(table)], ids))
    assert_close(found, np.stack([table[[1, 3]].mean(0), np.zeros(3)]))


def test_an_argument_of_a_column_that_is_not_supported_is_refused():
    with pytest.raises(UsageError, match="doesn't support hash_keys"):
        layers.sparse_column_with_hash_bucket("x", 5, hash_keys=[[1, 2]])
    with pytest.raises(ValueError, match="use its input_layer"):
        layers.input_from_feature_columns({}, [tf.feature_column.numeric_column("x")])
