"""Finds the tables in which a SavedModel looks its columns up."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from estimator_harness.compat.tf_types import Session

# Ops whose first output holds values of their first input, unchanged.
_PASSING_ON = {
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "EnsureShape"),
    *("GatherNd", "GatherV2", "StridedSlice", "Cast"),
}


def by_column(
    session: Session, ops: Iterable[tf.Operation], columns: Mapping[str, str]
) -> dict[str, set[Any]]:
    """The keys of the tables in which `ops` look each column up.

    Args:
        ops: Those of the signature, with its function calls inlined.
        columns: The column's name for the name of each tensor that holds a column's values.
    """
    exports: dict[str, list[tf.Tensor]] = collections.defaultdict(list)
    for op in ops:
        if op.type != "LookupTableFindV2":
            continue
        handle, keys = map(_origin, op.inputs[:2])
        if keys.name in columns and handle.op.type == "HashTableV2":
            exports[columns[keys.name]] += _export_keys(session.graph, handle)
    try:
        found = session.run({name: tables for name, tables in exports.items() if tables})
    except tf.errors.OpError:  # A table that is never filled.
        return {}
    return {name: {key for keys in found[name] for key in keys.tolist()} for name in found}


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _PASSING_ON:
        tensor = tensor.op.inputs[0]
    return tensor


def _export_keys(graph: tf.Graph, handle: tf.Tensor) -> list[tf.Tensor]:
    try:
        table = graph.get_tensor_by_name(handle.name)
    except KeyError:  # A function makes the table itself.
        return []
    key_type, value_type = map(table.op.get_attr, ("key_dtype", "value_dtype"))
    with graph.as_default():
        keys, _ = tf.raw_ops.LookupTableExportV2(
            table_handle=table, Tkeys=key_type, Tvalues=value_type
        )
    return [keys]
