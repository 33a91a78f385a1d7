"""Embedding tables whose rows are split across the workers."""

from estimator_harness.compat.private.lazy_adam import LazyAdam, LazyAdamOptimizer
from estimator_harness.embedding.column import embedding_column
from estimator_harness.embedding.layers import DynamicEmbedding, ShardedEmbedding
from estimator_harness.embedding.reading import read_table
from estimator_harness.embedding.scope import OptimizerScope, split_embedding_variable_from_others
from estimator_harness.embedding.table import EmbeddingVariable

__all__ = [
    "DynamicEmbedding",
    "EmbeddingVariable",
    "LazyAdam",
    "LazyAdamOptimizer",
    "OptimizerScope",
    "ShardedEmbedding",
    "embedding_column",
    "read_table",
    "split_embedding_variable_from_others",
]
