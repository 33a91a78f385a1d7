"""Finds the tables in which a SavedModel looks its columns up."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

# Ops whose first output holds values of their first input, unchanged.
_PASSING_ON = {
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "EnsureShape"),
    *("GatherNd", "GatherV2", "StridedSlice", "Cast"),
}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def by_column(session: Any, tensors: Mapping[str, tf.Tensor]) -> dict[str, set[Any]]:
    """`tensors` hold each column's values."""
    graph, columns = session.graph, {tensor.name: name for name, tensor in tensors.items()}
    definition = graph.as_graph_def()
    functions = {each.signature.name: each for each in definition.library.function}
    exports = collections.defaultdict(list)
    for handle, keys in set(_lookups(definition.node, functions, _with_index)):
        if keys in columns and (table := graph.get_tensor_by_name(handle)).op.type == "HashTableV2":
            key_type, value_type = map(table.op.get_attr, ("key_dtype", "value_dtype"))
            with graph.as_default():
                entries, _ = tf.raw_ops.LookupTableExportV2(
                    table_handle=table, Tkeys=key_type, Tvalues=value_type
                )
            exports[columns[keys]].append(entries)
    try:
        found = session.run(dict(exports))
    except tf.errors.OpError:  # A table that is never filled, which only another signature uses.
        return {}
    return {name: {key for each in found[name] for key in each.tolist()} for name in found}


def _with_index(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def _lookups(
    nodes: Iterable[Any], functions: Mapping[str, Any], outside: Callable[[str], str | None]
) -> Iterator[tuple[str, str]]:
    """The graph's tensors that the table and the keys of each lookup come from.

    `outside` gives the graph's tensor for a name among `nodes`, if there is one.
    """
    by_name = {node.name: node for node in nodes}

    def origin(name: str) -> str | None:
        while (node := by_name.get(name.partition(":")[0])) and node.op in _PASSING_ON:
            name = node.input[0]
        return outside(name)

    for node in by_name.values():
        if node.op == "LookupTableFindV2":
            handle, keys = map(origin, node.input[:2])
            if handle and keys:
                yield handle, keys
        elif node.op in _CALLS:
            function = functions[node.attr["f"].func.name]
            names = (each.name for each in function.signature.input_arg)
            arguments = dict(zip(names, map(origin, node.input), strict=False))
            yield from _lookups(function.node_def, functions, arguments.get)
