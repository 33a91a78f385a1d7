"""Fits a line to points that the build has generated."""

import reading
import tensorflow as tf
from absl import flags

import estimator_harness as eh

RATE = flags.DEFINE_float("rate", 0.2, "The learning rate.")


class Line(eh.EstimatorTrial):
    def input_fn(self):
        x, y = reading.points()
        return tf.data.Dataset.from_tensors(({"x": x}, y))

    def build_estimator(self):
        optimizer = tf.keras.optimizers.legacy.SGD(RATE.value)
        column = tf.feature_column.numeric_column("x")
        return tf.estimator.LinearRegressor([column], optimizer=optimizer)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(self.input_fn)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(self.input_fn)
