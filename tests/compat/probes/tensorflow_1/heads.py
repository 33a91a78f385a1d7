"""The heads of `tf.contrib.estimator`."""

import numpy as np
import tensorflow as tf
from probing import cases, error_of, given, new_session
from tensorflow.contrib import estimator

WEIGHTS = [[1.0], [2.0], [0.5], [1.0]]
HOT = [[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 1, 0]]
BINARY = [[1], [0], [0], [1]]
SUM = tf.losses.Reduction.SUM


def sparse(values):
    return tf.SparseTensor([[0, 0], [0, 1], [2, 0], [3, 0]], values, [4, 2])


def squares(labels, logits):
    return tf.reduce_sum((tf.to_float(labels) - logits) ** 2, -1, keepdims=True)


def in_all_modes(head, labels, logits=None, **options):
    logits = logits or given("logits", 4, head.logits_dimension)
    features = {"w": tf.constant(WEIGHTS)}
    predicting = head.create_estimator_spec(features, "infer", logits)
    evaluating = head.create_estimator_spec(features, "eval", logits, labels, **options)
    training = head.create_estimator_spec(
        features, "train", logits, labels, train_op_fn=tf.identity, **options
    )
    with new_session() as session:
        session.run([update for _, update in evaluating.eval_metric_ops.values()])
        metrics = session.run(
            {key: value for key, (value, _) in evaluating.eval_metric_ops.items()}
        )
    return {
        "name": head.name,
        "predictions": predicting.predictions,
        "exports": {
            key: [type(output).__name__, vars(output)]
            for key, output in predicting.export_outputs.items()
        },
        "losses": [evaluating.loss, training.loss],
        "parts": head.create_loss(features, "train", logits, labels),
        "metrics": metrics,
        "summaries": sorted(each.op.name for each in tf.get_collection("summaries")),
    }


@cases(
    binary=lambda: (estimator.binary_classification_head("w", [0.4]), tf.constant(BINARY)),
    classes=lambda: (estimator.multi_class_head(3, "w", list("abc")), tf.constant(list("acbc"))),
    regression=lambda: (estimator.regression_head("w", 3), tf.to_float(HOT)),
    poisson=lambda: (estimator.poisson_regression_head("w", 3), 3 * tf.to_float(HOT)),
    logistic=lambda: (estimator.logistic_regression_head("w", name="n"), tf.to_float(WEIGHTS) / 2),
    multi_hot=lambda: (
        estimator.multi_label_head(3, "w", [0.4], classes_for_class_based_metrics=[1]),
        tf.constant(HOT),
    ),
    label_ids=lambda: (
        estimator.multi_label_head(3, "w", loss_reduction=SUM, loss_fn=squares),
        sparse(np.int64([0, 2, 1, 1])),
    ),
    label_words=lambda: (
        estimator.multi_label_head(
            3, label_vocabulary=list("abc"), classes_for_class_based_metrics=["c"], name="n"
        ),
        sparse(list("acbb")),
    ),
)
def probe_heads(make):
    return in_all_modes(*make(), regularization_losses=[tf.constant(0.25)])


@cases(side_by_side=False, by_name=True)
def probe_multi_head(has_names):
    parts = [
        estimator.multi_label_head(3, "w", name="tags"),
        estimator.regression_head(name="size"),
    ]
    head = estimator.multi_head(parts, [1.0, 0.25] if has_names else [0.5, 2.0])
    logits = {"tags": given("tags", 4, 3), "size": given("size", 4, 1)} if has_names else None
    return in_all_modes(head, {"tags": tf.constant(HOT), "size": tf.to_float(BINARY)}, logits)


def probe_mistakes():
    named = estimator.regression_head(name="a")
    spec = estimator.multi_label_head(3).create_estimator_spec
    return [
        error_of(estimator.multi_label_head, 1),
        error_of(estimator.multi_label_head, 2, thresholds=[1.0]),
        error_of(estimator.multi_label_head, 2, label_vocabulary=["a"]),
        error_of(estimator.multi_label_head, 2, classes_for_class_based_metrics=[2]),
        error_of(estimator.multi_head, [estimator.regression_head()]),
        error_of(estimator.multi_head, [named], [1, 2]),
        error_of(spec, {}, "train", tf.zeros([4, 3]), tf.constant(HOT)),
    ]
