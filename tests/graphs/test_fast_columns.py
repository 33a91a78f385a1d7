"""Feature columns with fewer ops and with the native kernels, against TensorFlow's own."""

import collections
import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import event, example, given, reject, settings
from hypothesis import strategies as st
from models import trial_of, v1
from support import largest_difference

import estimator_harness as eh
from estimator_harness.compat.private import keras_state
from estimator_harness.graphs import fast_columns
from estimator_harness.kernels import session as native_kernels

fc, legacy = tf.feature_column, tf.keras.optimizers.legacy
ROWS, WORDS = 6, ["a", "b", "c", "unknown"]

CATEGORIES = {
    "hashed": lambda: fc.categorical_column_with_hash_bucket("word", 5),
    "hashed_numbers": lambda: fc.categorical_column_with_hash_bucket("number", 5, tf.int64),
    "identity": lambda: fc.categorical_column_with_identity("number", 7),
    "identity_with_default": lambda: fc.categorical_column_with_identity("number", 4, 2),
    "vocabulary": lambda: fc.categorical_column_with_vocabulary_list("word", WORDS[:3]),
    "vocabulary_with_buckets": lambda: fc.categorical_column_with_vocabulary_list(
        "word", WORDS[:2], num_oov_buckets=2
    ),
    "bucketized": lambda: fc.bucketized_column(fc.numeric_column("x"), [-0.5, 0.5]),
    "crossed": lambda: fc.crossed_column(["word", "number"], 6),
    "crossed_columns": lambda: fc.crossed_column(
        [CATEGORIES["vocabulary"](), CATEGORIES["bucketized"]()], 6
    ),
}
# Ftrl and momentum move a row whose gradient is zero, and so tell which rows were touched.
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "keras_adam": lambda: legacy.Adam(0.1),
    "keras_adagrad": lambda: legacy.Adagrad(0.1),
    "keras_ftrl": lambda: legacy.Ftrl(0.1),
    "keras_rmsprop": lambda: legacy.RMSprop(0.1, momentum=0.5),
}


@dataclasses.dataclass
class Case:
    category: str = "hashed"
    use: str = "embedding"
    layer: str = "keras"
    form: str = "vector"
    combiner: str = "mean"
    optimizer: str = "ftrl"
    max_norm: float | None = None
    is_weighted: bool = False
    is_partitioned: bool = False
    is_resource: bool = True
    is_clipped: bool = True
    has_fixed_batch: bool = False
    seed: int = 0


CASES = st.builds(
    Case,
    category=st.sampled_from(list(CATEGORIES)),
    use=st.sampled_from(["embedding", "shared", "linear", "indicator"]),
    layer=st.sampled_from(["keras", "v1"]),
    form=st.sampled_from(["vector", "one_column", "matrix", "sparse", "unordered"]),
    combiner=st.sampled_from(["mean", "sum", "sqrtn"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    max_norm=st.sampled_from([None, None, 0.5]),
    **{name: st.booleans() for name in ("is_resource", "is_clipped", "has_fixed_batch")},
    **{name: st.sampled_from([False, False, True]) for name in ("is_weighted", "is_partitioned")},
    seed=st.integers(0, 999),
)


def batches_of(case):
    """With missing, repeated, negative and unknown values, and one batch that has none at all."""
    random, width = np.random.default_rng(case.seed), 1 + 2 * (case.form[0] in "msu")
    top = 9 if case.category != "identity" else 7
    for share in (0.7, 1, 0, 0.5):
        is_there = random.random((ROWS, width)) < share
        values = {
            "word": np.where(is_there, random.choice(WORDS, is_there.shape), ""),
            "number": np.where(is_there, random.choice([-3, *range(top)], is_there.shape), -1),
            "weight": is_there * random.choice([-1, 0.5, 1, 2], is_there.shape).astype("f"),
        }
        yield values, is_there, random.normal(size=ROWS).astype("f")


def inputs_of(case):
    """Returns the features, and a feed for each batch."""
    rows = ROWS if case.has_fixed_batch else None
    dtypes = {"word": tf.string, "number": tf.int64, "weight": tf.float32}
    is_sparse = case.form in ("sparse", "unordered")
    shape = {"vector": [rows], "one_column": [rows, 1]}.get(case.form, [rows, 3])
    make = v1.sparse_placeholder if is_sparse else v1.placeholder
    features = {n: make(dtype, [None, None] if is_sparse else shape) for n, dtype in dtypes.items()}
    features["x"] = v1.placeholder(tf.float32, [rows])
    feeds = []
    for values, is_there, x in batches_of(case):
        indices = np.argwhere(is_there)[:: -1 if case.form == "unordered" else 1]
        feeds.append({features["x"]: x})
        for name, each in values.items():
            sparse = v1.SparseTensorValue(indices, each[tuple(indices.T)], each.shape)
            dense = each[:, 0] if case.form == "vector" else each
            feeds[-1][features[name]] = sparse if is_sparse else dense
    return features | {f"{name}2": each for name, each in features.items()}, feeds


def renamed(column):
    """A second column on the same data."""
    if "categorical_column" in column._fields:
        return column._replace(categorical_column=renamed(column.categorical_column))
    return column._replace(key=f"{column.key}2") if "key" in column._fields else column


def output_of(case, features):
    category = CATEGORIES[case.category]()
    if case.is_weighted:
        category = fc.weighted_categorical_column(category, "weight")
    if case.use == "linear":
        model = v1.feature_column.linear_model
        return model(features, [category], units=2, sparse_combiner=case.combiner)
    options = {"combiner": case.combiner, "max_norm": case.max_norm}
    if case.use == "indicator":
        columns = [fc.indicator_column(category)]
    elif case.use == "shared":
        share = fc.shared_embeddings
        share = share if case.layer == "keras" else v1.feature_column.shared_embedding_columns
        columns = share([category, renamed(category)], 3, **options)
    else:
        columns = [fc.embedding_column(category, 3, **options)]
    if case.layer == "v1":
        return v1.feature_column.input_layer(features, columns)
    partitioner = v1.get_variable_scope().partitioner
    return v1.keras.layers.DenseFeatures(columns, partitioner=partitioner)(features)


def trainer(case, lowered):
    """Returns a function that trains, and gives each step's output, the variables and any error."""
    partitioner = v1.fixed_size_partitioner(2) if case.is_partitioned else None
    is_keras = case.optimizer.startswith("keras")
    with tf.Graph().as_default() as graph, keras_state.fresh_keras_names(), lowered():
        v1.set_random_seed(0)
        tf.keras.utils.set_random_seed(0)
        features, feeds = inputs_of(case)
        is_resource = case.is_resource or is_keras
        with v1.variable_scope("model", use_resource=is_resource, partitioner=partitioner):
            output = output_of(case, features)
        noisy = tf.nn.dropout(output, 0.25) * v1.get_variable("scale", [], use_resource=True)
        loss = tf.reduce_sum((tf.tanh(noisy) - features["x"][:, None]) ** 2)
        variables = v1.trainable_variables()
        gradients = tf.gradients(loss, variables)
        if case.is_clipped:  # It sees whether an id's slices have been added up.
            gradients, _ = tf.clip_by_global_norm(gradients, 0.3)
        with tf.control_dependencies([loss, *map(tf.convert_to_tensor, gradients)]):
            update = OPTIMIZERS[case.optimizer]().apply_gradients(
                zip(gradients, variables, strict=True)
            )
        start = [v1.global_variables_initializer(), v1.tables_initializer()]
        variables = {v.op.name: v for v in v1.global_variables()}

    def train(prepare=lambda session: None, config=None):
        with v1.Session(graph=graph, config=config) as session:
            prepare(session)
            session.run(start)
            results = {"shape": output.shape}
            for step, feed in enumerate(feeds):
                try:
                    results[f"output {step}"] = session.run([output, update], feed)[0]
                except tf.errors.InvalidArgumentError:
                    return results, f"step {step} fails"
            return results | session.run(variables), None

    return train


def check_equal_to_stock(case):
    try:
        train_stock = trainer(case, contextlib.nullcontext)
        expected, failure = train_stock()
    except (ValueError, TypeError, AttributeError) as error:  # Not every use takes every column.
        with pytest.raises(type(error)):
            trainer(case, fast_columns.active)()
        reject()
    event(f"stock's failure: {failure}")
    train, plain = trainer(case, fast_columns.active), None
    if case.optimizer == "keras_adam":
        # Grappler regroups its `g * g * c` in some graphs only. The native kernel always does.
        plain = v1.ConfigProto()
        plain.graph_options.rewrite_options.arithmetic_optimization = "OFF"
    # Stock's own result may lack that regrouping, and its v1 Adagrad only estimates a root.
    native_tolerance = 1e-6 if case.optimizer in ("adagrad", "keras_adam") else 0
    shape = expected["shape"]
    for (results, own_failure), stocks, tolerance in [
        (train(config=plain), train_stock(config=plain)[0] if plain else expected, 0),
        (train(native_kernels.use_in), expected, native_tolerance),
    ]:
        assert results["shape"].is_subtype_of(shape)
        assert (results.keys(), own_failure) == (expected.keys(), failure)
        for name in sorted(stocks.keys() - {"shape"}):
            value = stocks[name]
            assert (results[name].shape, results[name].dtype) == (value.shape, value.dtype)
            np.testing.assert_allclose(results[name], value, tolerance, tolerance, err_msg=name)


@settings(max_examples=25)
@given(CASES)
@example(Case())
@example(Case(optimizer="keras_adam", is_clipped=False))
@example(Case(form="matrix", is_weighted=True, has_fixed_batch=True))
@example(Case(category="identity_with_default", form="one_column", has_fixed_batch=True))
@example(Case(category="vocabulary_with_buckets", use="indicator"))
@example(Case(category="vocabulary", form="unordered", optimizer="momentum"))
@example(Case(category="crossed", use="linear", is_resource=False))
@example(Case(category="bucketized", use="linear", is_partitioned=True))
@example(Case(form="sparse", is_weighted=True, max_norm=0.5, combiner="sqrtn"))
def test_outputs_weights_and_failures_are_stocks(case):
    check_equal_to_stock(case)


@pytest.mark.slow
@settings(max_examples=600)
@given(CASES)
def test_outputs_weights_and_failures_are_stocks_in_many_cases(case):
    check_equal_to_stock(case)


def op_counts(build):
    with tf.Graph().as_default() as graph, fast_columns.active():
        features = {"word": v1.placeholder(tf.string, [None])}
        columns = [fc.embedding_column(CATEGORIES["hashed"](), 3)]
        build(lambda: v1.feature_column.input_layer(features, columns))
        return collections.Counter(op.type for op in graph.get_operations())


def test_only_a_plain_lookup_is_lowered():
    def under_a_tape(lookup):
        with tf.GradientTape():
            lookup()

    def own_call(_):
        ids = v1.sparse_placeholder(tf.int64, [None, None])
        tf.nn.safe_embedding_lookup_sparse(tf.zeros([5, 3]), ids)

    assert not op_counts(lambda lookup: lookup())["SparseFillEmptyRows"]
    assert op_counts(under_a_tape)["SparseReshape"] == op_counts(own_call)["SparseReshape"] == 1


def test_a_column_of_the_users_own_may_drop_a_bucket():
    buckets = CATEGORIES["bucketized"]()

    class WithoutTheFirst(type(buckets)):
        def _get_sparse_tensors(self, *arguments, **keywords):
            pair = super()._get_sparse_tensors(*arguments, **keywords)
            return pair._replace(id_tensor=pair.id_tensor.with_values(pair.id_tensor.values - 1))

    with tf.Graph().as_default(), fast_columns.active(), v1.Session() as session:
        column = fc.embedding_column(
            WithoutTheFirst(*buckets), 1, initializer=tf.ones_initializer()
        )
        output = v1.feature_column.input_layer({"x": tf.constant([-1.0, 1.0])}, [column])
        session.run(v1.global_variables_initializer())
        assert session.run(output).tolist() == [[0], [1]]


def test_an_id_past_the_table_fails():
    with tf.Graph().as_default(), fast_columns.active(), v1.Session() as session:
        columns = [fc.embedding_column(CATEGORIES["identity"](), 3)]
        output = v1.feature_column.input_layer({"number": tf.constant([1, 7])}, columns)
        session.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.InvalidArgumentError, match="7"):
            session.run(output)


def test_a_run_goes_on_with_the_key_turned_off(tmp_path):
    graphs = []

    def estimator():
        ids = fc.categorical_column_with_identity("id", 20)
        return tf.estimator.DNNLinearCombinedClassifier(
            linear_feature_columns=[ids, fc.crossed_column([ids, ids], 9)],
            dnn_feature_columns=[fc.numeric_column("x", 4), fc.embedding_column(ids, 3)],
            dnn_hidden_units=[5],
            dnn_dropout=0.3,
        )

    class Look(v1.train.SessionRunHook):
        def begin(self):
            graphs.append([op.type for op in v1.get_default_graph().get_operations()])

    trial = trial_of(estimator=estimator, hooks=[Look()])
    fast = eh.train(trial, {"max_steps": 101}, run_dir=tmp_path / "fast")
    eh.train(trial, {"max_steps": 4}, run_dir=tmp_path / "mixed")
    mixed = eh.train(trial, {"max_steps": 101, "fast_columns": False}, run_dir=tmp_path / "mixed")
    assert ["SparseReshape" in types for types in graphs] == [False, False, True]
    assert largest_difference(fast, mixed) == 0
    assert fast.metrics == mixed.metrics
    assert zero_share(fast) == pytest.approx(zero_share(mixed)) and 0 <= zero_share(fast) < 1


def zero_share(run):
    path = max(tf.io.gfile.glob(f"{run.run_dir}/events.*"))
    values = [v for event in v1.train.summary_iterator(path) for v in event.summary.value]
    return [v.simple_value for v in values if v.tag.endswith("fraction_of_zero_weights")][-1]
