"""The Estimators that run a recurrent cell over sequence columns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import optimizers

from estimator_harness.compat.tf1.contrib.columns.sequences import sequence_input_layer
from estimator_harness.compat.tf1.contrib.estimator import heads
from estimator_harness.compat.tf1.contrib.opt.wrappers import clip_gradients_by_norm
from estimator_harness.compat.tf_types import EstimatorSpec, RunConfig

v1 = tf.compat.v1
_cells = v1.nn.rnn_cell
_CELL_TYPES = {
    "basic_rnn": _cells.BasicRNNCell,
    "gru": _cells.GRUCell,
    "lstm": _cells.BasicLSTMCell,
}
# For an optimizer that is given by its name.
_LEARNING_RATE, _CLIP_NORM = 0.05, 5.0


class RNNEstimator(tf.compat.v1.estimator.Estimator):
    def __init__(
        self,
        head: Any,
        sequence_feature_columns: Any,
        context_feature_columns: Any = None,
        num_units: Sequence[int] | None = None,
        cell_type: Any = None,
        rnn_cell_fn: Any = None,
        return_sequences: bool = False,
        model_dir: Any = None,
        optimizer: Any = "Adagrad",
        input_layer_partitioner: Any = None,
        config: RunConfig | None = None,
    ) -> None:
        make_cell = _cell_function(num_units, cell_type, rnn_cell_fn)

        def model_fn(features: Any, labels: Any, mode: str, config: RunConfig) -> EstimatorSpec:
            split = functools.partial(v1.min_max_variable_partitioner, config.num_ps_replicas)
            with v1.variable_scope("rnn", partitioner=split()):
                partitioner = input_layer_partitioner or split(min_slice_size=64 << 20)
                with v1.variable_scope("sequence_input_layer", partitioner=partitioner):
                    inputs, lengths = _inputs(
                        features, sequence_feature_columns, context_feature_columns
                    )
                outputs, _ = v1.nn.dynamic_rnn(make_cell(mode), inputs, lengths, dtype=tf.float32)
                if not return_sequences:
                    outputs = tf.gather(outputs, tf.maximum(lengths - 1, 0), batch_dims=1)
                with v1.variable_scope("logits"):
                    start = v1.glorot_uniform_initializer()
                    layer = v1.layers.Dense(head.logits_dimension, kernel_initializer=start)
                    logits = layer(outputs)
                return head.create_estimator_spec(
                    features=features,
                    mode=mode,
                    logits=logits,
                    labels=labels,
                    train_op_fn=functools.partial(_train_op, optimizer),
                )

        super().__init__(model_fn, model_dir, config)


class RNNClassifier(RNNEstimator):
    def __init__(
        self,
        sequence_feature_columns: Any,
        context_feature_columns: Any = None,
        num_units: Sequence[int] | None = None,
        cell_type: Any = None,
        rnn_cell_fn: Any = None,
        model_dir: Any = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Any = None,
        optimizer: Any = "Adagrad",
        loss_reduction: str = heads.MEAN,
        input_layer_partitioner: Any = None,
        config: RunConfig | None = None,
    ) -> None:
        make_head: Callable[..., Any] = heads.binary_classification_head
        if n_classes != 2:
            make_head = functools.partial(heads.multi_class_head, n_classes)
        super().__init__(
            make_head(
                weight_column, label_vocabulary=label_vocabulary, loss_reduction=loss_reduction
            ),
            sequence_feature_columns,
            context_feature_columns,
            num_units,
            cell_type,
            rnn_cell_fn,
            model_dir=model_dir,
            optimizer=optimizer,
            input_layer_partitioner=input_layer_partitioner,
            config=config,
        )


def _cell_function(sizes: Any, cell_type: Any, own_function: Any) -> Callable[[str], Any]:
    if bool(own_function) == bool(sizes) or (own_function and cell_type):
        raise ValueError("Give either rnn_cell_fn, or num_units with an optional cell_type.")
    if own_function:
        return own_function
    kind = _CELL_TYPES.get(cell_type or "basic_rnn", cell_type)
    if not (isinstance(kind, type) and issubclass(kind, _cells.RNNCell)):
        raise ValueError(f"cell_type must be a class of RNNCell, or one of {list(_CELL_TYPES)}.")

    def make_cell(mode: str) -> Any:
        layers = [kind(num_units=size) for size in sizes]
        return layers[0] if len(layers) == 1 else _cells.MultiRNNCell(layers)

    return make_cell


def _inputs(features: Any, sequence_columns: Any, context_columns: Any) -> tuple[Any, Any]:
    """Each step has the row's context after its own features."""
    steps, lengths = sequence_input_layer(features, sequence_columns)
    if context_columns:
        context = v1.feature_column.input_layer(features, context_columns)
        steps = tf.concat([steps, tf.tile(context[:, None], [1, tf.shape(steps)[1], 1])], axis=2)
    return steps, lengths


def _train_op(optimizer: Any, loss: tf.Tensor) -> tf.Operation:
    instance = optimizers.get_optimizer_instance(optimizer, _LEARNING_RATE)
    if isinstance(optimizer, str):
        instance = clip_gradients_by_norm(instance, _CLIP_NORM)
    return instance.minimize(loss, global_step=v1.train.get_global_step())
