"""What works under train_and_evaluate works unedited, and reaches the same weights."""

import numpy as np
import pytest
import tensorflow as tf
from models import (
    IDS,
    TRAIN,
    X,
    Y,
    batches,
    logits_of,
    model_fn,
    records,
    spec_of,
    stock_metrics,
    trial_of,
    v1,
)
from support import largest_difference

import estimator_harness as eh
from estimator_harness.estimator import seeding

columns = tf.feature_column
STEPS = 30


def canned(config):
    ids = columns.categorical_column_with_vocabulary_list("id", range(20))
    return tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[ids],
        dnn_feature_columns=[columns.numeric_column("x", 4), columns.embedding_column(ids, 2)],
        dnn_hidden_units=[4],
        batch_norm=True,
        config=config,
    )


def canned_v1(config):
    features = [columns.numeric_column("x", 4)]
    return v1.estimator.DNNClassifier([4], features, config=config)


def with_tables_and_scaffold(config):
    def model(features, labels, mode, params, config):
        keys = tf.range(20, dtype=tf.int64)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys[::-1]), 0)
        logits = logits_of({**features, "id": table.lookup(features["id"])}) * params["scale"]
        start = v1.trainable_variables()[-1].assign(tf.ones([8, 1]))
        scaffold = v1.train.Scaffold(
            init_fn=lambda _, session: session.run(start), saver=v1.train.Saver()
        )
        return spec_of(logits, labels, mode, scaffold=scaffold)

    return tf.estimator.Estimator(model, config=config, params={"scale": 0.5})


def with_reference_and_partitioned_variables(config):
    def model(features, labels, mode):
        parts = v1.fixed_size_partitioner(2)
        with v1.variable_scope("old", use_resource=False, partitioner=parts):
            logits = logits_of(features)
        return spec_of(logits, labels, mode)

    return tf.estimator.Estimator(model, config=config)


class Doubling(v1.estimator.Estimator):
    def _assert_members_are_not_overridden(self):
        pass

    def _call_input_fn(self, *args, **kwargs):
        dataset = super()._call_input_fn(*args, **kwargs)
        return dataset.map(lambda features, labels: ({**features, "x": 2 * features["x"]}, labels))

    def evaluate(self, *args, **kwargs):
        results = super().evaluate(*args, **kwargs)
        return {**results, "error": 1 - results["accuracy"]}


def tpu_estimator(config):
    def model(features, labels, mode, params):
        spec = model_fn(features, labels, mode)
        if mode == TRAIN:
            return v1.estimator.tpu.TPUEstimatorSpec(mode, loss=spec.loss, train_op=spec.train_op)
        metrics = (lambda labels: {"mean": v1.metrics.mean(labels)}, [labels])
        return v1.estimator.tpu.TPUEstimatorSpec(mode, loss=spec.loss, eval_metrics=metrics)

    config = v1.estimator.tpu.RunConfig(model_dir=config.model_dir, tf_random_seed=0)
    return v1.estimator.tpu.TPUEstimator(
        model, config=config, use_tpu=False, train_batch_size=8, eval_batch_size=32
    )


def custom(config):
    return tf.estimator.Estimator(model_fn, config=config)


def with_stock_metrics(config):
    def model(features, labels, mode):
        return spec_of(logits_of(features), labels, mode, metrics=stock_metrics)

    return tf.estimator.Estimator(model, config=config)


def shuffled():
    return records().shuffle(40).repeat().batch(16)


def with_all_arguments(mode, params, config):
    assert (params, config.tf_random_seed) == ({}, 0)
    return batches().repeat(None if mode == TRAIN else 1)


def by_params(params):
    return records().repeat(2).batch(params["batch_size"])


def one_shot():
    return v1.data.make_one_shot_iterator(batches().repeat(3)).get_next()


def generated():
    rows = zip(X, IDS, Y, strict=True)  # Used up by one pass, so a resident graph would be wrong.
    return tf.data.Dataset.from_generator(
        lambda: (({"x": x, "id": id_}, y) for x, id_, y in rows),
        output_signature=records().element_spec,
    ).batch(4)


def queued():
    features = {"x": X, "id": IDS}
    return v1.estimator.inputs.numpy_input_fn(features, Y, 16, num_epochs=3, shuffle=False)()


def permuted():
    order = tf.random.shuffle(tf.range(len(X)))
    rows = {"x": tf.gather(X, order), "id": tf.gather(IDS, order)}, tf.gather(Y, order)
    return tf.data.Dataset.from_tensor_slices(rows).repeat().batch(16)


def produced():
    x, id_, y = v1.train.slice_input_producer([X, IDS, Y], num_epochs=3)
    *features, labels = v1.train.batch([x + tf.random.normal([4]), id_, y], 16)
    return dict(zip(("x", "id"), features, strict=True)), labels


def with_random_start_and_a_reset(config):
    def model(features, labels, mode):
        logits = logits_of(features)
        start = v1.trainable_variables()[-1].assign(tf.random.normal([8, 1]))
        total = v1.get_variable("total", initializer=0.0, trainable=False)
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, [total.initializer])
        scaffold = v1.train.Scaffold(init_fn=lambda _, session: session.run(start))
        spec = spec_of(logits, labels, mode, scaffold=scaffold)
        if mode != TRAIN:
            return spec
        return spec._replace(train_op=tf.group(spec.train_op, total.initializer))

    return tf.estimator.Estimator(model, config=config)


def constants():
    return {"x": tf.constant(X), "id": tf.constant(IDS)}, tf.constant(Y)


CASES = {
    "custom": (with_stock_metrics, shuffled, batches),
    "canned": (canned, shuffled, batches),
    "canned v1": (canned_v1, shuffled, batches),
    "tables and scaffold": (with_tables_and_scaffold, shuffled, batches),
    "old variables": (with_reference_and_partitioned_variables, shuffled, batches),
    "subclass": (lambda config: Doubling(model_fn, config=config), shuffled, batches),
    "TPUEstimator": (tpu_estimator, by_params, by_params),
    "input_fn arguments": (custom, with_all_arguments, with_all_arguments),
    "one-shot iterator": (custom, one_shot, one_shot),
    "generator": (custom, generated, generated),
    "queue": (custom, queued, queued),
    "shuffled tensors": (custom, permuted, batches),
    "input producer": (custom, produced, batches),
    "random start": (with_random_start_and_a_reset, shuffled, batches),
    "constants": (custom, constants, constants),
    "shuffled validation": (with_stock_metrics, shuffled, lambda: records().shuffle(99).batch(16)),
}


@pytest.mark.parametrize("case", CASES)
def test_same_weights_and_metrics_as_stock(case, tmp_path):
    make, train_input, validation_input = CASES[case]
    stock = make(tf.estimator.RunConfig(str(tmp_path / "stock"), tf_random_seed=0))
    seeding.seed_globals(0)  # Keras initialisers take their seeds from there.
    expected, _ = tf.estimator.train_and_evaluate(
        stock,
        tf.estimator.TrainSpec(train_input, STEPS),
        tf.estimator.EvalSpec(validation_input),
    )

    trial = trial_of(
        None, train_input, validation_input, estimator=lambda: make(tf.estimator.RunConfig())
    )
    run = eh.train(trial, {"max_steps": STEPS, "validate_every": 10}, run_dir=tmp_path / "run")

    assert largest_difference(run, stock.latest_checkpoint()) == 0
    assert expected.pop("global_step") == run.step == STEPS
    assert run.metrics == pytest.approx(expected, rel=1e-6)


def test_a_finite_dataset_is_repeated(tmp_path):
    stock = custom(tf.estimator.RunConfig(str(tmp_path / "stock"), tf_random_seed=0))
    stock.train(lambda: records().batch(16).repeat(), max_steps=STEPS)
    # One op in place of the repeat, so that the initialisers get the same seeds.
    trial = trial_of(train_input=lambda: records().batch(16).take(-1))
    run = eh.train(trial, {"max_steps": STEPS}, run_dir=tmp_path / "run")
    assert largest_difference(run, stock.latest_checkpoint()) == 0


def test_a_keras_model_converted_by_stock_trains_and_resumes(tmp_path):
    def make():
        inputs = tf.keras.Input(4, name="x")
        model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, "sigmoid")(inputs))
        model.compile(tf.keras.optimizers.legacy.Adam(0.05), "binary_crossentropy", ["accuracy"])
        return tf.keras.estimator.model_to_estimator(model)

    def data():
        return tf.data.Dataset.from_tensor_slices(({"x": X}, Y[:, None])).batch(16)

    trial = trial_of(None, data, data, estimator=make)
    straight = eh.train(trial, {"max_steps": 60}, run_dir=tmp_path / "straight")
    eh.train(trial, {"max_steps": 25}, run_dir=tmp_path / "resumed")
    resumed = eh.train(trial, {"max_steps": 60}, run_dir=tmp_path / "resumed")
    assert straight.metrics["accuracy"] > 0.75
    assert largest_difference(straight, resumed) == 0
    warm = eh.train(
        trial, {"max_steps": 1, "warm_start": straight.run_dir}, run_dir=tmp_path / "warm"
    )
    assert warm.metrics["loss"] == pytest.approx(straight.metrics["loss"], abs=0.02)


def test_the_runs_estimator_is_trained_and_leaves_the_run_alone(run_dir):
    trial = trial_of()
    run = eh.train(trial, {"max_steps": 40}, run_dir=run_dir)
    before = sorted(run_dir.rglob("*"))
    estimator = run.estimator()
    assert estimator.evaluate(batches)["auc"] == run.metrics["auc"]
    found = np.array([each["probability"] for each in estimator.predict(batches)])
    assert np.mean(found.round() == Y) == pytest.approx(run.metrics["accuracy"])
    estimator.train(batches, steps=2)
    assert estimator.get_variable_value("global_step") == 42
    assert sorted(run_dir.rglob("*")) == before
