"""What a tf.data pipeline is made of, and what keeps it from giving the same elements twice."""

import re

import tensorflow as tf

from estimator_harness.compat.private import datasets, op_facts
from estimator_harness.graphs import ancestry, random_ops

_MUTABLE = re.compile(r"VarHandleOp|Variable(V2)?$|(Anonymous)?Mutable.*HashTable")
_WRITES = re.compile(
    r"Assign|Resource(Scatter|StridedSliceAssign|CountUpTo)|Rng|Stateful(?!PartitionedCall)"
    r"|LookupTable(Insert|Remove|Import)"
)
_PARALLEL = re.compile(r"Parallel.*Dataset|MapAndBatchDataset|ParseExampleDataset")
_DEFAULT_SNAPSHOT = {"Const", "Identity", "NoOp", "FloorMod", "ParallelInterleaveDatasetV4"}


def behind(ops: set[tf.Operation]) -> set[tf.Operation]:
    """The ops of the pipelines whose iterators `ops` read."""
    iterators = {op for op in ops if op.type in ("Iterator", "IteratorV2", "OneShotIterator")}
    users = (user for op in iterators for user in op.outputs[0].consumers())
    return ancestry.ancestors([*iterators, *(op for op in users if op.type == "MakeIterator")])


def options(pipeline: set[tf.Operation]) -> list[tf.data.Options]:
    nodes = (node for node in _dataset_nodes(pipeline) if node.op == "OptionsDataset")
    return [datasets.parse_options(node.attr["serialized_options"].s) for node in nodes]


def _dataset_nodes(pipeline: set[tf.Operation]) -> list[tf.compat.v1.NodeDef]:
    nodes = [node for op in pipeline for node in op_facts.nodes_in_functions(op)]
    nodes += [op.node_def for op in pipeline if op.type != "Const"]
    return [node for node in nodes if datasets.is_dataset(node.op)]


def inexact_causes(pipeline: set[tf.Operation], *, deterministic: bool) -> list[str]:
    """Why neither a saved state nor a replay brings this pipeline back exactly."""
    causes = []
    if changing := _changing_resources(pipeline):
        causes.append(
            f"the input reads {', '.join(changing)}, which training changes (read it in the "
            "model_fn instead, or count elements with Dataset.enumerate)"
        )
    if not deterministic and depends_on_timing(pipeline):
        causes.append(
            "the input has a parallel stage whose result depends on timing (set the config's "
            "`deterministic` to true)"
        )
    if any(map(_is_reordered_snapshot, pipeline)):
        causes.append(
            "the input has a snapshot that may be read in another order than it is written "
            "(leave out its reader_func and shard_func, or use Dataset.save and Dataset.load)"
        )
    return causes


def _changing_resources(pipeline: set[tf.Operation]) -> list[str]:
    resources = [op for op in pipeline if _MUTABLE.match(op.type)]
    if not resources:
        return []
    graph = resources[0].graph
    keys = tf.compat.v1.GraphKeys
    variables = [
        *graph.get_collection(keys.GLOBAL_VARIABLES),
        *graph.get_collection(keys.LOCAL_VARIABLES),
    ]
    starters = [variable.initializer for variable in variables]
    starters += graph.get_collection(keys.TABLE_INITIALIZERS)
    at_start = ancestry.ancestors(map(ancestry.op_of, starters))
    writers = ancestry.writers(set(graph.get_operations()) - at_start)
    return sorted(
        resource.name
        for resource in resources
        if any(_changes(op, resource) for op in writers.get(resource, ()))
    )


def _changes(op: tf.Operation, resource: tf.Operation) -> bool:
    """Whether an op that may write to `resource` does so in the course of training."""
    sources = ancestry.ancestors([op], control=False)
    if any(re.match("RestoreV2|.*Broadcast$", source.type) for source in sources):
        return False
    if "Table" in resource.type or datasets.is_dataset(op.type):  # Their reads count as writes.
        return any(map(_WRITES.match, ancestry.op_types([op])))
    return True


def depends_on_timing(pipeline: set[tf.Operation]) -> bool:
    stages = [node for node in _dataset_nodes(pipeline) if _PARALLEL.search(node.op)]
    is_sloppy = any(option.deterministic is False for option in options(pipeline))
    for node in stages:
        order = node.attr["deterministic"].s if "deterministic" in node.attr else b"default"
        if order == b"false" or (order == b"default" and is_sloppy):
            return True
    # Calls that run side by side take turns at the same generator.
    return any(
        any(map(_PARALLEL.search, types))
        and any(random_ops.is_random(name) or name in ancestry.PYTHON_OPS for name in types)
        for types in (ancestry.op_types([op]) for op in pipeline)
    )


def _is_reordered_snapshot(op: tf.Operation) -> bool:
    """Whether a snapshot has other functions than the default ones, which keep the order."""
    if op.type != "SnapshotDatasetV2":
        return False
    types = {node.op for node in op_facts.nodes_in_functions(op)}
    return op.inputs[0].op.type != "ZipDataset" or not types <= _DEFAULT_SNAPSHOT
