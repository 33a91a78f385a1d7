"""The embedding functions of `tf.contrib.layers`, which tf-slim lacks."""

from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def embed_sequence(
    ids: Any,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: Any = None,
    reuse: Any = None,
) -> tf.Tensor:
    """`unique` only saved traffic to parameter servers, and does not change the result."""
    has_shape = vocab_size and embed_dim
    if not has_shape and not reuse:
        raise ValueError("embed_sequence needs vocab_size and embed_dim, unless `reuse` is set.")
    with v1.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        table = v1.get_variable(
            "embeddings",
            [vocab_size, embed_dim] if has_shape else None,
            initializer=initializer,
            regularizer=regularizer,
            trainable=trainable,
            collections=[v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.MODEL_VARIABLES],
        )
        return v1.nn.embedding_lookup(table, ids)


def safe_embedding_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: str | None = None,
    default_id: int | None = None,
    name: str | None = None,
    partition_strategy: str = "div",
    max_norm: float | None = None,
) -> tf.Tensor:
    options = (combiner or "mean", default_id, name, partition_strategy, max_norm)
    return v1.nn.safe_embedding_lookup_sparse(
        embedding_weights, sparse_ids, sparse_weights, *options
    )
