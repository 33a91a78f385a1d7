"""A TensorFlow 1 model with recurrent Keras layers, whose weights 0.1.0 named otherwise."""

import estimator_harness as eh

eh.enable_tf1()

import tensorflow as tf  # noqa: E402


def model_fn(features, mode, params):
    layers = tf.keras.layers
    steps = layers.LSTM(2, return_sequences=True, unroll=True)(features)
    cells = [layers.SimpleRNNCell(2), layers.SimpleRNNCell(2)]
    loss = tf.nn.l2_loss(layers.RNN(cells, unroll=True)(steps) - 0.5)
    optimizer = params["wrap"](tf.train.MomentumOptimizer(0.1, 0.9))
    step = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def rows():
    return tf.data.Dataset.from_tensors([[[1.0], [-2.0]]])


class Recurrent(eh.EstimatorTrial):
    def build_estimator(self):
        return tf.estimator.Estimator(model_fn, params={"wrap": self.context.wrap_optimizer})

    def build_train_spec(self):
        return tf.estimator.TrainSpec(lambda: self.context.wrap_dataset(rows().repeat()))

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(rows)
