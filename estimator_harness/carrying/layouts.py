"""Finds the variables whose rows stand for the values of feature columns.

with finder.watching():
    spec = model_fn(...)
finder.layouts()
"""

import contextlib
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.carrying.blocks import Block, Ids, Layouts
from estimator_harness.compat.patches import column_uses
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import FeatureColumn
from estimator_harness.graphs import ancestry

# These keep each value in its place, as dropout, a cast or a normalization does.
_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Mul", "Add", "AddV2", "Sub", "RealDiv", "Select", "SelectV2"}
    | {"Relu", "Tanh", "Sigmoid", "StopGradient", "EnsureShape", "Maximum", "Minimum"}
)
_READS = ("Identity", "Cast", "ReadVariableOp", "ConcatV2")


class LayoutFinder:
    def __init__(self) -> None:
        self._outputs: dict[str, tuple[FeatureColumn, tf.Tensor]] = {}
        self._weights: list[tuple[FeatureColumn, Any]] = []
        self._ids: dict[int, Ids] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        graph = tf.compat.v1.get_default_graph()

        def on_output(column: FeatureColumn, tensor: tf.Tensor) -> None:
            if getattr(tensor, "graph", None) is graph:
                self._outputs[tensor.name] = column, tensor

        return column_uses.reported(on_output, lambda *use: self._weights.append(use))

    def layouts(self) -> Layouts:
        if not (self._outputs or self._weights):
            return {}
        variables = {variable.op: variable for variable in tf.compat.v1.global_variables()}
        found = {}
        for column, weights in self._weights:
            first = weights if isinstance(weights, tf.Variable) else next(iter(weights))
            found[savers.saved_name(first)] = [self._block(column, _row_count(first))]
        for column, tensor in self._outputs.values():
            if hasattr(column, "categorical_column") and hasattr(column, "combiner"):
                found = self._of_table(column, tensor, variables) | found
        return self._of_first_layers(variables) | found

    def _of_table(
        self, column: FeatureColumn, tensor: tf.Tensor, variables: dict[Any, Any]
    ) -> Layouts:
        ids = self._ids_of(column.categorical_column)
        tables = [variables[op] for op in ancestry.ancestors([tensor]) if op in variables]
        names = {savers.saved_name(t) for t in tables if _row_count(t) == ids.count}
        if sharded := getattr(column, "table_name", None):
            names = {sharded}
        # The columns that share a table may come and go, so the table is named after none of them.
        return {name: [Block("", ids.count, ids)] for name in names if len(names) == 1}

    def _of_first_layers(self, variables: dict[Any, Any]) -> Layouts:
        """Follows the columns' values through the graph, to the kernels that multiply them."""
        known = {
            name: [self._block(column, tensor.shape[-1])]
            for name, (column, tensor) in self._outputs.items()
            if tensor.shape.rank and tensor.shape[-1]
        }
        found = {}
        for op in tf.compat.v1.get_default_graph().get_operations() if known else ():
            if op.type not in ("MatMul", "ConcatV2", *_ELEMENTWISE) or op.outputs[0].name in known:
                continue
            given = [known.get(tensor.name) for tensor in op.inputs]
            blocks, shape = next(filter(None, given), None), op.outputs[0].shape
            if blocks is None:
                continue
            if op.type == "MatMul":
                is_plain = given[0] and not (
                    op.get_attr("transpose_a") or op.get_attr("transpose_b")
                )
                if is_plain and (kernel := _variable_behind(op.inputs[1], variables)) is not None:
                    found[savers.saved_name(kernel)] = blocks
                continue
            if op.type == "ConcatV2":
                blocks = _joined(op, given)
            if shape.rank and sum(block.rows for block in blocks) == shape[-1]:
                known[op.outputs[0].name] = blocks
        return found

    def _block(self, column: FeatureColumn, rows: int) -> Block:
        is_embedding = hasattr(column, "combiner")
        is_categorical = hasattr(column, "categorical_column") or _bucket_count(column) is not None
        ids = self._ids_of(column) if is_categorical and not is_embedding else None
        return Block(column.name, int(rows), ids if ids and ids.count == rows else None)

    def _ids_of(self, column: FeatureColumn) -> Ids:
        while hasattr(column, "categorical_column"):  # An indicator, or one with weights.
            column = column.categorical_column
        if id(column) not in self._ids:
            keys = (key for key in getattr(column, "keys", ()) if not isinstance(key, str))
            self._ids[id(column)] = Ids(
                count=_bucket_count(column) or 0,
                words=_words(column),
                is_hashed=hasattr(column, "hash_bucket_size"),
                crossed=[self._ids_of(key) for key in keys],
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


def _joined(concat: tf.Operation, given: list[list[Block] | None]) -> list[Block]:
    """The blocks of a concatenation, in which other tensors are known by their order."""
    others = (f"(input {number})" for number in itertools.count())
    blocks: list[Block] = []
    for tensor, own in zip(concat.inputs[:-1], given, strict=False):
        blocks += own or [Block(next(others), (tensor.shape.rank and tensor.shape[-1]) or 0)]
    return blocks


def _variable_behind(tensor: tf.Tensor, variables: dict[Any, Any]) -> Any:
    while tensor.op.type in _READS:
        tensor = tensor.op.inputs[0]
    return variables.get(tensor.op)
