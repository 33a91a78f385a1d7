"""Finds the variables whose rows stand for the values of feature columns.

with finder.watching():
    spec = model_fn(...)
finder.layouts()
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.carrying.blocks import Block, Ids, Layout, Layouts
from estimator_harness.carrying.flow import Flow
from estimator_harness.compat.patches import column_uses
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import FeatureColumn
from estimator_harness.graphs import ancestry

# The table with which a canned head turns the words of its `label_vocabulary` into classes.
_LABEL_TABLE = "class_id_lookup"


class LayoutFinder:
    def __init__(self) -> None:
        self._outputs: list[tuple[FeatureColumn, tf.Tensor]] = []
        self._weights: list[tuple[FeatureColumn, Any]] = []
        self._ids: dict[int, Ids] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return column_uses.reported(
            lambda *use: self._outputs.append(use), lambda *use: self._weights.append(use)
        )

    def layouts(self) -> Layouts:
        graph = tf.compat.v1.get_default_graph()
        variables = {variable.op: variable for variable in tf.compat.v1.global_variables()}
        uses = ((column, _in_graph(tensor, graph)) for column, tensor in self._outputs)
        outputs = [(column, tensor) for column, tensor in uses if tensor is not None]
        sources = {
            tensor.name: self._block(column, tensor.shape[-1])
            for column, tensor in outputs
            if tensor.shape.rank and tensor.shape[-1]
        }
        found: Layouts = collections.defaultdict(Layout, Flow(sources, variables).layouts(graph))
        for column, weights in self._weights:
            first = weights if isinstance(weights, tf.Variable) else next(iter(weights))
            if any(first is variable for variable in variables.values()):
                found[savers.saved_name(first)].axes[0] = [self._block(column, _row_count(first))]
        for column, tensor in outputs:
            if name := self._table_behind(column, tensor, variables):
                ids = self._ids_of(column)
                found[name].axes[0] = [Block("", ids.count, ids)]
                found[name].users.append(column.name)
        for words in _label_vocabularies(graph):
            for variable in tf.compat.v1.trainable_variables():
                if (savers.saved_shape(variable) or [0])[-1] == (len(words) if words[2:] else 1):
                    labels = Block("(labels)", len(words), Ids(len(words), words))
                    found[savers.saved_name(variable)].unplaced.append(labels)
        return dict(found)

    def _table_behind(
        self, column: FeatureColumn, tensor: tf.Tensor, variables: dict[Any, Any]
    ) -> str | None:
        if not (hasattr(column, "categorical_column") and hasattr(column, "combiner")):
            return None
        count = self._ids_of(column).count
        tables = [variables[op] for op in ancestry.ancestors([tensor]) if op in variables]
        names = {savers.saved_name(table) for table in tables if _row_count(table) == count}
        return getattr(column, "table_name", None) or (names.pop() if len(names) == 1 else None)

    def _block(self, column: FeatureColumn, rows: int) -> Block:
        is_embedding = hasattr(column, "combiner")
        is_categorical = hasattr(column, "categorical_column") or _bucket_count(column) is not None
        ids = self._ids_of(column) if is_categorical and not is_embedding else None
        return Block(column.name, int(rows), ids if ids and ids.count == rows else None)

    def _ids_of(self, column: FeatureColumn) -> Ids:
        while hasattr(column, "categorical_column"):  # An indicator, or one with weights.
            column = column.categorical_column
        if id(column) not in self._ids:
            keys = getattr(column, "keys", ())
            names = [getattr(key, "name", key) for key in keys]
            self._ids[id(column)] = Ids(
                count=_bucket_count(column) or 0,
                words=_words(column),
                is_hashed=hasattr(column, "hash_bucket_size"),
                crossed=[self._ids_of(key) for key in keys if not isinstance(key, str)],
                recipe=f"{names} {column.hash_key}" if keys else "",
            )
        return self._ids[id(column)]


def _row_count(variable: tf.Variable) -> int:
    return (savers.saved_shape(variable) or [0])[0]


def _bucket_count(column: FeatureColumn) -> int | None:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return int(column_uses.bucket_count(column))
    return None


def _words(column: FeatureColumn) -> list[Any] | None:
    if getattr(column, "vocabulary_list", None) is not None:
        return [_plain(word) for word in column.vocabulary_list]
    if isinstance(path := getattr(column, "vocabulary_file", None), str | bytes):
        if getattr(column, "file_format", None):
            return None
        with tf.io.gfile.GFile(path, "rb") as file:
            lines = file.read().replace(b"\r", b"").split(b"\n")[: column.vocabulary_size]
        return [int(line) if column.dtype.is_integer else _plain(line) for line in lines]
    if hasattr(column, "boundaries") and column.source_column.shape == (1,):
        edges = ["", *map(float, column.boundaries), ""]
        return [f"{low}..{high}" for low, high in itertools.pairwise(edges)]
    return None


def _plain(word: Any) -> Any:
    word = word.item() if isinstance(word, np.generic) else word
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else word


def _in_graph(tensor: tf.Tensor, graph: tf.Graph) -> tf.Tensor | None:
    """A Keras model is traced in a graph of its own, and then copied."""
    if (own := getattr(tensor, "graph", None)) is graph:
        return tensor
    traces = [trace for trace in getattr(graph, "harness_traces", ()) if trace.source is own]
    return traces[0].copy_of(tensor) if traces else None


def _label_vocabularies(graph: tf.Graph) -> Iterator[list[Any]]:
    for op in tf.nest.flatten(graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)):
        if _LABEL_TABLE in op.name and op.type == "LookupTableImportV2":
            yield [_plain(word) for word in tf.get_static_value(op.inputs[1])]
