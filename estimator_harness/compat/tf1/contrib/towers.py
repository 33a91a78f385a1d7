"""`replicate_model_fn` and `TowerOptimizer`, which came before distribution strategies.

The model_fn is built once for each device, on an equal part of the batch. These copies are the
towers. They share the first one's variables, and the last one applies the sum of their gradients.
"""

import collections
import contextvars
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.util import function_utils

from estimator_harness.compat.tf_types import EstimatorSpec, RunConfig, Variable

v1 = tf.compat.v1
Gradients = list[tuple[Any, Variable]]

_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")


@dataclasses.dataclass
class _Towers:
    """What the towers of one call of the model_fn have given their optimizers so far."""

    count: int = 1
    is_summed: bool = False
    variable_scope: Any = None
    # For each tower, the gradients of each of its calls of `apply_gradients`.
    updates: list[list[Gradients]] = dataclasses.field(default_factory=list)

    def share_of(self, loss: Any) -> Any:
        return loss if self.is_summed or self.count == 1 else loss / self.count


_towers: contextvars.ContextVar[_Towers | None] = contextvars.ContextVar("towers", default=None)


class TowerOptimizer(tf.compat.v1.train.Optimizer):
    """Outside `replicate_model_fn`, it is just the optimizer that it wraps."""

    def __init__(self, optimizer_or_optimizer_fn: Any) -> None:
        super().__init__(use_locking=False, name="TowerOptimizer")
        self._given = optimizer_or_optimizer_fn

    @property
    def _inner(self) -> Any:
        if callable(self._given):  # It must be called in the model's graph.
            self._given = self._given()
        return self._given

    def get_name(self) -> str:
        return self._inner.get_name()

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.get_slot(*args, **kwargs)

    def get_slot_names(self) -> list[str]:
        return self._inner.get_slot_names()

    def variables(self) -> list[Variable]:
        return self._inner.variables()

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> Gradients:
        towers = _towers.get() or _Towers()
        return self._inner.compute_gradients(towers.share_of(loss), *args, **kwargs)

    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, **kwargs: Any) -> Any:
        towers = _towers.get() or _Towers()
        if towers.count == 1:
            return self._inner.apply_gradients(grads_and_vars, global_step, **kwargs)
        own = towers.updates[-1]
        own.append([pair for pair in grads_and_vars if pair[0] is not None])
        if len(towers.updates) < towers.count:
            return tf.group([gradient for gradient, _ in own[-1]])
        _check_calls(all(len(calls) >= len(own) for calls in towers.updates))
        summed = _summed([calls[len(own) - 1] for calls in towers.updates])
        # In the first tower's scopes, where the slots get the names that they have with one tower.
        with v1.variable_scope(towers.variable_scope), v1.get_default_graph().name_scope(""):
            return self._inner.apply_gradients(summed, global_step=global_step, **kwargs)


def _check_calls(are_alike: bool) -> None:
    if not are_alike:
        raise ValueError("Every tower must call its TowerOptimizers the same number of times.")


def _summed(by_tower: Sequence[Gradients]) -> Gradients:
    parts = collections.defaultdict(list)
    for gradients in by_tower:
        for gradient, variable in gradients:
            parts[variable.ref()].append(gradient)
    return [(_sum(gradients, key.deref().device), key.deref()) for key, gradients in parts.items()]


def _sum(parts: Sequence[Any], device: str) -> Any:
    with tf.device(device):
        if not isinstance(parts[0], tf.IndexedSlices):
            return tf.add_n(parts)
        values = tf.concat([part.values for part in parts], 0)
        indices = tf.concat([part.indices for part in parts], 0)
        return tf.IndexedSlices(values, indices, parts[0].dense_shape)


def replicate_model_fn(
    model_fn: Callable[..., EstimatorSpec],
    loss_reduction: str = v1.losses.Reduction.SUM_BY_NONZERO_WEIGHTS,
    devices: Sequence[str] | None = None,
) -> Callable[..., EstimatorSpec]:
    """The towers' losses are added if `loss_reduction` is SUM, and else averaged."""
    if loss_reduction == v1.losses.Reduction.NONE:
        raise ValueError("replicate_model_fn needs a loss_reduction other than NONE.")
    places = list(devices or _local_devices("GPU") or _local_devices("CPU"))
    # The device of the variables, where the towers' results are joined too.
    home = places[0] if len(places) == 1 and "GPU" in places[0].upper() else "/CPU:0"

    def replicated(
        features: Any, labels: Any, mode: str, params: Any = None, config: RunConfig | None = None
    ) -> EstimatorSpec:
        offered, taken = {"params": params, "config": config}, function_utils.fn_args(model_fn)
        options = {name: copy.deepcopy(offered[name]) for name in offered if name in taken}
        towers = _Towers(len(places), loss_reduction == v1.losses.Reduction.SUM)
        with tf.device(home):
            shards = _split((features, labels), len(places))
        specs, token = [], _towers.set(towers)
        try:
            for number, (own_features, own_labels) in enumerate(shards):
                with (
                    v1.variable_scope(v1.get_variable_scope(), reuse=number > 0 or None) as scope,
                    v1.get_default_graph().name_scope(f"tower_{number}" if number else ""),
                    v1.device(_placer(places[number], home)),
                ):
                    towers.variable_scope = towers.variable_scope or scope
                    towers.updates.append([])
                    spec = model_fn(features=own_features, labels=own_labels, mode=mode, **options)
                    specs.append(spec)
        finally:
            _towers.reset(token)
        with tf.device(home):
            return specs[0] if len(specs) == 1 else _joined(specs, towers, mode)

    return replicated


def _local_devices(kind: str) -> list[str]:
    return [device.name for device in device_lib.list_local_devices() if device.device_type == kind]


def _placer(tower: str, home: str) -> Callable[[tf.Operation], str]:
    def place(op: tf.Operation) -> str:
        default = tf.DeviceSpec.from_string(home if op.type in _VARIABLE_OPS else tower)
        return default.make_merged_spec(tf.DeviceSpec.from_string(op.device or "")).to_string()

    return place


def _split(batch: Any, count: int) -> list[Any]:
    def parts_of(value: Any) -> Sequence[Any]:
        if value is None or count == 1:
            return [value] * count
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.split(value, count, axis=0)
        return tf.split(value, count)

    parts = [parts_of(value) for value in tf.nest.flatten(batch)]
    return [tf.nest.pack_sequence_as(batch, own) for own in zip(*parts, strict=True)]


def _joined(specs: Sequence[EstimatorSpec], towers: _Towers, mode: str) -> EstimatorSpec:
    if mode == v1.estimator.ModeKeys.PREDICT:
        outputs = {
            name: _joined_output([spec.export_outputs[name] for spec in specs])
            for name in specs[0].export_outputs or {}
        }
        predictions = _concatenated([spec.predictions for spec in specs])
        return specs[0]._replace(predictions=predictions, export_outputs=outputs)
    loss = towers.share_of(tf.add_n([spec.loss for spec in specs]))
    if mode == v1.estimator.ModeKeys.EVAL:
        return specs[0]._replace(loss=loss, eval_metric_ops=_joined_metrics(specs))
    if not towers.updates[0]:
        raise ValueError("With several devices, wrap the model's optimizers in TowerOptimizer.")
    _check_calls(len(set(map(len, towers.updates))) == 1)
    return specs[-1]._replace(loss=loss)


def _concatenated(by_tower: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return None if parts[0] is None else tf.concat(parts, 0)

    return tf.nest.map_structure(join, *by_tower)


def _joined_output(outputs: Sequence[Any]) -> Any:
    export = v1.estimator.export
    if isinstance(outputs[0], export.RegressionOutput):
        return export.RegressionOutput(_concatenated([output.value for output in outputs]))
    if isinstance(outputs[0], export.ClassificationOutput):
        pairs = [(output.scores, output.classes) for output in outputs]
        return export.ClassificationOutput(*_concatenated(pairs))
    return export.PredictOutput(_concatenated([output.outputs for output in outputs]))


def _joined_metrics(specs: Sequence[EstimatorSpec]) -> dict[str, Any]:
    """After each batch, the other towers' counts move into the first tower's variables."""
    variables = v1.get_collection(v1.GraphKeys.METRIC_VARIABLES)
    per_tower, rest = divmod(len(variables), len(specs))
    if rest:
        raise ValueError("Every tower must make the same eval_metric_ops.")
    updates = [update for spec in specs for _, update in spec.eval_metric_ops.values()]
    cleared = []
    for number, first in enumerate(variables[:per_tower]):
        others = variables[number + per_tower :: per_tower]
        with tf.control_dependencies(updates):
            moved = v1.assign_add(first, tf.add_n([other.read_value() for other in others]))
        with tf.control_dependencies([moved]):
            cleared += [v1.assign(other, tf.zeros(other.shape, moved.dtype)) for other in others]
    update = tf.group(updates + cleared)
    return {name: (value, update) for name, (value, _) in specs[0].eval_metric_ops.items()}
