"""The functions of `tf.contrib.layers` that turn columns into a model's input or its logits."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.feature_column import feature_column as core

from estimator_harness.compat.tf1.contrib.columns import kinds

v1 = tf.compat.v1


def input_from_feature_columns(
    columns_to_tensors: Any,
    feature_columns: Iterable[Any],
    weight_collections: Any = None,
    trainable: bool = True,
    scope: Any = None,
    cols_to_outs: dict[Any, tf.Tensor] | None = None,
) -> tf.Tensor:
    with v1.variable_scope(scope, "input_from_feature_columns"):
        blocks = _blocks(columns_to_tensors, feature_columns, 2, weight_collections, trainable)
        if cols_to_outs is not None:
            cols_to_outs.update(blocks)
        return tf.concat(list(blocks.values()), axis=1)


def sequence_input_from_feature_columns(
    columns_to_tensors: Any,
    feature_columns: Iterable[Any],
    weight_collections: Any = None,
    trainable: bool = True,
    scope: Any = None,
) -> tf.Tensor:
    with v1.variable_scope(scope, "sequence_input_from_feature_columns"):
        blocks = _blocks(columns_to_tensors, feature_columns, 3, weight_collections, trainable)
        return tf.concat(list(blocks.values()), axis=2)


def _blocks(
    features: Any, columns: Iterable[Any], rank: int, collections: Any, trainable: bool
) -> dict[Any, tf.Tensor]:
    inputs, blocks = core._LazyBuilder(features), {}
    for column in _in_order(columns):
        if not isinstance(column, kinds.Dense):
            raise ValueError(
                f"The column '{column.name}' is sparse. Wrap it in an embedding_column or a "
                "one_hot_column."
            )
        with v1.variable_scope(None, column.name):
            blocks[column] = column.as_input(inputs, rank, collections, trainable)
    return blocks


def weighted_sum_from_feature_columns(
    columns_to_tensors: Any,
    feature_columns: Iterable[Any],
    num_outputs: int,
    weight_collections: Any = None,
    trainable: bool = True,
    scope: Any = None,
) -> tuple[tf.Tensor, dict[Any, list[Any]], Any]:
    """Returns a linear model's logits, each column's weights, and the bias."""

    def zeros(name: str, *shape: int, saved: Any = None) -> Any:
        start, full = v1.zeros_initializer(), [*shape, num_outputs]
        return kinds.model_variable(name, full, start, weight_collections, trainable, saved)

    inputs, terms, weights = core._LazyBuilder(columns_to_tensors), [], {}
    with v1.variable_scope(scope, "weighted_sum_from_feature_columns"):
        for column in _in_order(feature_columns):
            with v1.variable_scope(None, column.name):
                if isinstance(column, kinds.Categorical):
                    own = zeros(
                        "weights", column._num_buckets, saved=getattr(column, "saved", None)
                    )
                    ids = (
                        kinds.of_rank(2, tensor) for tensor in column._get_sparse_tensors(inputs)
                    )
                    terms.append(v1.nn.safe_embedding_lookup_sparse(own, *ids, column.combiner))
                elif isinstance(column, kinds.RealValued):
                    values = column._get_dense_tensor(inputs)
                    own = zeros("weight", values.shape[1])
                    terms.append(tf.matmul(values, own))
                else:
                    raise ValueError(f"A linear model takes the column inside '{column.name}'.")
                weights[column] = kinds.parts_of(own)
        bias = zeros("bias_weight")
        return tf.nn.bias_add(tf.add_n(terms), bias), weights, bias


def create_feature_spec_for_parsing(feature_columns: Any) -> dict[str, Any]:
    if isinstance(feature_columns, Mapping):
        feature_columns = feature_columns.values()
    return {
        name: spec
        for column in feature_columns
        for name, spec in column._parse_example_spec.items()
    }


def _in_order(columns: Iterable[Any]) -> list[Any]:
    columns = list(columns)
    if others := [column for column in columns if not isinstance(column, kinds.Column)]:
        raise ValueError(
            f"{others[0]} is not a column of tf.contrib.layers. For those of tf.feature_column, "
            "use its input_layer or linear_model."
        )
    if len(set(columns)) < len(columns):
        raise ValueError("A column is in feature_columns twice. Remove one of the two.")
    return sorted(columns, key=lambda column: column.key)
