"""Models that make no `wrap_*` call, for `auto_wrap`."""

import models
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1


def _row_losses(logits, labels):
    return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


LOSSES = {
    "mean": lambda logits, labels: tf.reduce_mean(_row_losses(logits, labels)),
    "noisy": lambda logits, labels: tf.reduce_mean(_row_losses(logits, labels)),
    "sum": lambda logits, labels: tf.reduce_sum(_row_losses(logits, labels)),
    "weighted": lambda logits, labels: (
        v1.losses.sigmoid_cross_entropy(labels, logits, 2 * labels)
        + 0.01 * tf.add_n([tf.nn.l2_loss(each) for each in v1.trainable_variables()])
    ),
    "root": lambda logits, labels: tf.sqrt(tf.reduce_mean(tf.square(logits - labels))),
    "across_rows": lambda logits, labels: (
        tf.reduce_logsumexp(logits) - tf.reduce_mean(logits * labels)
    ),
}


def batches():
    """Of 16, 16 and 1 rows, and then of 16 and 5."""
    return models.records(33).batch(16).concatenate(models.records(21).batch(16))


def _model_fn(features, labels, mode, params):
    is_noisy = params["kind"] == "noisy" and mode == "train"
    if is_noisy:  # Two values for each row, as a sequence model has after a reshape.
        pairs = tf.reshape(features["x"], [-1, 2])
        features = {**features, "x": tf.reshape(tf.nn.dropout(pairs, 0.2), [-1, 4])}
    loss = LOSSES[params["kind"]](models.logits_of(features, 0.3 * is_noisy), labels)
    if mode == "train":  # An update that only the loss leads to.
        calls = v1.get_variable("calls", initializer=0, trainable=False)
        with tf.control_dependencies([calls.assign_add(1)]):
            loss = tf.identity(loss)
    variables = v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    if is_noisy:
        gradients[1] += tf.random.normal(variables[1].shape, stddev=0.1)
    train_op = v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients(
        zip(gradients, variables, strict=True), v1.train.get_global_step()
    )
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


class Unwrapped(eh.EstimatorTrial):
    def build_estimator(self):
        kind = self.context.get_hparam("kind")
        if kind in LOSSES:
            return tf.estimator.Estimator(_model_fn, params={"kind": kind})
        ids = tf.feature_column.categorical_column_with_identity("id", 20)
        dense = [
            tf.feature_column.numeric_column("x", 4),
            tf.feature_column.embedding_column(ids, 3),
        ]
        canned = v1.estimator if kind == "canned_v1" else tf.estimator
        return canned.DNNLinearCombinedClassifier(
            linear_feature_columns=[ids],
            dnn_feature_columns=dense,
            dnn_hidden_units=[5],
            dnn_dropout=0.2,
        )

    def build_train_spec(self):
        if self.context.get_hparams().get("is_fixed"):
            return tf.estimator.TrainSpec(lambda: models.records().batch(16, drop_remainder=True))
        return tf.estimator.TrainSpec(batches)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(batches)


class UnwrappedKeras(eh.KerasTrial):
    def build_model(self):
        layers = [tf.keras.layers.Dense(5, "tanh", input_shape=[4]), tf.keras.layers.Dense(1)]
        model = tf.keras.Sequential(layers)
        model.compile(tf.keras.optimizers.SGD(0.1, global_clipnorm=0.5), "mse")
        return model

    def build_training_data_loader(self):
        return batches().map(lambda features, labels: (features["x"], labels))

    build_validation_data_loader = build_training_data_loader
