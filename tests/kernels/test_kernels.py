"""The native kernels on a model's own lookups, against TensorFlow's kernels on the same graph."""

import dataclasses
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from models import v1

from estimator_harness.compat.private import lazy_adam
from estimator_harness.compat.tf1.contrib.opt import adam as contrib
from estimator_harness.graphs import column_ids, lookups
from estimator_harness.kernels import library
from estimator_harness.kernels import session as native_kernels

legacy, train = tf.keras.optimizers.legacy, v1.train
# Each with the kernel that must serve it.
OPTIMIZERS = {
    "sgd": ("Scatter", lambda: train.GradientDescentOptimizer(0.1)),
    "momentum": ("Momentum", lambda: train.MomentumOptimizer(0.1, 0.9)),
    "nesterov": ("Momentum", lambda: train.MomentumOptimizer(0.1, 0.9, use_nesterov=True)),
    "adagrad": ("Adagrad", lambda: train.AdagradOptimizer(0.1)),
    "ftrl": ("Ftrl", lambda: train.FtrlOptimizer(0.3, -0.5, 0.1, 0.01, 0.02)),
    "ftrl_shrunk": (
        "Ftrl",
        lambda: train.FtrlOptimizer(0.3, l2_shrinkage_regularization_strength=0.1),
    ),
    "ftrl_power": ("Ftrl", lambda: train.FtrlOptimizer(0.3, -0.3)),
    "adam": ("Adam", lambda: train.AdamOptimizer(0.1)),
    "lazy_adam": ("LazyAdam", lambda: contrib.LazyAdamOptimizer(0.1)),
    "keras_sgd": ("Scatter", lambda: legacy.SGD(0.1)),
    "keras_momentum": ("Momentum", lambda: legacy.SGD(0.1, 0.9)),
    "keras_nesterov": ("Momentum", lambda: legacy.SGD(0.1, 0.9, nesterov=True)),
    "keras_adagrad": ("Adagrad", lambda: legacy.Adagrad(0.1)),
    "keras_ftrl": ("Ftrl", lambda: legacy.Ftrl(0.3, beta=0.1, l1_regularization_strength=0.01)),
    "keras_adam": ("Adam", lambda: legacy.Adam(0.1)),
    "keras_lazy_adam": ("LazyAdam", lambda: lazy_adam.LazyAdam(0.1)),
}


@dataclasses.dataclass
class Case:
    optimizer: str = "adam"
    # "gather" is `embedding_lookup`, and the combiners are those of a feature column.
    lookup: str = "gather"
    width: int = 17
    is_resource: bool = True
    has_int32_ids: bool = False
    table_rows: int = 30
    batch_rows: int = 7
    seed: int = 0


CASES = st.builds(
    Case,
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    lookup=st.sampled_from(["gather", "own_sparse", *lookups.COMBINERS]),
    width=st.sampled_from([1, 3, 8, 17, 40]),
    is_resource=st.booleans(),
    has_int32_ids=st.booleans(),
    table_rows=st.sampled_from([1, 5, 30]),
    seed=st.integers(0, 999),
)


class Model:
    """Two tables, so that each op has two members."""

    def __init__(self, case):
        self.case, random = case, np.random.default_rng(case.seed)
        is_resource = case.is_resource or case.optimizer.startswith("keras")
        self.graph = tf.Graph()
        with self.graph.as_default():
            self.ids = v1.sparse_placeholder(
                tf.int32 if case.has_int32_ids else tf.int64, [None] * 2
            )
            values = random.normal(size=(2, case.table_rows, case.width)).astype("f")
            tables = [v1.Variable(table, use_resource=is_resource) for table in values]
            self.output = tf.concat([self._look_up(table) for table in tables], -1)
            gradients = tf.gradients(tf.reduce_sum(tf.sin(self.output)), tables)
            with tf.control_dependencies([self.output]):
                optimizer = OPTIMIZERS[case.optimizer][1]()
                self.update = optimizer.apply_gradients(zip(gradients, tables, strict=True))
            self.variables, self.start = v1.global_variables(), v1.global_variables_initializer()

    def _look_up(self, table):
        if self.case.lookup == "gather":
            return tf.nn.embedding_lookup(table, tf.stack([self.ids.values] * 2, 1))
        if self.case.lookup == "own_sparse":
            return tf.nn.safe_embedding_lookup_sparse(table, self.ids, combiner="mean")
        batch = column_ids.filled(self.ids, None, self.case.lookup)
        return lookups.look_up([table], batch, self.case.lookup, None)

    def batches(self):
        """Rows of up to 20 ids, with repeats. Only a sparse lookup drops negative ones."""
        case, random = self.case, np.random.default_rng(self.case.seed)
        for share in (0.1, 0.9, 0, 0.5):
            indices = np.argwhere(random.random((case.batch_rows, 20)) < share)
            ids = random.integers(-(case.lookup != "gather"), case.table_rows, len(indices))
            yield v1.SparseTensorValue(indices, ids, (case.batch_rows, 20))

    def session(self, *, is_native, threads=0):
        config = v1.ConfigProto(intra_op_parallelism_threads=threads)
        session = v1.Session(graph=self.graph, config=config)
        if is_native:
            native_kernels.use_in(session)
        session.run(self.start)
        return session

    def trained(self, steps=4, **options):
        with self.session(**options) as session:
            fetches = [self.output, self.update]
            batches = list(self.batches())[:steps]
            outputs = [session.run(fetches, {self.ids: ids})[0] for ids in batches]
            return [*outputs, *session.run(self.variables)]


def native_types(graph):
    return {op.type for op in tf.Graph.get_operations(graph) if op.type.startswith("Harness")}


def check_equal_to_stock(case):
    model = Model(case)
    # TensorFlow only estimates a root there, and further steps would amplify the difference.
    is_estimated = case.optimizer == "adagrad" and case.width > 1
    steps = 1 if is_estimated else 4
    expected, found = (model.trained(steps, is_native=is_native) for is_native in (False, True))
    kernel = OPTIMIZERS[case.optimizer][0]
    is_native = bool({f"Harness{kernel}", f"HarnessRef{kernel}"} & native_types(model.graph))
    assert is_native == (case.optimizer != "ftrl_power" or case.width == 1)
    for result, value in zip(found, expected, strict=True):
        assert result.shape == value.shape
        scale = 1e-6 * is_estimated * np.abs(value).max(initial=1)
        np.testing.assert_allclose(result, value, rtol=0, atol=scale)


def test_the_kernels_are_built():
    assert library.cause_not_to_run() is None


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_has_stocks_bits(optimizer):
    number = list(OPTIMIZERS).index(optimizer)
    lookup = ["gather", *lookups.COMBINERS][number % 4]
    check_equal_to_stock(Case(optimizer, lookup, is_resource=number % 3 > 0))


@settings(max_examples=10)
@given(CASES)
@example(Case("keras_ftrl", "sum", width=1))
@example(Case("ftrl_power", width=1, is_resource=False))
@example(Case("lazy_adam", is_resource=False))
@example(Case("adam", is_resource=False))
@example(Case("adam", "own_sparse", has_int32_ids=True))
def test_outputs_and_weights_are_stocks(case):
    check_equal_to_stock(case)


@pytest.mark.slow
@settings(max_examples=400)
@given(CASES)
def test_outputs_and_weights_are_stocks_in_many_cases(case):
    check_equal_to_stock(case)


@pytest.mark.parametrize(("optimizer", "lookup"), [("adam", "gather"), ("adagrad", "mean")])
def test_threads_and_vector_widths_change_no_bit(optimizer, lookup):
    model = Model(Case(optimizer, lookup, width=40, table_rows=9000, batch_rows=700))
    results = []
    try:
        for threads, bits in [(1, 128), (2, 256), (5, 128)]:
            library.use_vectors(bits)
            results.append(model.trained(is_native=True, threads=threads))
    finally:
        library.use_vectors()
    for first, *others in zip(*results, strict=True):
        assert all(first.tobytes() == other.tobytes() for other in others)


def error_of(model, ids, *, is_native):
    with model.session(is_native=is_native) as session:
        before = session.run(model.variables[:2])
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            session.run(model.update, {model.ids: ids})
        np.testing.assert_array_equal(session.run(model.variables[:2]), before)
    return caught.value


@pytest.mark.parametrize(
    ("lookup", "row", "value"),
    [("gather", 1, 30), ("gather", 1, -1), ("mean", 1, 2**40), ("sum", 2, 3), ("sum", -1, 3)],
)
def test_a_bad_id_gives_stocks_error_at_the_models_own_op(lookup, row, value):
    model = Model(Case(lookup=lookup))
    ids = v1.SparseTensorValue([[0, 0], [row, 0]], [4, value], (2, 20))
    stock, native = (error_of(model, ids, is_native=is_native) for is_native in (False, True))
    assert re.search(r"^indices.*$", stock.message, re.M)[0] in native.message
    assert native.op.type == stock.op.type and native.op in model.graph.get_operations()
    assert "harness_native" not in native.message and __file__ in native.message


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_an_update_writes_nothing_for_a_bad_id(bad):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        table, ids = tf.Variable(tf.zeros([4, 2])), v1.placeholder(tf.int64, [None])
        update = table.scatter_add(tf.IndexedSlices(tf.ones([2, 2]), ids)).op
        native_kernels.use_in(session)
        session.run(table.initializer)
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[1\] = {bad} is not in"):
            session.run(update, {ids: [0, bad]})
        with pytest.raises(tf.errors.InvalidArgumentError, match="for each index"):
            session.run(update, {ids: [0, 1, 2]})
        assert native_types(graph) == {"HarnessScatter"} and not session.run(table).any()


FEATURES = {
    tf.int32: st.integers(-(2**31), 2**31 - 1),
    tf.int64: st.integers(-(2**63), 2**63 - 1),
    tf.string: st.binary(max_size=40),
}


@settings(max_examples=10)
@given(st.lists(st.sampled_from(list(FEATURES)), min_size=1, max_size=5), st.data())
def test_a_cross_has_stocks_ids(dtypes, data):
    rows = data.draw(st.integers(0, 4))
    values = [data.draw(st.lists(FEATURES[t], min_size=rows, max_size=rows)) for t in dtypes]
    with tf.Graph().as_default() as graph, v1.Session() as stock, v1.Session() as native:
        features = [v1.placeholder(dtype, [None]) for dtype in dtypes]
        columns = [feature[:, None] for feature in features]
        ids = [tf.sparse.cross_hashed(columns, n, key).values for n, key in [(9, 5), (2**40, None)]]
        table = tf.Variable(tf.range(9.0))
        fetches = [ids, table.scatter_add(tf.IndexedSlices(tf.cast(ids[0], "float32"), ids[0])).op]
        native_kernels.use_in(native)
        for session in (stock, native):
            session.run(table.initializer)
        feeds = dict(zip(features, values, strict=True))
        expected, found = (session.run(fetches, feeds)[0] for session in (stock, native))
    np.testing.assert_array_equal(found, expected)
    assert ("HarnessCross" in native_types(graph)) == (len(dtypes) < 5)
