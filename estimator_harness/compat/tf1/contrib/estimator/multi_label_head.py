"""The head for rows that can be in any number of classes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import head

from estimator_harness.compat.tf1.contrib.estimator.heads import MEAN, training_spec
from estimator_harness.compat.tf_types import EstimatorSpec

v1 = tf.compat.v1
_MODES = v1.estimator.ModeKeys


def multi_label_head(
    n_classes: int,
    weight_column: Any = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = MEAN,
    loss_fn: Any = None,
    classes_for_class_based_metrics: Sequence[Any] | None = None,
    name: str | None = None,
) -> Any:
    """Labels are multi-hot, or a SparseTensor of class numbers or of the vocabulary's words."""
    if n_classes is None or n_classes < 2:
        raise ValueError(f"n_classes must be at least 2, but is {n_classes}.")
    if not all(0 < threshold < 1 for threshold in thresholds or ()):
        raise ValueError(f"Each threshold must be between 0 and 1, but they are {thresholds}.")
    if label_vocabulary is not None and len(label_vocabulary) != n_classes:
        raise ValueError(f"label_vocabulary must have {n_classes} words, one for each class.")
    if loss_reduction not in set(v1.losses.Reduction.all()) - {v1.losses.Reduction.NONE}:
        raise ValueError(f"{loss_reduction!r} is not a loss_reduction that gives one number.")
    if loss_fn:
        head._validate_loss_fn_args(loss_fn)
    words = list(label_vocabulary or ())
    watched = [
        words.index(label) if label in words else label
        for label in classes_for_class_based_metrics or ()
    ]
    if unknown := [class_id for class_id in watched if class_id not in range(n_classes)]:
        raise ValueError(f"classes_for_class_based_metrics has {unknown}, which are not classes.")
    return _MultiLabelHead(
        n_classes, weight_column, thresholds or (), words, loss_reduction, loss_fn, watched, name
    )


class _MultiLabelHead(head._Head):
    def __init__(
        self,
        classes: int,
        weight_column: Any,
        thresholds: Sequence[float],
        words: list[str],
        reduction: str,
        loss_fn: Any,
        watched: list[int],
        name: str | None,
    ) -> None:
        self._classes, self._words, self._name = classes, words, name
        self._weight_column, self._reduction, self._loss_fn = weight_column, reduction, loss_fn
        self._thresholds, self._watched = thresholds, watched

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def logits_dimension(self) -> int:
        return self._classes

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = tf.convert_to_tensor(logits)
        labels = head._check_dense_labels_match_logits_and_reshape(
            self._multi_hot(labels), logits, self._classes
        )
        if self._loss_fn:
            losses = head._call_loss_fn(self._loss_fn, labels, logits, features)
        else:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, logits.dtype), logits)
            losses = tf.reduce_mean(losses, axis=-1, keepdims=True)
        weights = head._get_weights_and_check_match_logits(features, self._weight_column, logits)
        loss = v1.losses.compute_weighted_loss(losses, weights, reduction=self._reduction)
        return head.LossSpec(loss, losses, weights, labels)

    def _multi_hot(self, labels: Any) -> tf.Tensor:
        if labels is None:
            raise ValueError("The head has no labels. Have the input_fn return them.")
        if not isinstance(labels, tf.SparseTensor):
            message = "Dense labels must be multi-hot, with only zeros and ones."
            return head._assert_range(tf.convert_to_tensor(labels), 2, message)
        ids = labels.values
        if ids.dtype == tf.string:
            if not self._words:
                raise ValueError("Labels that are strings need a label_vocabulary.")
            numbers = tf.range(self._classes, dtype=tf.int64)
            pairs = tf.lookup.KeyValueTensorInitializer(self._words, numbers)
            ids = v1.lookup.StaticHashTable(pairs, default_value=-1).lookup(ids)
        ids = head._assert_range(ids, self._classes, "A label is not one of the head's classes.")
        dense = tf.sparse.to_dense(labels.with_values(ids), -1, validate_indices=False)
        return tf.cast(tf.reduce_any(tf.one_hot(dense, self._classes, True, False), -2), tf.int64)

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Any = None,
        regularization_losses: Any = None,
    ) -> EstimatorSpec:
        with v1.name_scope(self._name, "head"):
            logits = head._check_logits_final_dim(logits, self._classes)
            predictions = {"logits": logits, "probabilities": tf.sigmoid(logits)}
            if mode == _MODES.PREDICT:
                exports = self._exports(predictions)
                return v1.estimator.EstimatorSpec(mode, predictions, export_outputs=exports)
            parts = self.create_loss(features, mode, logits, labels)
            penalty = tf.add_n(regularization_losses) if regularization_losses else None
            loss = parts.training_loss if penalty is None else parts.training_loss + penalty
            if mode == _MODES.EVAL:
                metrics = self._metrics(parts, predictions["probabilities"], penalty)
                return v1.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
            spec = training_spec(predictions, loss, optimizer, train_op_fn)
        self._summarize(parts, loss, penalty)
        return spec

    def _exports(self, predictions: dict[str, tf.Tensor]) -> dict[str, Any]:
        scores = head._classification_output(
            predictions["probabilities"], self._classes, self._words
        )
        everything = v1.estimator.export.PredictOutput(predictions)
        return {"serving_default": scores, "classification": scores, "predict": everything}

    def _metrics(self, parts: Any, scores: tf.Tensor, penalty: Any) -> dict[str, Any]:
        labels, weights = parts.processed_labels, parts.weights
        metrics = {
            "average_loss": v1.metrics.mean(parts.unreduced_loss, weights),
            "auc": head._auc(labels, scores, weights),
            "auc_precision_recall": head._auc(labels, scores, weights, curve="PR"),
        }
        if penalty is not None:
            metrics["regularization_loss"] = v1.metrics.mean(penalty)
        for threshold in self._thresholds:
            for name, metric in (
                ("accuracy", head._accuracy_at_threshold),
                ("precision", head._precision_at_threshold),
                ("recall", head._recall_at_threshold),
            ):
                key = f"{name}/positive_threshold_{threshold:g}"
                metrics[key] = metric(labels, scores, weights, threshold)
        for index in self._watched:
            name = self._words[index] if self._words else f"class{index}"
            own = (labels[..., index : index + 1], scores[..., index : index + 1], weights)
            metrics[f"probability_mean/{name}"] = head._predictions_mean(*own[1:])
            metrics[f"auc/{name}"] = head._auc(*own)
            metrics[f"auc_precision_recall/{name}"] = head._auc(*own, curve="PR")
        return {head._summary_key(self._name, key): value for key, value in metrics.items()}

    def _summarize(self, parts: Any, loss: tf.Tensor, penalty: Any) -> None:
        values = {"loss": loss}
        if self._reduction == v1.losses.Reduction.SUM:
            total = tf.reduce_sum(parts.weights * tf.ones_like(parts.unreduced_loss))
            values["average_loss"] = parts.training_loss / total
        if penalty is not None:
            values["regularization_loss"] = penalty
        with v1.name_scope(""):
            for key, value in values.items():
                v1.summary.scalar(head._summary_key(self._name, key), value)
