"""Models that make no `wrap_*` call, for `auto_wrap`."""

import models
import tensorflow as tf

import estimator_harness as eh

v1 = tf.compat.v1


def _row_losses(logits, labels):
    return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


LOSSES = {
    "mean": lambda logits, labels: tf.reduce_mean(_row_losses(logits, labels)),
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
    loss = LOSSES[params["kind"]](models.logits_of(features), labels)
    variables = v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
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
            linear_feature_columns=[ids], dnn_feature_columns=dense, dnn_hidden_units=[5]
        )

    def build_train_spec(self):
        return tf.estimator.TrainSpec(batches, max_steps=12)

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
