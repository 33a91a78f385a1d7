"""A compiled Keras model as an Estimator.

`model_to_estimator` is not used: it can't clone subclassed models, takes no sample weights with
current optimizers, and weights each validation batch alike.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from estimator_harness.api import keras_compile
from estimator_harness.api.context import TrialContext, setup_of
from estimator_harness.compat.private import estimators, keras_models
from estimator_harness.compat.private import optimizers as stock
from estimator_harness.compat.tf_types import KerasModel
from estimator_harness.embedding.deferred import DeferredLookups
from estimator_harness.errors import UsageError
from estimator_harness.estimator.validation.graph import BATCH_WEIGHT
from estimator_harness.gradients import gradient_path, optimizers
from estimator_harness.keras import batches, tracing, weights
from estimator_harness.keras.optimizer import CompiledOptimizer
from estimator_harness.logs import logger

# The keys under which features can bring sample weights, as with `model_to_estimator`.
FEATURES = "features"
SAMPLE_WEIGHTS = "sample_weights"

_Modes = tf.estimator.ModeKeys


def to_estimator(model: tf.keras.Model, context: TrialContext) -> tf.estimator.Estimator:
    """Converts a compiled model, with the weights that it has now as the first ones.

    The input_fns give `(x, y)`, or `({"features": x, "sample_weights": w}, y)`.
    """
    _check(model)
    has_wrapped = setup_of(context).calls.has_wrapped_optimizer
    optimizer = CompiledOptimizer(model, user_has_wrapped_one=has_wrapped)
    model.reset_metrics()
    return KerasEstimator(_Bridge(model, optimizer))


def _check(model: KerasModel) -> None:
    keras_compile.check_model(model, "The model to convert")
    if not tf.executing_eagerly():
        raise UsageError(
            "The Keras bridge needs a model that was made in eager mode. With eager execution "
            "turned off, return tf.keras.estimator.model_to_estimator(model) from build_estimator."
        )
    if getattr(model, "optimizer", None) is None:
        raise UsageError("The Keras model was never compiled. Call model.compile(optimizer, loss).")
    for step, instead in (("train_step", "compute_loss"), ("test_step", "compute_metrics")):
        if getattr(getattr(model, step), "__func__", None) is not getattr(tf.keras.Model, step):
            raise UsageError(
                f"{type(model).__name__} overrides {step}, which the bridge does not call. "
                f"Override {instead} instead, or write the step as a model_fn."
            )
    if stock.runs_eagerly(model):
        raise UsageError(
            "The Keras model runs eagerly, and an Estimator is a graph. Remove run_eagerly and "
            "dynamic=True, and put Python code in a tf.numpy_function."
        )
    if model.jit_compile:
        logger.warning("compile's jit_compile has no effect here: the model runs without XLA.")


class KerasEstimator(tf.estimator.Estimator):
    def __init__(self, bridge: "_Bridge") -> None:
        super().__init__(bridge.model_fn)
        self._bridge = bridge

    def default_serving_fns(self, input_fn: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
        return {
            "model": lambda: self._bridge.receiver(
                lambda: estimators.call_input_fn(self, input_fn, _Modes.EVAL)
            )
        }


class _Bridge:
    def __init__(self, model: KerasModel, optimizer: CompiledOptimizer) -> None:
        self._model = model
        self._optimizer = optimizer

    def model_fn(self, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
        x, sample_weights = _unpacked(features)
        graph_variables = self._optimizer.graph_variables(self._model)
        if mode == _Modes.PREDICT:
            fields = self._predict(graph_variables, x)
        else:
            build = self._train if mode == _Modes.TRAIN else self._evaluate
            fields = build(graph_variables, [x, batches.restore_nones(labels), sample_weights])
        scaffold = tf.compat.v1.train.Scaffold(init_feed_dict=graph_variables.initial_values)
        return tf.estimator.EstimatorSpec(mode, scaffold=scaffold, **fields)

    def _train(self, graph_variables: tracing.GraphVariables, batch: list[Any]) -> dict[str, Any]:
        model = self._model
        lookups = DeferredLookups()
        loss = None
        trained: list[tf.Variable] = []
        if model.loss and batch[1] is None:
            raise UsageError(
                "The Keras model was compiled with a loss, but its batches have no targets. Give "
                "(x, y), or compile it with no loss and use add_loss."
            )

        def step(x: Any, y: Any, sample_weights: Any, scale: tf.Tensor | None) -> Any:
            with keras_models.trainable_as_compiled(model):
                with tf.GradientTape() as tape, lookups.recording(tape):
                    loss = model.compute_loss(x, y, model(x, training=True), sample_weights)
                    scaled = optimizers.scaled(loss, scale)
                trained[:] = model.trainable_variables
            found = self._optimizer.gradients(scaled, [*trained, *lookups.stand_ins], tape)
            return loss, found[: len(trained)], found[len(trained) :]

        def compute(scale: tf.Tensor | None) -> gradient_path.Pairs:
            nonlocal loss
            copy = tracing.ImportedTrace(step, [*batch, scale], graph_variables)
            loss, of_weights, of_lookups = copy.outputs
            pairs = list(zip(of_weights, map(graph_variables.of, trained), strict=True))
            lookups.connect(copy.copy_of)
            return [pair for pair in pairs + lookups.pairs(of_lookups) if pair[0] is not None]

        pairs = gradient_path.take(compute)
        if not pairs:
            raise UsageError("No weight of the Keras model has a gradient. Give compile a loss.")
        weights.record_order(graph_variables, model)
        # The loss must read the weights before they change.
        train_op = self._optimizer.apply(
            pairs, graph_variables, after=loss, has_tables=bool(lookups.stand_ins)
        )
        return {"loss": loss, "train_op": train_op}

    def _evaluate(
        self, graph_variables: tracing.GraphVariables, batch: list[Any]
    ) -> dict[str, Any]:
        model = self._model
        returned: set[str] = set()

        def step(x: Any, y: Any, sample_weights: Any) -> Any:
            predicted = model(x, training=False)
            loss = model.compute_loss(x, y, predicted, sample_weights)
            returned.update(model.compute_metrics(x, y, predicted, sample_weights) or ())
            if y is None or not model.loss:  # `evaluate` takes a batch's size from its targets.
                return loss, tf.constant(1.0)
            first = tf.nest.flatten(predicted)[0]
            is_ragged = isinstance(first, tf.RaggedTensor)
            return loss, tf.cast(first.nrows() if is_ragged else tf.shape(first)[0], tf.float32)

        loss, size = _with_lookups(step, batch, graph_variables)
        tf.compat.v1.add_to_collection(BATCH_WEIGHT, size)
        results = tracing.ImportedTrace(model.get_metrics_result, [], graph_variables).outputs
        if untracked := returned - results.keys():
            raise UsageError(
                f"compute_metrics returns '{min(untracked)}', which is of one batch alone. Keep it "
                "in a tf.keras.metrics.Mean that is an attribute of the model."
            )
        # The traced loss waits for all of the step's updates.
        metrics = {name: (value, loss.op) for name, value in results.items() if name != "loss"}
        return {"loss": loss, "eval_metric_ops": metrics}

    def _predict(self, graph_variables: tracing.GraphVariables, x: Any) -> dict[str, Any]:
        outputs = _with_lookups(lambda x: self._model.predict_step((x,)), [x], graph_variables)
        named = _named(outputs, self._model.output_names, "output")
        # Clients should not see the precision that the model computes in.
        predictions = {
            name: tf.cast(tensor, tf.float32)
            if tensor.dtype in (tf.float16, tf.bfloat16)
            else tensor
            for name, tensor in named.items()
        }
        return {"predictions": predictions}

    def receiver(self, input_fn: Callable[[], Any]) -> tf.estimator.export.ServingInputReceiver:
        """A serving input of raw tensors: the model's inputs, or else what its data holds."""
        like = getattr(self._model, "input", None) if self._model.inputs else None
        names = self._model.input_names
        if like is None:
            with tf.Graph().as_default():
                data = input_fn()
            batch = getattr(data, "element_spec", data)
            like, _ = _unpacked(batch[0] if isinstance(batch, tuple) else batch)

        def placeholder(like_input: Any) -> Any:
            spec = getattr(like_input, "type_spec", like_input)
            shape = [None, *spec.shape[1:]] if spec.shape.rank else None
            is_sparse = isinstance(spec, tf.SparseTensorSpec)
            is_ragged = isinstance(spec, tf.RaggedTensorSpec)
            if is_sparse or is_ragged:
                return tf.keras.backend.placeholder(
                    shape, dtype=spec.dtype, sparse=is_sparse, ragged=is_ragged
                )
            return tf.compat.v1.placeholder(spec.dtype, shape)

        inputs = tf.nest.map_structure(placeholder, like)
        named = _named(inputs, names, "input")
        features = _Served(named)
        features.nested = inputs
        return tf.estimator.export.ServingInputReceiver(named, named)._replace(features=features)


class _Served(dict[str, Any]):
    """A flat dict, as a receiver's features must be, that also holds the model's nested input."""

    nested: Any


def _with_lookups(
    function: Callable[..., Any], arguments: list[Any], graph_variables: tracing.GraphVariables
) -> Any:
    lookups = DeferredLookups()

    def recorded(*values: Any) -> Any:
        with lookups.recording():
            return function(*values)

    copy = tracing.ImportedTrace(recorded, arguments, graph_variables)
    lookups.connect(copy.copy_of)
    return copy.outputs


def _unpacked(features: Any) -> tuple[Any, Any]:
    if isinstance(features, _Served):
        return features.nested, None
    if (
        isinstance(features, Mapping)
        and FEATURES in features
        and len(features.keys() - {SAMPLE_WEIGHTS}) == 1
    ):
        return batches.restore_nones((features[FEATURES], features.get(SAMPLE_WEIGHTS)))
    return features, None


def _named(values: Any, names: list[str] | None, kind: str) -> dict[str, Any]:
    flat = tf.nest.flatten(values)
    if isinstance(values, Mapping) and len(values) == len(flat):
        return dict(values)
    if not names or len(names) != len(flat):
        names = [f"{kind}_{number}" for number in range(1, len(flat) + 1)]
    return dict(zip(names, flat, strict=True))
