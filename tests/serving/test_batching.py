"""Rows share a batch only if that changes no result, and the usual models do share batches."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command

from estimator_harness.serving.batching import Batcher
from estimator_harness.serving.layouts.analysis import analyze

v1, columns = tf.compat.v1, tf.feature_column


@pytest.fixture(scope="module", autouse=True)
def without_the_sample_check():
    """The rules alone must give the right results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batcher, "_is_as_alone", lambda *arguments: True)
        yield


def parse(records, feature, name="ids"):
    return tf.io.parse_example(records, {name: feature})[name]


def sparse(records, name="ids"):
    return parse(records, tf.io.VarLenFeature(tf.int64), name)


def words(records):
    return parse(records, tf.io.FixedLenFeature([], tf.string, ""), "text")


def floats(tensor):
    return tf.cast(tensor, tf.float32)


TABLE = np.arange(18, dtype=np.float32).reshape(6, 3) % 5

# Each makes a matrix of the records.
SOURCES = {
    "fixed": lambda r: parse(r, tf.io.FixedLenFeature([3], tf.float32), "x"),
    "sequence": lambda r: parse(r, tf.io.FixedLenSequenceFeature([], tf.int64, True)),
    "sparse": lambda r: tf.sparse.to_dense(sparse(r), 1),
    "ragged": lambda r: parse(r, tf.io.RaggedFeature(tf.int64)).to_tensor(),
    "cut": lambda r: parse(r, tf.io.RaggedFeature(tf.int64)).to_tensor(shape=[None, 2]),
    "split": lambda r: tf.strings.length(tf.strings.split(words(r)).to_tensor()),
    "old split": lambda r: tf.strings.length(tf.sparse.to_dense(v1.string_split(words(r)), "")),
    "multi-hot": lambda r: tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(sparse(r), -1), 6), 1),
    "hot padding": lambda r: tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(sparse(r), 0), 6), 1),
    "cold padding": lambda r: tf.reduce_sum(
        tf.one_hot(tf.sparse.to_dense(sparse(r), -1), 6, 2, 1), 1
    ),
    "embedded": lambda r: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), sparse(r)),
    "width": lambda r: tf.fill([tf.size(r), 2], sparse(r).dense_shape[1]),
}


def counts_in_batch(x):
    distinct, places = tf.unique(tf.reduce_sum(x, 1))
    counts = tf.math.unsorted_segment_sum(tf.ones_like(places), places, tf.size(distinct))
    return floats(tf.gather(counts, places))[:, None]


def row_numbers(x):
    return tf.range(tf.shape(x)[0])


# Each makes a matrix of a matrix.
APART = {
    "scaled": lambda x: 2 * tf.nn.relu(x) - 1,
    "sum": lambda x: tf.reduce_sum(x, 1, keepdims=True),
    "running sum": lambda x: tf.cumsum(x, -1),
    "mirrored": lambda x: x[:, ::-1],
    "joined": lambda x: tf.concat([x, tf.ones_like(x)], 1),
    "padded": lambda x: tf.pad(x, [[0, 0], [1, 0]]),
    "by width": lambda x: x / floats(tf.shape(x)[1] + 1),
    "stacked": lambda x: tf.reduce_max(tf.stack([x, -x], 1), 1),
    "outer": lambda x: tf.reduce_sum(tf.einsum("bi,bj->bij", x, x), -1),
    "gathered": lambda x: tf.gather(x, row_numbers(x)),
}
MIXING = {
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "integer maximum": lambda x: x + floats(tf.reduce_max(tf.cast(tf.reduce_sum(x, 1), tf.int32))),
    "running down": lambda x: tf.cumsum(x, -2),
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: tf.gather(x, (row_numbers(x) + 1) % tf.shape(x)[0]),
    "first row": lambda x: x + x[:1],
    "numbered": lambda x: x + floats(row_numbers(x))[:, None],
    "by batch size": lambda x: x * floats(tf.shape(x)[0]),
    "by size": lambda x: x * floats(tf.size(x)),
    "pairs": lambda x: tf.matmul(x, x, transpose_b=True),
    "broadcast": lambda x: tf.reduce_sum(x, 1) + tf.reduce_sum(x, 1, keepdims=True),
    "regrouped": lambda x: tf.reshape(tf.transpose(x), tf.shape(x)),
    "tiled": lambda x: tf.reshape(tf.tile(x, [2, 1]), [tf.shape(x)[0], 2 * tf.shape(x)[1]]),
    "softmax down": lambda x: tf.nn.softmax(tf.reduce_sum(x, 1))[:, None],
    "counts": counts_in_batch,
    "branch": lambda x: tf.cond(tf.reduce_any(x > 4), lambda: x + 1, lambda: x),
}
STEPS = APART | MIXING


def example(row):
    features = {
        "x": tf.train.Feature(float_list={"value": row["x"]}),
        "ids": tf.train.Feature(int64_list={"value": row["ids"]}),
        "weights": tf.train.Feature(float_list={"value": row.get("weights", [])}),
        "text": tf.train.Feature(bytes_list={"value": [row["text"].encode()]}),
    }
    return tf.train.Example(features={"feature": features}).SerializeToString()


def save(folder, model, in_function=False):
    """Returns a function that gives the model's result for a batch of records."""
    if in_function:
        module = tf.Module()
        module.inner = tf.function(model)
        spec = tf.TensorSpec([None], tf.string, "records")
        module.serve = tf.function(lambda records: {"y": module.inner(records)}, [spec])
        tf.saved_model.save(module, str(folder), module.serve)
        return lambda records: module.serve(tf.constant(records))["y"].numpy()
    session = v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        records = v1.placeholder(tf.string, [None])
        y, tables = model(records), v1.tables_initializer()
        session.run([v1.global_variables_initializer(), tables])
        v1.saved_model.simple_save(session, str(folder), {"records": records}, {"y": y}, tables)
    return lambda batch: session.run(y, {records: batch})


def predict(folder, rows, as_records=False, status=0):
    path, output = folder / ("in.tfrecord" if as_records else "in.jsonl"), folder / "out.jsonl"
    if as_records:
        with tf.io.TFRecordWriter(str(path)) as writer:
            for row in rows:
                writer.write(example(row))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert command("predict", folder / "model", f"--input={path}", f"--output={output}") == status
    return [] if status else [json.loads(line)["y"] for line in output.read_text().splitlines()]


def assert_as_alone(found, run, rows):
    for result, row in zip(found, rows, strict=True):
        (alone,) = run([example(row)])
        assert np.shape(result) == alone.shape
        np.testing.assert_allclose(result, alone, rtol=1e-4, atol=1e-5)


def chain(source, steps, records):
    return functools.reduce(lambda x, step: STEPS[step](x), steps, floats(SOURCES[source](records)))


ROWS = [
    {"x": [1, 0, 5], "ids": [1, 2, 5], "weights": [1, 2, 3], "text": "a bb ccc"},
    {"x": [2, 2, 2], "ids": [3], "weights": [0.5], "text": "dddd"},
    {"x": [0, 3, 1], "ids": [], "weights": [], "text": "a"},
    {"x": [4, 1, 1], "ids": [0, 4, 4], "weights": [2, -1, 1], "text": "bb a"},
]
DRAWN_ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "x": st.lists(st.integers(0, 5), min_size=3, max_size=3),
            "ids": st.lists(st.integers(0, 5), max_size=3),
            "text": st.sampled_from(["a", "bb a", "a bb ccc"]),
        }
    ),
    max_size=4,
)


@settings(max_examples=30)
@given(
    source=st.sampled_from(list(SOURCES)),
    steps=st.lists(st.sampled_from(list(APART)) | st.sampled_from(list(STEPS)), max_size=3),
    drawn=DRAWN_ROWS,
    in_function=st.booleans(),
    as_records=st.booleans(),
)
def test_each_row_gets_its_result_alone(
    source, steps, drawn, in_function, as_records, tmp_path_factory
):
    folder, rows = tmp_path_factory.mktemp("drawn"), ROWS + drawn
    run = save(folder / "model", lambda records: chain(source, steps, records), in_function)
    assert_as_alone(predict(folder, rows, as_records), run, rows)


@pytest.mark.parametrize("source", SOURCES)
def test_padding_reaches_no_row(source, tmp_path):
    run = save(tmp_path / "model", lambda records: chain(source, ["by width"], records))
    assert_as_alone(predict(tmp_path, ROWS), run, ROWS)


@pytest.mark.parametrize("shape", [[None, 3], [None, None]], ids=["fixed", "open"])
def test_the_rules_tell_mixing_from_the_rest(shape):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, shape)
        refused = [name for name, step in STEPS.items() if analyze([x], {"y": step(x)}).obstacle]
    assert refused == list(MIXING)


def column_model(records):
    ids = columns.categorical_column_with_identity("ids", 6, default_value=0)
    text = columns.categorical_column_with_vocabulary_list("text", ["a"], num_oov_buckets=3)
    weighted = columns.weighted_categorical_column(ids, "weights")
    x = columns.numeric_column("x", [3])
    buckets = columns.bucketized_column(x, [1, 3])
    crossed = columns.crossed_column([buckets, text], 7)
    deep = [x, buckets, *map(columns.indicator_column, (ids, weighted, crossed))]
    deep += [columns.embedding_column(text, 2, max_norm=0.5), columns.embedding_column(weighted, 2)]
    features = tf.io.parse_example(records, columns.make_parse_example_spec(deep))
    with v1.variable_scope("parts", partitioner=v1.fixed_size_partitioner(2)):
        layer = v1.feature_column.input_layer(features, deep)
    wide = v1.feature_column.linear_model(features, [weighted, buckets, crossed], trainable=False)
    return tf.concat([layer, wide], 1)


@pytest.mark.parametrize("as_records", [False, True])
def test_feature_columns_share_one_batch(as_records, tmp_path, monkeypatch):
    run, sizes, run_batch = save(tmp_path / "model", column_model), [], Batcher._run
    monkeypatch.setattr(Batcher, "_run", lambda s, x: sizes.append(len(x)) or run_batch(s, x))
    assert_as_alone(predict(tmp_path, ROWS, as_records), run, ROWS)
    assert sizes == [len(ROWS)]


def test_a_row_does_not_borrow_its_neighbours_weight(tmp_path, capsys):
    save(tmp_path / "model", column_model)
    rows = [{**ROWS[0], "weights": [1, 2]}, {**ROWS[1], "weights": [3, 4]}]
    predict(tmp_path, rows, status=2)
    assert "line 1: the model refuses it" in capsys.readouterr().err


def test_a_keras_model_shares_batches(tmp_path, capsys):
    layers = tf.keras.layers
    inputs = tf.keras.Input([3], name="x", dtype="int32")
    hidden = layers.Conv1D(4, 2, padding="same")(layers.Embedding(6, 4)(inputs))
    hidden = layers.Dense(4)(layers.Dropout(0.5)(layers.BatchNormalization()(hidden)))
    hidden = layers.MultiHeadAttention(2, 2)(hidden, hidden)
    hidden = layers.LayerNormalization()(hidden)
    text = tf.keras.Input([1], name="text", dtype="string")
    tokens = layers.TextVectorization(vocabulary=["a", "bb"], output_sequence_length=2)(text)
    counts = layers.CategoryEncoding(4, "count")(tokens)
    joined = layers.concatenate(
        [layers.GlobalMaxPool1D()(hidden), layers.Flatten()(hidden), counts]
    )
    model = tf.keras.Model([inputs, text], layers.Dense(2, "softmax", name="y")(joined))
    tf.saved_model.save(model, str(tmp_path / "model"))
    expected = [model([tf.constant([row["x"]]), tf.constant([[row["text"]]])])[0] for row in ROWS]
    np.testing.assert_allclose(predict(tmp_path, ROWS), expected, atol=1e-5)
    assert "alone" not in capsys.readouterr().err


@pytest.mark.parametrize("in_function", [False, True])
def test_every_parser_gets_its_features(in_function, tmp_path):
    def model(records):
        first = parse(records, tf.io.FixedLenFeature([3], tf.float32, [0] * 3), "x")
        again = tf.sparse.to_dense(parse(records, tf.io.VarLenFeature(tf.float32), "x"))
        return first + again + floats(tf.strings.length(words(tf.identity(records))))[:, None]

    save(tmp_path / "model", model, in_function)
    assert predict(tmp_path, ROWS) == [[2 * x + len(row["text"]) for x in row["x"]] for row in ROWS]


def test_a_parser_in_a_loop_takes_records_only(tmp_path, capsys):
    def count(record):
        spec = {"ids": tf.io.VarLenFeature(tf.int64)}
        return tf.size(tf.io.parse_single_example(record, spec)["ids"].values)

    def model(records):
        return tf.strings.length(words(records)) + tf.map_fn(count, records, tf.int32)

    save(tmp_path / "model", model)
    expected = [len(row["text"]) + len(row["ids"]) for row in ROWS]
    assert predict(tmp_path, ROWS, as_records=True) == expected
    predict(tmp_path, ROWS, status=2)
    assert "column 'records': it is missing" in capsys.readouterr().err
