"""Estimators that go on from the real TensorFlow's checkpoints, and what runs them."""

import os

import numpy as np
import tensorflow as tf
from probing import Current, cases, checkpoint_of, continued, error_of, normal, run_config
from tensorflow.contrib import estimator as contrib
from tensorflow.contrib import feature_column, framework, layers, learn, predictor, training
from tensorflow.contrib.learn.python.learn import learn_runner
from tensorflow.contrib.learn.python.learn.utils import saved_model_export_utils

keras = tf.keras.layers


def sequences():
    places = [[0, 0], [0, 1], [1, 0], [2, 0], [2, 1], [2, 2]]
    features = {
        "word": tf.SparseTensor(places, np.int64([1, 3, 0, 2, 2, 1]), [3, 3]),
        "size": tf.constant(normal("size", 3, 1) * 9),
    }
    return features, tf.constant([[1], [0], [2]])


def outcome(estimator, input_fn):
    return checkpoint_of(estimator), estimator.evaluate(input_fn, steps=1)


@cases(
    classifier=lambda *columns, **more: contrib.RNNClassifier(
        *columns, [3, 2], "lstm", n_classes=3, **more
    ),
    estimator=lambda *columns, **more: contrib.RNNEstimator(
        contrib.regression_head(),
        *columns,
        rnn_cell_fn=lambda mode: tf.nn.rnn_cell.GRUCell(2),
        **more,
    ),
)
def probe_rnn_estimators(make):
    word = feature_column.sequence_categorical_column_with_identity("word", 4)
    columns = (
        [tf.feature_column.embedding_column(word, 2)],
        [tf.feature_column.numeric_column("size")],
    )
    estimator = continued(
        lambda path: make(*columns, model_dir=path, config=run_config()), sequences
    )
    return outcome(estimator, sequences)


def probe_contribs_columns_in_a_canned_estimator():
    word, size = (
        layers.sparse_column_with_integerized_feature("word", 4),
        layers.real_valued_column("size"),
    )
    wide = [word, layers.crossed_column([word, layers.bucketized_column(size, [0.0])], 5)]

    def make(path):
        deep = [layers.embedding_column(word, 2), size]
        return tf.estimator.DNNLinearCombinedClassifier(
            path, wide, "Ftrl", deep, dnn_hidden_units=[3], n_classes=3, config=run_config()
        )

    return checkpoint_of(continued(make, sequences))


def recurrent(features, mode):
    x = keras.LSTM(3, return_sequences=True, unroll=True)(features)
    x = keras.Bidirectional(keras.GRU(2, return_sequences=True, unroll=True))(x)
    x = keras.RNN([keras.SimpleRNNCell(2), keras.SimpleRNNCell(2)], unroll=True)(x)
    loss = tf.nn.l2_loss(x - 0.5)
    step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def probe_recurrent_keras_layers():
    def make(path):
        return tf.estimator.Estimator(recurrent, path, run_config())

    return checkpoint_of(continued(make, lambda: tf.constant(normal("steps", 2, 2, 2))))


def probe_keras_layers_in_a_model_that_gets_another_shape():
    model = tf.keras.Sequential([tf.keras.layers.Reshape([3, 2], input_shape=[6])])
    return model(tf.constant(normal("images", 2, 2, 3)))


def line(features, mode):
    y = features["x"] * tf.get_variable("slope", initializer=0.5)
    if mode == learn.ModeKeys.INFER:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    loss = tf.reduce_mean((y - 3 * features["x"]) ** 2)
    step = tf.train.GradientDescentOptimizer(0.02).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def points():
    return {"x": tf.constant([1.0, 3.0]), "id": tf.constant([7, 8])}


def serving():
    inputs = {"x": tf.placeholder(tf.float32, [None]), "id": tf.placeholder(tf.int32, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


class Counting(tf.train.SessionRunHook):
    count = 0

    def begin(self):
        self.count += 1


@cases(
    default=(None, {}),
    only_at_the_end=("train_and_evaluate", {"min_eval_frequency": 0}),
    each_checkpoint=("train_and_evaluate", {"checkpoint_and_export": True}),
    in_turns=("continuous_train_and_eval", {"train_steps_per_iteration": 3}),
    test=("test", {}),
)
def probe_experiments(case):
    trained, exported = Counting(), []

    def note(estimator, export_path, checkpoint_path, eval_result):
        exported.append([os.path.relpath(export_path.decode(), estimator.model_dir), eval_result])

    def experiment_fn(config, hparams):
        model = tf.estimator.Estimator(line, config=config)
        return learn.Experiment(
            model,
            points,
            points,
            train_steps=hparams.steps,
            eval_steps=1,
            train_monitors=learn.monitors.replace_monitors_with_hooks([trained], model),
            export_strategies=learn.ExportStrategy("noted", note),
            **case[1],
        )

    config = learn.RunConfig(model_dir=str(Current.folder), save_checkpoints_steps=2)
    result = learn_runner.run(experiment_fn, None, case[0], config, training.HParams(steps=4))
    folders = sorted(each.name for each in Current.folder.glob("eval*"))
    return result, exported, folders, trained.count


def probe_an_experiment_in_parts():
    model = contrib.forward_features(
        tf.estimator.Estimator(line, str(Current.folder), run_config()), "id"
    )
    assert saved_model_export_utils.make_export_strategy is learn.make_export_strategy
    export = learn.make_export_strategy(serving, exports_to_keep=1)
    experiment = learn.Experiment(
        model, points, points, train_steps=2, eval_steps=1, export_strategies=[export]
    )
    learn_runner.run(lambda output_dir: experiment, str(Current.folder), "train")
    metrics = experiment.evaluate(delay_secs=0)
    experiment.continuous_eval(delay_secs=0, throttle_delay_secs=0)
    (kept,) = Current.folder.glob("export/Servo/*")
    folder = model.model_dir
    tf.get_variable("copy", [], trainable=False)
    framework.init_from_checkpoint(folder, {"slope": "copy"})
    return {
        "metrics": metrics,
        "folders": sorted(each.name for each in Current.folder.glob("eval*")),
        "served": predictor.from_saved_model(str(kept))({"x": [2.0], "id": [5]}),
        "read": [
            framework.list_variables(folder),
            framework.load_variable(folder, "slope"),
            framework.load_checkpoint(folder).get_tensor("global_step"),
            tf.identity(tf.global_variables()[0]),
        ],
        "mistakes": [
            error_of(learn.Experiment, model, points, points, eval_metrics={}),
            error_of(learn_runner.run, lambda output_dir: experiment, folder, "nothing"),
            error_of(learn_runner.run, lambda output_dir: None, folder),
        ],
    }


def tower_model(features, labels, mode):
    table = tf.get_variable("table", [4, 2])
    words = tf.nn.embedding_lookup_sparse(table, features["word"], None, combiner="sum")
    is_training = mode == tf.estimator.ModeKeys.TRAIN
    hidden = tf.concat([words, features["size"]], 1)
    hidden = tf.layers.batch_normalization(hidden, training=is_training, name="norm")
    guess = tf.layers.dense(hidden, 1, name="guess")
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"guess": guess})
    loss = tf.losses.mean_squared_error(labels, guess)
    optimizer = contrib.TowerOptimizer(lambda: tf.train.MomentumOptimizer(0.1, 0.9))
    train_op = optimizer.minimize(loss, tf.train.get_global_step()) if is_training else None
    metrics = {"error": tf.metrics.mean_absolute_error(labels, guess)}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops=metrics)


@cases(
    averaged={"devices": ["/cpu:0"] * 3},
    summed={"devices": ["/cpu:0"] * 2, "loss_reduction": tf.losses.Reduction.SUM},
    alone={},
)
def probe_towers(options):
    def rows():
        words = tf.SparseTensor([[n // 2, n % 2] for n in range(12)], np.arange(12) % 3, [6, 2])
        return {"word": words, "size": tf.constant(normal("x", 6, 1))}, tf.constant(
            normal("y", 6, 1)
        )

    model_fn = contrib.replicate_model_fn(tower_model, **options)
    estimator = continued(lambda path: tf.estimator.Estimator(model_fn, path, run_config()), rows)
    guesses = next(estimator.predict(lambda: rows()[0], yield_single_examples=False))
    return checkpoint_of(estimator), estimator.evaluate(rows, steps=2), guesses
