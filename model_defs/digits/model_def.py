"""A custom model_fn that reads scikit-learn's 1,797 handwritten digits of 8 x 8 pixels."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import estimator_harness as eh


class Digits(eh.EstimatorTrial):
    def __init__(self, context: eh.TrialContext) -> None:
        super().__init__(context)
        pixels, labels = load_digits(return_X_y=True)
        train_x, test_x, train_y, test_y = train_test_split(
            pixels.astype("float32"), labels, test_size=0.25, stratify=labels, random_state=0
        )
        self.train_data = {"pixels": train_x}, train_y
        self.validation_data = {"pixels": test_x}, test_y

    def model_fn(self, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
        hparams = self.context.get_hparams()
        training = mode == tf.estimator.ModeKeys.TRAIN
        hidden = tf.keras.layers.Dense(hparams["hidden_units"], "relu")(features["pixels"] / 16)
        hidden = tf.keras.layers.Dropout(hparams["dropout"])(hidden, training=training)
        logits = tf.keras.layers.Dense(10, dtype="float32")(hidden)  # In any precision.
        digit = tf.argmax(logits, axis=1)
        if mode == tf.estimator.ModeKeys.PREDICT:
            confidence = tf.reduce_max(tf.nn.softmax(logits), axis=1)
            return tf.estimator.EstimatorSpec(mode, {"digit": digit, "confidence": confidence})

        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        if not training:
            metrics = {"accuracy": tf.compat.v1.metrics.accuracy(labels, digit)}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

        optimizer = tf.compat.v1.train.AdamOptimizer(hparams["learning_rate"])
        optimizer = self.context.wrap_optimizer(optimizer)
        train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def build_estimator(self) -> tf.estimator.Estimator:
        return tf.estimator.Estimator(self.model_fn)

    def build_train_spec(self) -> tf.estimator.TrainSpec:
        def input_fn() -> tf.data.Dataset:
            # Shuffle, repeat, shard, batch: in this order, many workers see one worker's batches.
            dataset = tf.data.Dataset.from_tensor_slices(self.train_data).shuffle(2000).repeat()
            return self.context.wrap_dataset(dataset).batch(self.context.get_per_slot_batch_size())

        return tf.estimator.TrainSpec(input_fn)

    def build_validation_spec(self) -> tf.estimator.EvalSpec:
        def input_fn() -> tf.data.Dataset:
            dataset = tf.data.Dataset.from_tensor_slices(self.validation_data)
            return self.context.wrap_dataset(dataset).batch(self.context.get_per_slot_batch_size())

        return tf.estimator.EvalSpec(input_fn)

    def build_serving_input_receiver_fns(self) -> dict[str, Callable[[], Any]]:
        def receiver() -> tf.estimator.export.ServingInputReceiver:
            inputs = {"pixels": tf.compat.v1.placeholder(tf.float32, [None, 64])}
            return tf.estimator.export.ServingInputReceiver(inputs, inputs)

        return {"digits": receiver}


if __name__ == "__main__":
    eh.main(Digits)
