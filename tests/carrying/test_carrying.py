"""A model whose columns have changed starts with the rows that it had. NumPy says which."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from models import trial_of, v1
from support import command, weights

import estimator_harness as eh
from estimator_harness.carrying.blocks import Block, Ids, row_map
from estimator_harness.storage.saved_weights import weights_in

columns = tf.feature_column
OLD, NEW = ["a", "b", "c"], ["new", "c", "a", "newer"]
# With two buckets: the earlier row of each new one, and the new rows.
KEPT, FROM, FRESH = [1, 2, 4, 5], [2, 0, 3, 4], [0, 3]


def batches():
    words = ["a", "b", "c", "x", "y", "z", "w"]
    features = {"word": words, "other": words[::-1], "x": np.linspace(0, 1, 7, dtype="float32")}
    return tf.data.Dataset.from_tensors((features, np.arange(7, dtype="float32")))


def vocabulary(words, key="word"):
    return columns.categorical_column_with_vocabulary_list(key, words, num_oov_buckets=2)


def trial(layers, *, learns=True, optimizer=lambda: v1.train.AdagradOptimizer(0.1)):
    """Without `learns` the gradients are 0, so its checkpoint shows what it began with."""

    def model_fn(features, labels, mode):
        loss = tf.reduce_mean((tf.reduce_sum(layers(features), 1) - labels) ** 2)
        step, chosen = v1.train.get_global_step(), optimizer()
        if mode != "train":
            return tf.estimator.EstimatorSpec(mode, loss=loss)
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=chosen.minimize(loss * float(learns), step)
        )

    return trial_of(model_fn, batches, batches)


def two_days(folder, layers, old, new, key="continue_from", **options):
    first = trial(functools.partial(layers, old), **options)
    second = trial(functools.partial(layers, new), learns=False, **options)
    before = eh.train(first, {"steps": 3}, run_dir=folder / "1")
    return before, eh.train(second, {"steps": 2, key: before.run_dir}, run_dir=folder / "2")


def every_kind(words, features):
    word = vocabulary(words)
    shared = v1.feature_column.shared_embedding_columns([word, vocabulary(words, "other")], 2)
    with v1.variable_scope("parted", partitioner=v1.fixed_size_partitioner(2)):
        parted = v1.feature_column.input_layer(features, [columns.embedding_column(word, 2)])
    with v1.variable_scope("indicated"):
        indicated = v1.feature_column.input_layer(features, [columns.indicator_column(word)])
        indicated = v1.layers.dense(indicated, 2, use_bias=False)
    embedded = v1.feature_column.input_layer(features, [columns.embedding_column(word, 2), *shared])
    linear = v1.feature_column.linear_model(features, [word])
    return tf.concat([parted, indicated, embedded, linear], 1)


@pytest.mark.parametrize(("key", "last_step"), [("continue_from", 5), ("warm_start", 2)])
def test_each_word_and_bucket_keeps_its_row_and_its_slots(key, last_step, tmp_path, capsys):
    before, after = two_days(tmp_path, every_kind, OLD, NEW, key)
    old, new = weights(before), weights(after)
    tables = [name for name in old if np.shape(old[name])[:1] == (5,)]
    assert len(tables) == 10 and after.step == last_step
    for name in tables:
        np.testing.assert_array_equal(new[name][KEPT], old[name][FROM], name)
        if name.endswith("/Adagrad"):
            np.testing.assert_array_equal(new[name][FRESH], np.float32(0.1))
    assert after.lineage["remapped"][tables[0].removesuffix("/Adagrad")] == {
        "kept": 4,
        "new": 2,
        "dropped": 1,
    }
    assert (after.lineage["key"], after.lineage["step"], after.lineage["new"]) == (key, 3, [])
    capsys.readouterr()
    assert command("status", after.run_dir) == 0
    assert f"{before.run_dir} at step 3" in capsys.readouterr().out


def test_the_first_layer_keeps_the_other_columns(tmp_path):
    def layers(names, features):
        known = {
            "other": columns.embedding_column(vocabulary(OLD, "other"), 2),
            "word": columns.embedding_column(vocabulary(OLD), 3),
            "x": columns.numeric_column("x"),
        }
        inputs = v1.feature_column.input_layer(features, [known[name] for name in names])
        return v1.layers.dense(tf.nn.dropout(inputs, 0.1), 4)

    before, after = two_days(tmp_path, layers, ["word", "x"], ["other", "x"])
    for name in ("dense/kernel", "dense/kernel/Adagrad"):
        np.testing.assert_array_equal(weights(after)[name][2], weights(before)[name][3])
    assert after.lineage["remapped"] == {"dense/kernel": {"kept": 1, "new": 2, "dropped": 3}}
    assert after.lineage["new"][0] == "input_layer/other_embedding/embedding_weights"


def indicated(words, features):
    chosen = [columns.indicator_column(vocabulary(words)), columns.numeric_column("x")]
    return v1.feature_column.input_layer(features, chosen)


def test_all_that_meets_the_columns_value_by_value_follows_them(tmp_path):
    def layers(words, features):
        x = v1.layers.batch_normalization(indicated(words, features), training=True, name="norm")
        x = tf.reshape(x, [-1, x.shape[1]])
        hidden = v1.layers.dense(x + x * v1.layers.dense(x, x.shape[1], name="cross"), 6)
        with v1.variable_scope("head"):  # Its kernel's name ends as the first layer's does.
            return v1.layers.dense(hidden, 1)

    before, after = two_days(tmp_path, layers, OLD, NEW)
    old, new, kept, former = weights(before), weights(after), [*KEPT, 6], [*FROM, 5]
    for name in ("norm/gamma", "norm/beta/Adagrad", "cross/bias", "dense/kernel"):
        np.testing.assert_array_equal(new[name][kept], old[name][former], name)
    np.testing.assert_array_equal(
        new["cross/kernel"][kept][:, kept], old["cross/kernel"][former][:, former]
    )
    assert "norm/moving_variance" in after.lineage["remapped"]
    assert "head/dense/kernel" in after.lineage["carried"]


def test_a_variable_behind_an_unknown_op_is_not_carried_in_the_wrong_order(tmp_path):
    def layers(words, features):
        norm = tf.keras.layers.LayerNormalization(center=False, scale=False)
        return v1.layers.dense(norm(indicated(words, features)), 2)

    with pytest.raises(eh.UsageError, match=r"not known which values.*: dense/kernel, "):
        two_days(tmp_path, layers, OLD, OLD[::-1])


def test_a_label_vocabulary_in_another_order_is_refused(tmp_path):
    def day(words, **config):
        def estimator():
            chosen = [columns.numeric_column("x")]
            return tf.estimator.LinearClassifier(chosen, n_classes=3, label_vocabulary=words)

        def labelled():
            return tf.data.Dataset.from_tensors(({"x": [1.0]}, ["a"]))

        made = trial_of(None, labelled, labelled, estimator=estimator)
        return eh.train(made, {"steps": 1, **config}, run_dir=tmp_path / words[0])

    with pytest.raises(eh.UsageError, match="label_vocabulary have changed"):
        day(OLD[::-1], continue_from=day(OLD).run_dir)


def test_slots_that_are_saved_for_each_part(tmp_path):
    def day(words, weight, **config):
        def estimator():
            return v1.estimator.LinearRegressor(
                [vocabulary(words)],
                weight_column=weights_of(weight),
                optimizer=v1.train.AdagradOptimizer(0.1),
                partitioner=v1.fixed_size_partitioner(2),
            )

        made = trial_of(None, batches, batches, estimator=estimator)
        run = eh.train(made, {"steps": 1, **config}, run_dir=tmp_path / words[0])
        found = weights_in(run.checkpoint)
        slots = [found[name] for name in sorted(found) if "word/weights/part" in name]
        return np.concatenate([slot.rows(0, slot.shape[0]) for slot in slots])

    old, new = day(OLD, 1.0), day(NEW, 0.0, continue_from=str(tmp_path / "a"))
    assert len(np.unique(old)) == 5
    np.testing.assert_array_equal(new[KEPT], old[FROM])


def test_a_shared_table_outlives_one_of_its_columns(tmp_path):
    def layers(keys, features):
        shared = v1.feature_column.shared_embedding_columns([vocabulary(OLD, k) for k in keys], 2)
        return v1.feature_column.input_layer(features, shared)

    runs = two_days(tmp_path, layers, ["word", "other"], ["word"])
    old, new = ([v for _, v in sorted(weights(run).items()) if np.ndim(v)] for run in runs)
    np.testing.assert_array_equal(new, old)


def test_a_keras_model(tmp_path):
    def day(words, rate, **config):
        def estimator():
            word = vocabulary(words)
            chosen = [columns.embedding_column(word, 2), columns.indicator_column(word)]
            layers = tf.keras.layers
            model = tf.keras.Sequential(
                [layers.DenseFeatures(chosen, name="words"), layers.Dense(1, name="out")], "net"
            )
            model.compile(tf.keras.optimizers.legacy.Adagrad(lambda: rate), "mse")
            return eh.keras.to_estimator(model, contexts[-1])

        contexts = []
        made = trial_of(None, batches, batches, estimator=estimator, contexts=contexts)
        return eh.train(made, {"steps": 2, **config}, run_dir=tmp_path / words[0])

    before = day(OLD, 0.1)
    after = day(NEW, 0.0, continue_from=before.run_dir)
    assert len(after.lineage["remapped"]) == 2
    table = next(name for name in after.lineage["remapped"] if "embedding" in name)
    np.testing.assert_array_equal(weights(after)[table][KEPT], weights(before)[table][FROM])


def weights_of(weight):
    """With 0, a canned model learns nothing."""
    return columns.numeric_column("x", normalizer_fn=lambda x: 0 * x + weight)


def test_a_canned_model_with_a_vocabulary_file_predicts_as_before(tmp_path):
    def estimator(weight=1.0):
        path = str(tmp_path / "words.txt")
        word = columns.categorical_column_with_vocabulary_file("word", path, num_oov_buckets=2)
        return tf.estimator.DNNLinearCombinedRegressor(
            weight_column=weights_of(weight),
            linear_feature_columns=[word],
            linear_optimizer=lambda: tf.keras.optimizers.legacy.Adagrad(0.1),
            dnn_feature_columns=[columns.embedding_column(word, 2), columns.indicator_column(word)],
            dnn_optimizer=lambda: tf.keras.optimizers.legacy.Adagrad(0.1),
            dnn_hidden_units=[3],
            dnn_activation_fn=tf.tanh,
        )

    def predictions(words, name, weight, **config):
        (tmp_path / "words.txt").write_text("\n".join(words))
        made = trial_of(None, batches, batches, estimator=lambda: estimator(weight))
        run = eh.train(made, {"steps": 3, **config}, run_dir=tmp_path / name)
        rows = estimator().predict(batches, checkpoint_path=run.checkpoint)
        return np.array([row["predictions"] for row in rows])

    before = predictions(OLD, "1", 1.0)
    after = predictions(["new", *OLD[::-1]], "2", 0.0, continue_from=str(tmp_path / "1"))
    assert len(np.unique(before)) == 5
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_a_sharded_table(tmp_path):
    def day(words, weight, **config):
        def estimator():
            column = eh.embedding.embedding_column(vocabulary(words), 2, name="words")
            optimizer = contexts[-1].wrap_optimizer(lambda: tf.keras.optimizers.legacy.Adagrad(0.1))
            return tf.estimator.DNNRegressor(
                [2], [column], weight_column=weights_of(weight), optimizer=optimizer
            )

        contexts = []
        made = trial_of(None, batches, batches, estimator=estimator, contexts=contexts)
        run = eh.train(made, {"steps": 2, **config}, run_dir=tmp_path / words[0])
        return eh.embedding.read_table(run, "words")[1]

    old, new = day(OLD, 1.0), day(NEW, 0.0, continue_from=str(tmp_path / "a"))
    np.testing.assert_array_equal(new[KEPT], old[FROM])


def embedded(words, features):
    return v1.feature_column.input_layer(features, [columns.embedding_column(vocabulary(words), 2)])


def test_a_learning_rate_that_the_checkpoint_overrides_is_named(tmp_path, capsys):
    def day(rate, **config):
        def estimator():
            optimizer = functools.partial(tf.keras.optimizers.legacy.SGD, rate)
            return tf.estimator.LinearRegressor([columns.numeric_column("x")], optimizer=optimizer)

        made = trial_of(None, batches, batches, estimator=estimator)
        return eh.train(made, {"steps": 1, **config}, run_dir=tmp_path / str(rate)).run_dir

    day(0.25, continue_from=day(0.5))
    assert "stays at the source's 0.5, and not the model's 0.25" in capsys.readouterr().err


def test_a_resume_refuses_words_in_another_order(run_dir):
    eh.train(trial(functools.partial(embedded, OLD)), {"steps": 1}, run_dir=run_dir)
    with pytest.raises(eh.UsageError, match=r"another order.*continue_from"):
        eh.train(trial(functools.partial(embedded, OLD[::-1])), {"steps": 2}, run_dir=run_dir)


def test_the_advice_for_a_source_with_no_record_works(tmp_path):
    old, new = (trial(functools.partial(embedded, w), learns=w is OLD) for w in (OLD, NEW))
    source = eh.train(old, {"steps": 1}, run_dir=tmp_path / "1").run_dir
    (tmp_path / "1/columns.json").unlink()
    with pytest.raises(eh.UsageError, match=r"no record of its columns.*steps=1"):
        eh.train(new, {"steps": 1, "continue_from": source}, run_dir=tmp_path / "3")
    bridge = eh.train(old, {"steps": 1, "continue_from": source}, run_dir=tmp_path / "2")
    run = eh.train(new, {"steps": 1, "continue_from": bridge.run_dir}, run_dir=tmp_path / "3")
    name = "input_layer/word_embedding/embedding_weights"
    np.testing.assert_array_equal(weights(run)[name][KEPT], weights(bridge)[name][FROM])


words = st.lists(st.sampled_from("abcdef"), unique=True, min_size=1)
layouts = st.dictionaries(st.sampled_from("xyz"), st.tuples(words, st.integers(0, 2)), min_size=1)


@given(layouts, layouts)
def test_a_row_comes_from_the_row_with_its_meaning(old, new):
    def meanings(layout):
        return [
            (column, meaning)
            for column, (own, buckets) in layout.items()
            for meaning in [*own, *((number, buckets) for number in range(buckets))]
        ]

    def blocks(layout):
        return [Block(c, len(w) + n, Ids(len(w) + n, w)) for c, (w, n) in layout.items()]

    earlier = meanings(old)
    expected = [earlier.index(row) if row in earlier else -1 for row in meanings(new)]
    assert row_map(blocks(new), blocks(old)).tolist() == expected


@pytest.mark.parametrize(
    ("count", "own_words", "is_kept"),
    [(8, "abc", True), (8, "cab", False), (9, "ab", False)],
)
def test_a_cross_is_kept_only_while_its_hashes_mean_the_same(count, own_words, is_kept):
    old, new = (
        Ids(size, is_hashed=True, crossed=[Ids(len(letters), [*letters])])
        for size, letters in ((8, "ab"), (count, own_words))
    )
    assert new.rows_in(old).tolist() == ([*range(8)] if is_kept else [-1] * count)
    assert (dataclasses.replace(new, recipe="its keys in another order").rows_in(old) < 0).all()
