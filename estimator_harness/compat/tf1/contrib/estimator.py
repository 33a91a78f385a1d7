"""The heads and extenders of `tf.contrib.estimator`."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import head

v1 = tf.compat.v1
# The default of contrib's heads. The canned Estimators' heads, which they are made of, sum.
_MEAN = v1.losses.Reduction.SUM_OVER_BATCH_SIZE


def binary_classification_head(
    weight_column: Any = None,
    thresholds: Any = None,
    label_vocabulary: Any = None,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._binary_logistic_head_with_sigmoid_cross_entropy_loss(
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name
    )


def multi_class_head(
    n_classes: int,
    weight_column: Any = None,
    label_vocabulary: Any = None,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._multi_class_head_with_softmax_cross_entropy_loss(
        n_classes, weight_column, label_vocabulary, loss_reduction, loss_fn, name
    )


def regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    inverse_link_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._regression_head(
        weight_column, label_dimension, loss_reduction, loss_fn, inverse_link_fn, name
    )


def forward_features(
    estimator: Any,
    keys: str | Sequence[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
) -> Any:
    """An Estimator whose predictions, and their exports, also hold these features."""
    names = [keys] if isinstance(keys, str) else keys

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
        spec = estimator.model_fn(features, labels, mode, config)
        if spec.predictions is None:
            return spec
        if not isinstance(spec.predictions, dict):
            raise ValueError("forward_features needs a model whose predictions are a dict.")
        forwarded = {
            name: _dense_feature(features, name, sparse_default_values or {})
            for name in (features if names is None else names)
        }
        if taken := sorted(forwarded.keys() & spec.predictions.keys()):
            raise ValueError(f"The predictions already have {taken}. Leave them out of `keys`.")
        for signature in ("predict", "serving_default"):
            output = (spec.export_outputs or {}).get(signature)
            if isinstance(output, v1.estimator.export.PredictOutput):
                output.outputs.update(forwarded)
        return spec._replace(predictions={**spec.predictions, **forwarded})

    return v1.estimator.Estimator(model_fn, estimator.model_dir, estimator.config)


def _dense_feature(features: Any, name: str, defaults: Mapping[str, Any]) -> tf.Tensor:
    if name not in features:
        raise ValueError(f"There is no feature '{name}' to forward. There are: {list(features)}.")
    feature = v1.convert_to_tensor_or_sparse_tensor(features[name])
    if isinstance(feature, tf.SparseTensor) != (name in defaults):
        raise ValueError(
            f"'{name}' must be in sparse_default_values if, and only if, it is sparse."
        )
    return tf.sparse.to_dense(feature, defaults[name]) if name in defaults else feature
