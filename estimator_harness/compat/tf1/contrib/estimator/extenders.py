"""`forward_features`, which puts a row's key beside its prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Estimator, RunConfig

v1 = tf.compat.v1


def forward_features(
    estimator: Estimator,
    keys: str | Sequence[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
) -> Any:
    """An Estimator whose predictions, and their exports, also hold these features."""
    names = [keys] if isinstance(keys, str) else keys

    def model_fn(features: Any, labels: Any, mode: str, config: RunConfig) -> Any:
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
