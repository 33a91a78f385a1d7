"""The head that trains several heads at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import head

from estimator_harness.compat.tf1.contrib.estimator.heads import training_spec
from estimator_harness.compat.tf_types import EstimatorSpec

v1 = tf.compat.v1
_MODES = v1.estimator.ModeKeys


def multi_head(heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> Any:
    """Labels are a dict by the heads' names. So are logits, unless they lie side by side."""
    if not heads or not all(subhead.name for subhead in heads):
        raise ValueError("multi_head needs at least one head, and a `name` for each.")
    if head_weights and len(head_weights) != len(heads):
        raise ValueError(f"There are {len(heads)} heads, but {len(head_weights)} head_weights.")
    return _MultiHead(tuple(heads), tuple(head_weights or [1.0] * len(heads)))


class _MultiHead(head._Head):
    def __init__(self, heads: tuple[Any, ...], weights: tuple[float, ...]) -> None:
        self._heads, self._weights = heads, weights

    @property
    def name(self) -> str:
        return "_".join(subhead.name for subhead in self._heads)

    @property
    def logits_dimension(self) -> int:
        return sum(subhead.logits_dimension for subhead in self._heads)

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> Any:
        logits = self._by_name(logits)
        parts = {
            subhead.name: subhead.create_loss(
                features, mode, logits[subhead.name], labels[subhead.name]
            )
            for subhead in self._heads
        }
        weights = dict(zip(parts, self._weights, strict=True))
        return head.LossSpec(
            training_loss=self._weighted_sum([part.training_loss for part in parts.values()]),
            unreduced_loss={
                name: part.unreduced_loss * weights[name] for name, part in parts.items()
            },
            weights={
                name: tf.multiply(part.weights, weights[name]) for name, part in parts.items()
            },
            processed_labels={name: part.processed_labels for name, part in parts.items()},
        )

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Any = None,
    ) -> EstimatorSpec:
        if labels is not None and not isinstance(labels, Mapping):
            raise ValueError("multi_head's labels must be a dict, with a key for each head's name.")
        logits = self._by_name(logits)
        specs = {
            subhead.name: subhead.create_estimator_spec(
                features=features,
                mode=mode,
                logits=logits[subhead.name],
                labels=labels[subhead.name] if labels else None,
                train_op_fn=lambda loss: tf.no_op(),
            )
            for subhead in self._heads
        }
        predictions = {
            (name, key): value
            for name, spec in specs.items()
            for key, value in spec.predictions.items()
        }
        if mode == _MODES.PREDICT:
            return v1.estimator.EstimatorSpec(mode, predictions, export_outputs=_exports(specs))
        loss = self._weighted_sum([spec.loss for spec in specs.values()])
        if mode == _MODES.EVAL:
            metrics = {f"loss/{name}": v1.metrics.mean(spec.loss) for name, spec in specs.items()}
            for spec in specs.values():
                metrics.update(spec.eval_metric_ops)
            return v1.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
        with v1.name_scope(""):
            v1.summary.scalar("loss", loss)
        return training_spec(predictions, loss, optimizer, train_op_fn)

    def _by_name(self, logits: Any) -> Mapping[str, tf.Tensor]:
        if isinstance(logits, Mapping):
            return logits
        parts = tf.split(logits, [subhead.logits_dimension for subhead in self._heads], axis=-1)
        return {subhead.name: part for subhead, part in zip(self._heads, parts, strict=True)}

    def _weighted_sum(self, losses: list[tf.Tensor]) -> tf.Tensor:
        return tf.add_n([loss * weight for loss, weight in zip(losses, self._weights, strict=True)])


def _exports(specs: Mapping[str, EstimatorSpec]) -> dict[str, Any]:
    """The first head's default is the default, and `predict` has the outputs of all."""
    exports = {"serving_default": next(iter(specs.values())).export_outputs["serving_default"]}
    merged = {}
    for name, spec in specs.items():
        for key, output in spec.export_outputs.items():
            exports[name if key == "serving_default" else f"{name}/{key}"] = output
            if key == "predict":
                merged.update(
                    {
                        f"{name}/{output_name}": value
                        for output_name, value in output.outputs.items()
                    }
                )
    return {**exports, "predict": v1.estimator.export.PredictOutput(merged)}
