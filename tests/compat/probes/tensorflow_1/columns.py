"""The feature columns of `tf.contrib.layers` and `tf.contrib.feature_column`."""

import numpy as np
import tensorflow as tf
from probing import Current, cases, error_of, normal
from tensorflow.contrib import feature_column, layers

PLACES = [[0, 0], [0, 1], [1, 0], [3, 0], [3, 1], [3, 2]]


def features():
    def sparse(values):
        return tf.SparseTensor(PLACES, values, [4, 3])

    return {
        "hashed": sparse(["red", "blue", "red", "grey", "pink", "teal"]),
        "keyed": sparse(list("abcbza")),
        "filed": sparse(list("cazbba")),
        "number": sparse(np.int64([3, 11, 7, 2, 40, 5])),
        "weight": sparse([1.0, 2.0, 0.5, 3.0, 1.5, 1.0]),
        "dense": tf.constant([["a"], ["c"], ["b"], ["a"]]),
        "pair": tf.constant(normal("pair", 4, 2)),
        "age": tf.constant([20, 35, 50, 65]),
    }


def vocabulary():
    (Current.folder / "words").write_text("a\nb\nc\n")
    return str(Current.folder / "words")


def sparse_columns():
    hashed = layers.sparse_column_with_hash_bucket("hashed", 5, combiner="sqrtn")
    keyed = layers.sparse_column_with_keys("keyed", list("abc"), combiner="mean")
    dense = layers.sparse_column_with_keys("dense", list("abc"))
    number = layers.sparse_column_with_integerized_feature("number", 4)
    pair = layers.bucketized_column(layers.real_valued_column("pair", 2), [-0.5, 0.5])
    age = layers.bucketized_column(layers.real_valued_column("age"), [30, 50])
    key = layers.SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY
    return {
        "hashed": hashed,
        "keyed": keyed,
        "dense": dense,
        "number": number,
        "filed": layers.sparse_column_with_vocabulary_file("filed", vocabulary(), 2, 3),
        "weighted": layers.weighted_sparse_column(hashed, "weight"),
        "pair": pair,
        "age": age,
        "crossed": layers.crossed_column([keyed, pair, dense], 11),
        "nested": layers.crossed_column([layers.crossed_column([number, age], 3), hashed], 13),
        "with_key": layers.crossed_column([hashed, dense, age], 7, "mean", hash_key=key),
    }


def real_columns():
    return [
        layers.real_valued_column("pair", 2, default_value=0.5),
        layers.real_valued_column("age", dtype=tf.int32, normalizer=lambda x: x // 10),
    ]


def dense_columns():
    sparse = sparse_columns()
    embedded = ("hashed", "filed", "number", "weighted", "crossed", "with_key")
    return [
        *real_columns(),
        sparse["pair"],
        sparse["age"],
        *(layers.one_hot_column(sparse[name]) for name in ("keyed", "number", "dense")),
        *(layers.embedding_column(sparse[name], 2) for name in embedded),
        layers.embedding_column(sparse["dense"], 3, "sqrtn", max_norm=0.5, trainable=True),
        *layers.shared_embedding_columns([sparse["keyed"], sparse["dense"]], 2, "sum"),
    ]


def probe_input():
    blocks = {}
    joined = layers.input_from_feature_columns(features(), dense_columns(), cols_to_outs=blocks)
    return joined, {column.name: block for column, block in blocks.items()}


def probe_weighted_sum():
    columns = [*sparse_columns().values(), *real_columns()]
    logits, weights, _ = layers.weighted_sum_from_feature_columns(
        features(), columns, 2, ["linear"], scope="wide"
    )
    names = {column.name: [each.op.name for each in own] for column, own in weights.items()}
    return logits, names, [len(tf.get_collection(key)) for key in ("linear", "model_variables")]


def probe_in_tensorflows_own_layers():
    return [
        tf.feature_column.input_layer(features(), dense_columns()),
        tf.feature_column.linear_model(features(), [*sparse_columns().values(), *real_columns()]),
    ]


def probe_parsing():
    columns = [*sparse_columns().values(), real_columns()[0]]
    specs = [
        layers.create_feature_spec_for_parsing(columns),
        tf.feature_column.make_parse_example_spec(dense_columns()[4:8]),
    ]
    return specs


def probe_an_embedding_from_a_checkpoint():
    path = str(Current.folder / "saved")
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable(normal("old", 5, 2), name="old").initializer)
        tf.train.Saver().save(session, path)
    column = layers.embedding_column(
        sparse_columns()["hashed"], 2, "sum", None, path, "old", trainable=False
    )
    return layers.input_from_feature_columns(features(), [column])


def probe_sequence_input():
    places = [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]
    steps = {"word": tf.SparseTensor(places, list("abca"), [2, 2, 2]), "x": tf.ones([2, 2, 3])}
    word = layers.sparse_column_with_keys("word", list("abc"))
    columns = [layers.one_hot_column(word), layers.embedding_column(word, 2)]
    return layers.sequence_input_from_feature_columns(
        steps, [*columns, layers.real_valued_column("x", 3)]
    )


def probe_sequence_columns():
    core = tf.feature_column
    ids = [
        feature_column.sequence_categorical_column_with_hash_bucket("hashed", 5),
        feature_column.sequence_categorical_column_with_identity("number", 12, default_value=0),
        feature_column.sequence_categorical_column_with_vocabulary_list("keyed", list("abc")),
        feature_column.sequence_categorical_column_with_vocabulary_file("filed", vocabulary(), 3),
    ]
    columns = [
        *(core.embedding_column(each, 2) for each in ids[:2]),
        *map(core.indicator_column, ids[2:]),
        feature_column.sequence_numeric_column("weight", default_value=-1.0),
    ]
    inputs = feature_column.sequence_input_layer(features(), columns)
    return inputs, core.make_parse_example_spec(columns)


@cases(one=1, five=5)
def probe_names_of_shared_embeddings(count):
    sources = [layers.sparse_column_with_hash_bucket(name, 3) for name in "edcba"[:count]]
    columns = layers.shared_embedding_columns(sources, 2)
    words = {name: features()["keyed"] for name in "abcde"}
    return layers.input_from_feature_columns(words, columns)


def probe_mistakes():
    sparse, age = sparse_columns(), layers.real_valued_column("age")
    return [
        error_of(layers.input_from_feature_columns, features(), [sparse["hashed"]]),
        error_of(layers.input_from_feature_columns, features(), [age, age]),
        error_of(layers.bucketized_column, age, [2, 1]),
        error_of(layers.crossed_column, [age, sparse["hashed"]], 5),
        error_of(layers.real_valued_column, "x", 2, [1.0]),
        error_of(layers.embedding_column, sparse["hashed"], 2, ckpt_to_load_from="x"),
        error_of(feature_column.sequence_input_layer, features(), [age]),
    ]
