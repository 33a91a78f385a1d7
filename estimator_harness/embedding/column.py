"""A sharded table for models that are built from feature columns."""

import dataclasses
import math
import re
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import columns
from estimator_harness.compat.tf_types import FeatureColumn
from estimator_harness.embedding import graph_tables, layers
from estimator_harness.embedding.spec import TableSpec


def embedding_column(
    categorical_column: FeatureColumn,
    dimension: int,
    combiner: str = "mean",
    initializer: Any = None,
    *,
    name: str | None = None,
) -> FeatureColumn:
    """Like `tf.feature_column.embedding_column`, with its table split across the workers.

    Args:
        name: The table's name. The default is the categorical column's, plus "_embedding".
    """
    default_name = f"{categorical_column.name}_embedding"
    spec = TableSpec(
        name=name or re.sub(r"[^\w.-]", "_", default_name, flags=re.ASCII),
        dimension=dimension,
        rows=categorical_column.num_buckets,
        is_dynamic=False,
        initializer=initializer,
    )
    layers.check_combiner(spec, combiner or "none")
    if initializer is None:  # The stock column's default.
        default = tf.compat.v1.truncated_normal_initializer(stddev=1 / math.sqrt(dimension))
        spec = dataclasses.replace(spec, initializer=default)

    def variable() -> tf.Variable | None:
        if tf.compat.v1.executing_eagerly_outside_functions():
            return None  # In a Keras model, the bridge finds the table by its lookups.
        shard = (graph_tables.in_graph() or graph_tables.Tables()).declare(spec)
        return shard and shard.variable

    def look_up(ids: tf.SparseTensor, weights: tf.SparseTensor | None) -> tf.Tensor:
        # As the stock column does: -1 stands for a word that is not in the vocabulary.
        kept = ids.values >= 0
        if weights is not None:
            kept &= (weights.values > 0) | (combiner == "sum")
            weights = tf.sparse.retain(weights, kept)
        return layers.embed(spec, tf.sparse.retain(ids, kept), weights, combiner)

    stock = tf.feature_column.embedding_column(categorical_column, dimension, combiner)
    return columns.with_own_table(stock, spec.name, variable, look_up)
