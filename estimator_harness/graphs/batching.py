"""What the last stages of a tf.data pipeline show about the batches that it gives."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import op_facts
from estimator_harness.graphs import ancestry

# These hand their input's elements on unchanged.
_RELAYS = (
    *("Prefetch", "Repeat", "Options", "Take", "Skip", "Cache", "Shuffle", "Filter", "Model"),
    *("Shard", "AssertCardinality", "IgnoreErrors"),
)
_KEEP_ENDLESS = (
    *("Prefetch", "Options", "Model", "Skip", "Shard", "ShuffleDataset", "Map", "ParallelMap"),
    *("Batch", "ParallelBatch", "PaddedBatch", "ParseExample"),
)
_PADDED = "PaddedBatchDatasetV2"


def _last_change(dataset: tf.Operation) -> tf.Operation:
    while dataset.type.startswith(_RELAYS):
        dataset = dataset.inputs[0].op
    return dataset


def is_endless(dataset: tf.Operation) -> bool:
    """Whether the pipeline repeats for ever, and only stages that can't end it come after that."""
    while dataset.type.startswith(_KEEP_ENDLESS):
        dataset = dataset.inputs[0].op
    counts = {"RepeatDataset": 1, "ShuffleAndRepeatDataset": 4, "ShuffleAndRepeatDatasetV2": 4}
    return (
        dataset.type in counts and tf.get_static_value(dataset.inputs[counts[dataset.type]]) == -1
    )


def ends_in_batching(dataset: tf.Operation) -> bool:
    """Whether the last stage batches, so that each tensor has its rows along the first axis."""
    return "BatchDataset" in _last_change(dataset).type


def may_transpose_batches(dataset: tf.Operation) -> bool:
    """Whether a `map` after the batching could move the rows to another axis."""
    while (last := _last_change(dataset)).type.startswith(("MapDataset", "ParallelMapDataset")):
        if "Transpose" in ancestry.op_types([last]):
            return True
        dataset = last.inputs[0].op
    return False


def padding_values(dataset: tf.Operation) -> list[Any] | None:
    """Returns each tensor's padding, after `padded_batch` or `bucket_by_sequence_length`."""
    last = _last_change(dataset)
    if last.type == _PADDED:
        values = last.inputs[-1 - last.get_attr("N") : -1]
        return [tf.get_static_value(value) for value in values]
    if last.type != "GroupByWindowDataset":
        return None
    function = op_facts.function_definition(last.graph, last.get_attr("reduce_func").name)
    nodes = {node.name: node for node in function.node_def}

    def source(name: str) -> tf.compat.v1.NodeDef | None:
        node = nodes.get(name.partition(":")[0])
        return source(node.input[0]) if node is not None and node.op == "Identity" else node

    batch = source(next(iter(function.ret.values())))
    if batch is None or batch.op != _PADDED:
        return None
    count = batch.attr["N"].i
    values = map(source, batch.input[2 + count : 2 + 2 * count])
    return [
        tf.make_ndarray(value.attr["value"].tensor)[()] if value and value.op == "Const" else None
        for value in values
    ]
