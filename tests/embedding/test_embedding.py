import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from models import IDS, TRAIN, X, Y, batches, spec_of, trial_of, v1
from support import cases, command, history, largest_difference, weights
from table_models import TABLES, USERS, WORDS

import estimator_harness as eh
from estimator_harness.embedding import initial
from estimator_harness.storage import table_files

embedding = eh.embedding


def config_of(options=None, **changes):
    hyperparameters = {"global_batch_size": 12, **(options or {})}
    return {"max_steps": 20, "validate_every": 10, "hyperparameters": hyperparameters, **changes}


def all_weights(run):
    """The run's variables, with the tables and their slots as if they were plain ones."""
    found = weights(run)
    for folder in (Path(run.checkpoint).parent / "tables").glob("*"):
        table = table_files.SavedTable(folder)
        keys, columns = zip(*table.pieces(table.header.columns), strict=True)
        keys = np.concatenate(keys)
        order = np.argsort(keys if keys.dtype == object else np.abs(keys))
        for name in table.header.columns:
            found[folder.name if name == "vectors" else name] = np.concatenate(
                [each[name] for each in columns]
            )[order]
    return found


def assert_alike(first, second, tolerance=1e-5):
    assert largest_difference(all_weights(first), all_weights(second)) <= tolerance
    shared = ("accuracy", "auc", "count")
    for name in filter(second.metrics.__contains__, shared):
        assert first.metrics[name] == pytest.approx(second.metrics[name], abs=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "ftrl", "adam"])
def test_one_worker_matches_a_plain_variable(optimizer, tmp_path, capsys):
    def run(kind, **more):
        return eh.train(
            TABLES,
            config_of({"kind": kind, "optimizer": optimizer}, **more),
            run_dir=tmp_path / kind,
        )

    plain = run("plain")
    assert_alike(run("sharded", accumulate_steps=2), plain)
    assert_alike(run("dynamic"), plain)
    assert ("sweeps the whole table 'users'" in capsys.readouterr().err) == (optimizer == "adam")


@pytest.mark.parametrize("make", [embedding.LazyAdamOptimizer, embedding.LazyAdam])
def test_lazy_adam_against_numpy(make):
    with tf.Graph().as_default(), v1.Session() as session:
        table = embedding.ShardedEmbedding(3, 1, name="table", initializer="ones")
        ids = v1.placeholder(tf.int64, [None])
        loss, optimizer = tf.reduce_sum(table(ids) ** 2), make(0.1, epsilon=1e-8)
        pairs = zip(
            tf.gradients(loss, table.trainable_weights), table.trainable_weights, strict=True
        )
        update = optimizer.apply_gradients(pairs)
        session.run(v1.global_variables_initializer())
        rows, first, second = np.ones(3), np.zeros(3), np.zeros(3)
        for step, batch in enumerate([[0, 0, 1], [1], [2, 0]], start=1):
            session.run(update, {ids: batch})
            gradient, seen = 2 * rows * np.bincount(batch, minlength=3), sorted(set(batch))
            first[seen] = (0.9 * first + 0.1 * gradient)[seen]
            second[seen] = (0.999 * second + 0.001 * gradient**2)[seen]
            rows[seen] -= (
                0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * first[seen] / second[seen] ** 0.5
            )
        assert session.run(table.trainable_weights[0]).ravel() == pytest.approx(rows, abs=1e-5)


BAGS = st.lists(
    st.lists(st.tuples(st.integers(0, 19), st.integers(1, 4)), max_size=3), min_size=1, max_size=4
)


@settings(max_examples=25)
@given(
    BAGS,
    st.sampled_from(["sum", "mean", "sqrtn"]),
    st.booleans(),
    st.sampled_from(["ragged", "sparse", "dense"]),
)
def test_combiners_against_numpy(bags, combiner, is_weighted, layout):
    if layout == "dense":
        bags = [([*bag, (0, 1), (0, 1)])[:2] for bag in bags]
    expected = np.zeros((len(bags), 3))
    for row, bag in enumerate(bags):
        scales = np.array([weight if is_weighted else 1 for _, weight in bag])
        divisor = {"sum": 1, "mean": scales.sum(), "sqrtn": np.linalg.norm(scales)}[combiner]
        if bag:
            expected[row] = scales @ USERS[[id_ for id_, _ in bag]] / divisor
    with tf.Graph().as_default(), v1.Session() as session:
        convert = {
            "ragged": lambda x: x,
            "sparse": lambda x: x.to_sparse(),
            "dense": lambda x: x.to_tensor(),
        }[layout]
        ids, scales = (
            convert(tf.ragged.constant([[pair[i] for pair in bag] for bag in bags], dtype, 1))
            for i, dtype in enumerate([tf.int32, tf.float32])
        )
        table = embedding.ShardedEmbedding(20, 3, name="t", combiner=combiner, initializer=USERS)
        found = table(ids, scales if is_weighted else None)
        session.run(v1.global_variables_initializer())
        np.testing.assert_allclose(session.run(found), expected, atol=1e-5)


def test_without_a_combiner_the_layout_is_kept():
    with tf.Graph().as_default(), v1.Session() as session:
        table = embedding.ShardedEmbedding(20, 3, name="t", initializer=USERS)
        dense, ragged = table(tf.constant([[1, 2]])), table(tf.ragged.constant([[1], [], [2, 3]]))
        session.run(v1.global_variables_initializer())
        assert dense.shape == (1, 2, 3)
        assert (session.run(dense) == USERS[[[1, 2]]]).all()
        assert session.run(ragged).to_list() == [USERS[[1]].tolist(), [], USERS[2:4].tolist()]


def table_trial(make_table, keys=lambda features, mode: features["id"], **parts):
    def model(features, labels, mode):
        return spec_of(
            tf.reduce_sum(make_table()(keys(features, mode)), 1),
            labels,
            mode,
            lambda loss: v1.train.AdagradOptimizer(0.1).minimize(loss, v1.train.get_global_step()),
        )

    return trial_of(model, **parts)


@pytest.mark.parametrize("shift", [-20, 20])
def test_an_id_out_of_range_is_named(shift, run_dir):
    trial = table_trial(
        lambda: embedding.ShardedEmbedding(20, 2, name="users"),
        lambda features, _: features["id"] + shift,
    )
    with pytest.raises(eh.RunError, match=r"'users' takes ids from 0 to 19, but got -?\d+\.$"):
        eh.train(trial, {"max_steps": 2}, run_dir=run_dir)


@pytest.mark.parametrize(
    "initializer",
    [None, "normal", "glorot_uniform", lambda: tf.keras.initializers.RandomNormal(seed=1)],
)
def test_each_block_of_a_large_table_has_its_own_values(initializer, run_dir, monkeypatch):
    monkeypatch.setattr(initial, "BLOCK_VALUES", 100)
    chosen = initializer() if callable(initializer) else initializer
    eh.train(
        table_trial(lambda: embedding.ShardedEmbedding(333, 2, name="t", initializer=chosen)),
        {"max_steps": 1},
        run_dir=run_dir,
    )
    keys, vectors = embedding.read_table(run_dir, "t")
    assert keys.tolist() == list(range(333))
    assert len(np.unique(vectors)) > 660
    assert vectors[20:].std() == pytest.approx(
        {None: 0.029, "glorot_uniform": (2 / 335) ** 0.5}.get(initializer, 0.05), rel=0.1
    )


def test_a_dynamic_table_grows_up_to_its_capacity_and_only_in_training(tmp_path):
    def keys(features, mode):
        step = v1.train.get_global_step() if mode == TRAIN else -1
        return (tf.range(500, dtype=tf.int64) + 500 * step)[None] + 0 * features["id"][:, None]

    def trial(capacity):
        return table_trial(
            lambda: embedding.DynamicEmbedding(2, name="t", combiner="mean", capacity=capacity),
            keys,
        )

    config = {"max_steps": 9, "validate_every": 2, "checkpoint_every": 1}
    with pytest.raises(eh.RunError, match=r"'t' is full.*Raise the capacity"):
        eh.train(trial(2600), config, run_dir=tmp_path / "run")
    run = eh.train(trial(5000), config, run_dir=tmp_path / "run")
    found, vectors = embedding.read_table(run, "t")
    assert found.tolist() == list(range(4500))
    assert len(np.unique(vectors, axis=0)) > 4450
    assert run.metrics["loss"] == pytest.approx(np.log(2))  # Unknown keys give zeros.
    assert_alike(run, eh.train(trial(5000), config, run_dir=tmp_path / "straight"), 0)


@pytest.mark.parametrize(
    "kind", cases(["sharded", "words", "columns", "keras"], slow=["sharded", "keras"])
)
def test_resume_evaluate_export_and_warm_start(kind, tmp_path, capsys):
    config = config_of({"kind": kind, "optimizer": "lazy", "export": kind != "columns"})
    straight = eh.train(TABLES, config, run_dir=tmp_path / "straight")
    eh.train(TABLES, {**config, "max_steps": 7}, run_dir=tmp_path / "run")
    assert_alike(eh.train(TABLES, config, run_dir=tmp_path / "run"), straight, 0)
    assert "sweeps" not in capsys.readouterr().err
    assert history(straight, "validation")[0]["metrics"]["loss"] > straight.metrics["loss"]
    assert straight.estimator().evaluate(batches)["accuracy"] == pytest.approx(
        straight.metrics["accuracy"]
    )
    assert command("evaluate", straight.run_dir) == 0

    if kind != "columns":
        serve = tf.saved_model.load(straight.exports["raw"]).signatures["serving_default"]
        (served,) = serve(x=tf.constant(X), id=tf.constant(IDS)).values()
        assert np.mean(served.numpy().ravel().round() == Y) == pytest.approx(
            straight.metrics["accuracy"]
        )
    warm = eh.train(
        TABLES,
        {**config, "max_steps": 1, "warm_start": straight.run_dir},
        run_dir=tmp_path / "warm",
    )
    before, after = (embedding.read_table(run, "users") for run in (straight, warm))
    assert 0 < (before[1] != after[1]).any(1).sum() < len(before[0])
    assert kind != "words" or before[0].tolist() == sorted({each.encode() for each in WORDS})


def test_a_missing_shard_is_an_error(run_dir):
    run = eh.train(TABLES, config_of(keep_latest=1, keep_best=0), run_dir=run_dir)
    shutil.rmtree(run_dir / "checkpoints/20/tables/users/0")
    with pytest.raises(eh.RunError, match=r"tables/users/0/\S+ is missing"):
        embedding.read_table(run, "users")


def test_the_scope_puts_everything_back():
    families = (
        v1.train.Optimizer,
        tf.keras.optimizers.legacy.Optimizer,
        tf.keras.optimizers.Optimizer,
    )
    before = [dict(vars(family)) for family in families]
    with tf.Graph().as_default():
        table, dense = embedding.ShardedEmbedding(4, 2, name="t"), tf.Variable(1.0)
        table(tf.constant([1]))
        (shard,) = table.trainable_weights
        assert isinstance(shard, embedding.EmbeddingVariable)
        assert embedding.split_embedding_variable_from_others([dense, shard]) == ([shard], [dense])
        with pytest.raises(KeyError), embedding.OptimizerScope((dense, shard)):
            raise KeyError
        with pytest.raises(RuntimeError, match="list or a tuple"):
            embedding.OptimizerScope(shard)
    assert [dict(vars(family)) for family in families] == before


HALF = {"precision": "float16", "loss_scale": 1024}
# What the workers run, what one worker changes in that to compare, and the config of both.
ON_WORKERS = {
    "sharded": ({}, {"kind": "plain"}, {}),
    "words": ({"kind": "words", "optimizer": "lazy", "validation_records": 1}, {}, {}),
    "uneven": ({"optimizer": "sgd", "validation_records": 13}, {"kind": "plain"}, {}),
    "dynamic": ({"kind": "dynamic", "optimizer": "ftrl"}, {"kind": "plain"}, {}),
    "scope": ({"scope": True}, {"kind": "plain", "scope": False}, {"accumulate_steps": 2}),
    "overflow": ({"overflow": True}, {"kind": "plain"}, HALF),
    "scoped_half": ({"scope": True}, {"kind": "plain", "scope": False}, HALF),
    "columns": ({"kind": "columns"}, {}, {}),
    "keras": ({"kind": "keras"}, {}, {}),
}


@pytest.fixture(scope="module")
def on_one_worker(tmp_path_factory):
    @functools.cache
    def run(case):
        options, changes, more = ON_WORKERS[case]
        config = config_of({**options, **changes}, **more)
        return eh.train(TABLES, config, run_dir=tmp_path_factory.mktemp(case))

    return run


@pytest.mark.parametrize(
    ("size", "case"),
    cases(
        [*((2, case) for case in ON_WORKERS), (3, "words"), (3, "uneven")],
        on_every_engine=[(2, "words"), (2, "overflow")],
        slow=[(2, "scope"), (2, "scoped_half"), (3, "uneven")],
    ),
)
def test_many_workers_match_one(size, case, engine, pool_of, on_one_worker, run_dir):
    options, _, more = ON_WORKERS[case]
    outcome = pool_of(engine, size).train(TABLES, config_of(options, **more), run_dir)
    assert_alike(outcome.run, on_one_worker(case))
    # Keys, vectors and gradients: three rounds for three lookups.
    assert case != "sharded" or "all-to-alls: 3\n" in outcome.said


@pytest.mark.slow_unless_local
def test_shards_resume_exactly(two_workers, tmp_path):
    two_workers.train(TABLES, config_of(max_steps=7), tmp_path / "resumed")
    runs = [two_workers.train(TABLES, config_of(), tmp_path / n).run for n in ("resumed", "calm")]
    assert_alike(*runs, 0)


@pytest.mark.slow_unless_local
def test_shards_resume_on_another_number_of_workers(two_workers, on_one_worker, tmp_path):
    eh.train(TABLES, config_of(max_steps=7), run_dir=tmp_path / "grown")
    grown = two_workers.train(TABLES, config_of(), tmp_path / "grown").run
    assert_alike(grown, on_one_worker("sharded"))
    words = ON_WORKERS["words"][0]
    two_workers.train(TABLES, config_of(words, max_steps=7), tmp_path / "shrunk")
    shrunk = eh.train(TABLES, config_of(words), run_dir=tmp_path / "shrunk")
    assert_alike(shrunk, on_one_worker("words"))


@pytest.mark.slow_unless_local
def test_clipping_a_shard_is_refused(two_workers, run_dir):
    errors = two_workers.train(TABLES, config_of({"clip": True}), run_dir).errors
    assert errors[0].startswith("UsageError: Clipping would see one worker's share")


def test_a_keras_table_matches_the_embedding_layer(tmp_path):
    ours, plain = (
        eh.train(TABLES, config_of({"kind": kind}), run_dir=tmp_path / kind)
        for kind in ("keras", "plain keras")
    )
    assert embedding.read_table(ours, "users")[1] == pytest.approx(
        weights(plain)["users/embeddings"], abs=1e-6
    )
    assert ours.metrics == pytest.approx(plain.metrics, abs=1e-6)


def test_validation_sees_new_rows_behind_constant_ids(run_dir):
    trial = table_trial(
        lambda: embedding.ShardedEmbedding(20, 2, name="t"),
        lambda *_: tf.constant(IDS[:16]),
        train_input=lambda: batches().take(1),
        validation_input=lambda: batches().take(1),
    )
    run = eh.train(trial, {"max_steps": 9, "validate_every": 3}, run_dir=run_dir)
    assert run.metrics["loss"] == run.estimator().evaluate(lambda: batches().take(1))["loss"]


def test_a_v1_canned_estimator_trains_a_column(run_dir):
    def make():
        ids = tf.feature_column.categorical_column_with_identity("id", 20)
        column = embedding.embedding_column(ids, 2, initializer="zeros")
        return v1.estimator.DNNLinearCombinedClassifier(
            linear_feature_columns=[ids],
            dnn_feature_columns=[column],
            dnn_hidden_units=[3],
            dnn_activation_fn=tf.tanh,
        )

    run = eh.train(trial_of(estimator=make), {"max_steps": 9}, run_dir=run_dir)
    assert embedding.read_table(run, "id_embedding")[1].any()
    assert run.estimator().evaluate(batches)["auc"] == run.metrics["auc"]


def test_current_keras_optimizers_on_a_dynamic_table(tmp_path, capsys):
    def trial(optimizer):
        class Trial(eh.KerasTrial):
            def build_model(self):
                model = tf.keras.Sequential([embedding.DynamicEmbedding(1, name="t")])
                model.compile(optimizer, "mse")
                return model

            def build_training_data_loader(self):
                return IDS, Y

            build_validation_data_loader = build_training_data_loader

        return Trial

    eh.train(trial("sgd"), config_of(), run_dir=tmp_path / "sgd")
    assert "sweeps" not in capsys.readouterr().err
    with pytest.raises(eh.UsageError, match=r"Ftrl makes the gradient .* dense"):
        eh.train(trial("ftrl"), config_of(), run_dir=tmp_path / "ftrl")
