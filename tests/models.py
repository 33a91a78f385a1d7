"""Tiny real models, and a way to make a trial from parts."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1
TRAIN, EVAL, PREDICT = "train", "eval", "infer"

_random = np.random.default_rng(0)
X = _random.normal(size=(203, 4)).astype("float32")
IDS = _random.integers(0, 20, size=203)
Y = (X @ [1, -2, 0.5, 0] + IDS % 3 - 1 + _random.normal(size=203) > 0).astype("float32")


def records(count=None):
    return tf.data.Dataset.from_tensor_slices(({"x": X[:count], "id": IDS[:count]}, Y[:count]))


def batches():
    return records().batch(16)


def logits_of(features, dropout=0.0, batch_norm=None):
    table = v1.get_variable("table", [20, 3])
    hidden = tf.concat([features["x"], tf.nn.embedding_lookup(table, features["id"])], 1)
    hidden = tf.tanh(hidden @ v1.get_variable("hidden", [7, 8]))
    if batch_norm is not None:
        hidden = v1.layers.batch_normalization(hidden, training=batch_norm, momentum=0.9)
    if dropout:
        hidden = tf.nn.dropout(hidden, dropout)
    return tf.squeeze(hidden @ v1.get_variable("out", [8, 1]), 1)


def adam(loss):
    return v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())


def spec_of(logits, labels, mode, minimize=adam, metrics=None, **fields):
    probability = tf.sigmoid(logits)
    if mode == PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probability": probability})
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
    if mode == TRAIN:
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=minimize(loss), **fields)
    metrics = {
        "accuracy": v1.metrics.accuracy(labels, tf.round(probability)),
        "auc": _auc(labels, probability),
        "count": _count(labels),
        **(metrics(labels, probability) if metrics else {}),
    }
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics, **fields)


def stock_metrics(labels, probability):
    """Each has hundreds of ops, so only the tests that are about metrics build them."""
    keras_auc = tf.keras.metrics.AUC()
    keras_auc.update_state(labels, probability)
    return {"v1_auc": v1.metrics.auc(labels, probability), "keras_auc": keras_auc}


def _auc(labels, probability):
    """The value of `v1.metrics.auc`, from a histogram of each class between its 200 thresholds."""
    start = np.zeros((200, 2), "float32")
    counts = v1.Variable(start, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES])
    bins = tf.cast(tf.cast(probability, tf.float32) * 199, tf.int32)
    classes = tf.one_hot(tf.cast(labels, tf.int32), 2)
    negative, positive = tf.unstack(counts, axis=1)
    ordered_pairs = tf.reduce_sum(positive * (tf.cumsum(negative) - negative / 2))
    area = tf.math.divide_no_nan(ordered_pairs, tf.reduce_sum(positive) * tf.reduce_sum(negative))
    return area, counts.assign_add(tf.math.unsorted_segment_sum(classes, bins, 200))


def _count(labels):
    total = v1.Variable(0, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES])
    return total.read_value(), total.assign_add(tf.size(labels))


def model_fn(features, labels, mode):
    return spec_of(logits_of(features), labels, mode)


def dropout_model_fn(features, labels, mode):
    return spec_of(logits_of(features, 0.3 if mode == TRAIN else 0), labels, mode)


def raw_receiver():
    inputs = {"x": v1.placeholder(tf.float32, [None, 4]), "id": v1.placeholder(tf.int64, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def trial_of(
    model_fn=model_fn,
    train_input=batches,
    validation_input=batches,
    *,
    estimator=None,
    hooks=(),
    serving=None,
    train_spec=None,
    contexts=None,
    **eval_spec,
):
    class Parts(eh.EstimatorTrial):
        def build_estimator(self):
            if contexts is not None:
                contexts.append(self.context)
            return estimator() if estimator else tf.estimator.Estimator(model_fn)

        def build_train_spec(self):
            return tf.estimator.TrainSpec(train_input, hooks=hooks, **(train_spec or {}))

        def build_validation_spec(self):
            return tf.estimator.EvalSpec(validation_input, **eval_spec)

        def build_serving_input_receiver_fns(self):
            return serving or {}

    return Parts


class AtStep(v1.train.SessionRunHook):
    """Calls `action(run_context)` once the global step has reached `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_run(self, run_context, run_values):
        if run_context.session.run(v1.train.get_global_step()) == self.step:
            self.action(run_context)


class Flexible(eh.EstimatorTrial):
    """A trial that other processes can import, shaped by its hyperparameters.

    Faults come from the environment, so that a run with one has the config of a run without.
    """

    def option(self, name, default=None):
        return self.context.get_hparams().get(name, default)

    def minimize(self, loss):
        kind, step = self.option("optimizer", "v1"), v1.train.get_global_step()
        wrap = (lambda each: each) if self.option("unwrapped") else self.context.wrap_optimizer
        variables, keras = v1.trainable_variables(), tf.keras.optimizers
        if kind == "v1":
            with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
                return wrap(v1.train.AdamOptimizer(0.01)).minimize(loss, step)
        if kind == "two":
            first = wrap(v1.train.AdagradOptimizer(0.1)).minimize(loss, step, variables[:1])
            second = wrap(v1.train.MomentumOptimizer(0.1, 0.9)).minimize(loss, None, variables[1:])
            return tf.group(first, second, *v1.get_collection(v1.GraphKeys.UPDATE_OPS))
        if kind in ("own_gradients", "clipped"):
            gradients = (self.context.gradients if kind == "clipped" else tf.gradients)(
                loss, variables
            )
            if kind == "clipped":
                dense = [tf.convert_to_tensor(each) for each in gradients]
                gradients, _ = tf.clip_by_global_norm(dense, 0.05)
            optimizer = wrap(v1.train.GradientDescentOptimizer(0.5))
            return optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
        optimizer = wrap((keras.legacy if kind == "legacy" else keras).Adagrad(0.2))
        optimizer.iterations = step
        if kind == "legacy":
            return optimizer.get_updates(loss, variables)[0]
        return optimizer.apply_gradients(zip(tf.gradients(loss, variables), variables, strict=True))

    def metrics(self, labels, probability):
        metrics = {
            "median": self.context.make_metric(
                probability, lambda parts: np.median(np.concatenate(parts)), np.float32
            ),
        }
        if self.option("stock_metrics"):
            metrics |= stock_metrics(labels, probability)
        if self.option("running_max"):
            top = v1.Variable(0.0, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES])
            metrics["top"] = (
                top.read_value(),
                top.assign(tf.maximum(top, tf.reduce_max(probability))),
            )
        return metrics

    def model_fn(self, features, labels, mode):
        dropout = self.option("dropout", 0) if mode == TRAIN else 0
        batch_norm = mode == TRAIN if self.option("batch_norm") else None
        return spec_of(
            logits_of(features, dropout, batch_norm), labels, mode, self.minimize, self.metrics
        )

    def build_estimator(self):
        if self.option("canned"):
            columns = tf.feature_column
            ids = columns.categorical_column_with_identity("id", 20)
            return tf.estimator.DNNLinearCombinedClassifier(
                linear_feature_columns=[ids],
                linear_optimizer=self.context.wrap_optimizer(tf.keras.optimizers.legacy.Ftrl(0.1)),
                dnn_feature_columns=[
                    columns.numeric_column("x", 4),
                    columns.embedding_column(ids, 3),
                ],
                dnn_optimizer=self.context.wrap_optimizer(tf.keras.optimizers.legacy.Adagrad),
                dnn_hidden_units=[5],
            )
        return tf.estimator.Estimator(self.model_fn)

    def share(self, dataset):
        share = dataset if self.option("unsharded") else self.context.wrap_dataset(dataset)
        return share.batch(self.context.get_per_slot_batch_size())

    def build_train_spec(self):
        hooks = []
        if fault := os.environ.get("FAULT"):
            name, rank, step = fault.split(":")
            if int(rank) == self.context.distributed.rank:
                hooks.append(AtStep(int(step), getattr(self, f"fault_{name}")))

        def input_fn():
            dataset = self.share(records().shuffle(50).repeat())
            if os.environ.get("STUCK_INPUT") == str(self.context.distributed.rank):
                wait = tf.data.Dataset.from_generator(
                    lambda: time.sleep(3600), output_signature=dataset.element_spec
                )
                return dataset.take(7).concatenate(wait)
            return dataset

        return tf.estimator.TrainSpec(input_fn, hooks=hooks)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(lambda: self.share(records(self.option("validation_records"))))

    def build_serving_input_receiver_fns(self):
        return {"raw": raw_receiver} if self.option("export") else {}

    def fault_raise(self, run_context):
        raise ZeroDivisionError("the user's own bug")

    def fault_stop(self, run_context):
        run_context.request_stop()

    def fault_hang(self, run_context):
        if marker := os.environ.get("FAULT_MARKER"):
            Path(marker).touch()
        time.sleep(3600)

    def fault_freeze(self, run_context):
        os.kill(os.getpid(), signal.SIGSTOP)

    def fault_die(self, run_context):
        os.kill(os.getpid(), signal.SIGKILL)

    def fault_die_once(self, run_context):
        marker = Path(os.environ["FAULT_MARKER"])
        if not marker.exists():
            marker.touch()
            self.fault_die(run_context)

    def fault_drift(self, run_context):
        variable = v1.trainable_variables()[1]
        variable.load(run_context.session.run(variable) + 1e-3, run_context.session)


FLEXIBLE = f"{__file__}:Flexible"
