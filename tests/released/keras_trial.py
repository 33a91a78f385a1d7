"""The model of the `keras-*` runs."""

import numpy as np
import tensorflow as tf

import estimator_harness as eh

X = np.linspace(-1, 1, 96, dtype="float32").reshape(48, 2)
Y = X[:, :1] * X[:, 1:]


class Curve(eh.KerasTrial):
    def build_model(self):
        start = tf.keras.initializers.Constant([[0.5], [-0.25]])
        layer = tf.keras.layers.Dense(1, kernel_initializer=start, input_shape=[2], name="out")
        model = self.context.wrap_model(tf.keras.Sequential([layer]))
        if self.context.get_hparam("optimizer") == "legacy":
            optimizer = tf.keras.optimizers.legacy.SGD(lambda: 0.1, momentum=0.9)
        else:
            optimizer = tf.keras.optimizers.Adam(0.1)
        model.compile(self.context.wrap_optimizer(optimizer), "mse")
        return model

    def build_training_data_loader(self):
        records = self.context.wrap_dataset(tf.data.Dataset.from_tensor_slices((X, Y)))
        return records.batch(self.context.get_per_slot_batch_size())

    def build_validation_data_loader(self):
        return X, Y
