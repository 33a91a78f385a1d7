"""The layers, losses and metrics that tf-slim has taken over, and `tf.layers` beside them."""

import numpy as np
import tensorflow as tf
from probing import after, cases, given, new_session, no_gradients, normal
from tensorflow.contrib import framework, layers, losses, metrics, slim, training


@cases(
    fully_connected=lambda x: layers.fully_connected(layers.flatten(x), 2),
    conv2d=lambda x: layers.conv2d(x, 2, 3, stride=2, normalizer_fn=layers.batch_norm),
    conv1d=lambda x: layers.conv1d(x[:, 0], 2, 3, rate=2),
    transposed=lambda x: layers.conv2d_transpose(x, 2, 2, 2),
    separable=lambda x: layers.separable_conv2d(x, 2, 3, 1),
    pools=lambda x: layers.max_pool2d(x, 2) + layers.avg_pool2d(x, 3, padding="SAME"),
    frozen_batch_norm=lambda x: layers.batch_norm(x, scale=True, is_training=False),
    unfused_batch_norm=lambda x: layers.batch_norm(x, fused=False, renorm=True),
    layer_norm=layers.layer_norm,
    instance_norm=layers.instance_norm,
    group_norm=lambda x: layers.group_norm(x, 2),
    repeated=lambda x: layers.stack(layers.repeat(x, 2, layers.linear, 2), layers.relu, [3, 2]),
    small=lambda x: [
        layers.unit_norm(layers.bias_add(x), 1),
        layers.softmax(layers.dropout(x, is_training=False)),
        layers.maxout(x, 2),
        layers.spatial_softmax(x),
        layers.one_hot_encoding(tf.constant([1, 0]), 3),
    ],
    initializers=lambda x: [
        layers.linear(x, 3, weights_initializer=layers.variance_scaling_initializer()),
        layers.linear(x, 3, weights_initializer=layers.xavier_initializer(uniform=False)),
    ],
    core=lambda x: tf.layers.dense(
        tf.layers.batch_normalization(tf.layers.conv2d(x, 2, 3), training=True), 2
    ),
    keras=lambda x: tf.keras.layers.Dense(2)(
        tf.keras.layers.BatchNormalization()(tf.keras.layers.Conv2D(2, 3)(x), training=True)
    ),
)
def probe_layers(layer):
    outputs = layer(given("x", 2, 4, 4, 2))
    return outputs, [len(tf.get_collection(key)) for key in ("update_ops", "model_variables")]


def probe_embeddings():
    ids = tf.SparseTensor([[0, 0], [0, 1], [0, 2]], np.int64([1, 3, -1]), [2, 3])
    return [
        layers.embed_sequence([[4, 0], [1, 1]], 5, 3),
        layers.safe_embedding_lookup_sparse([given("upper", 3, 2), given("lower", 2, 2)], ids),
    ]


def probe_scopes_and_regularizers():
    both = layers.sum_regularizer([layers.l1_regularizer(0.1), layers.l1_l2_regularizer(0.2, 0.3)])
    with framework.arg_scope([slim.fully_connected], weights_regularizer=both):
        outputs = slim.fully_connected(given("x", 2, 3), 2, scope="first")
        scope = list(framework.current_arg_scope().values())
    framework.model_variable("extra", [2])
    found = [
        framework.get_model_variables(),
        framework.get_variables_to_restore(exclude=["first"]),
        framework.get_variables_by_suffix("biases"),
    ]
    return [
        outputs,
        tf.losses.get_regularization_loss(),
        layers.apply_regularization(layers.l2_regularizer(0.5), tf.trainable_variables()),
        [[each.op.name for each in variables] for variables in found],
        [sorted(scope[0]), framework.has_arg_scope(slim.conv2d)],
    ]


def probe_losses():
    logits, hot = given("logits", 3, 2), tf.constant([[1.0, 0], [0, 1], [1, 0]])
    weights = tf.constant([1.0, 0, 2])
    return [
        losses.softmax_cross_entropy(logits, hot, weights, label_smoothing=0.1),
        losses.sparse_softmax_cross_entropy(logits, tf.constant([0, 1, 0]), weights),
        losses.sigmoid_cross_entropy(logits, hot),
        losses.mean_squared_error(logits, hot, weights),
        losses.absolute_difference(logits, hot),
        losses.log_loss(tf.sigmoid(logits), hot),
        losses.hinge_loss(logits, hot),
        losses.get_total_loss(),
    ]


@no_gradients
def probe_metrics():
    scores, labels = tf.sigmoid(normal("scores", 8)), tf.constant([1, 0, 0, 1, 1, 0, 1, 1])
    chosen, truth = tf.to_int32(scores > 0.5), tf.to_float(labels)
    values, updates = metrics.aggregate_metrics(
        metrics.streaming_accuracy(chosen, labels),
        metrics.streaming_precision(chosen, labels),
        metrics.streaming_recall(chosen, labels),
        metrics.streaming_auc(scores, labels),
        metrics.streaming_mean(scores),
        metrics.streaming_mean_squared_error(scores, truth),
        metrics.streaming_mean_iou(chosen, labels, 2),
        metrics.streaming_pearson_correlation(scores, truth),
        metrics.streaming_concat(scores),
        metrics.f1_score(labels, scores),
    )
    with new_session() as session:
        session.run(updates)
        values = session.run(values)
    rows = tf.constant([[1, 2], [3, 4]]), tf.constant([[2, 5], [3, 4]])
    sets = [f(*rows) for f in (metrics.set_difference, metrics.set_intersection, metrics.set_union)]
    return values, sets, metrics.set_size(sets[0]), metrics.confusion_matrix(labels, chosen)


@cases(
    optimize_loss=lambda loss, step: layers.optimize_loss(
        loss, step, 0.1, "Adam", clip_gradients=1.0, gradient_multipliers={"w:0": 2.0}
    ),
    create_train_op=lambda loss, step: training.create_train_op(
        loss,
        tf.train.GradientDescentOptimizer(0.1),
        transform_grads_fn=training.clip_gradient_norms_fn(1.0),
    ),
)
def probe_train_ops(make):
    return after(3, make(tf.nn.l2_loss(given("w", 3) - 2), tf.train.get_or_create_global_step()))
