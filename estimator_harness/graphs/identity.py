"""What tells one input pipeline from another: its ops, with their attributes and their wiring.

    identity = identity.of([dataset_op])
    identity.digest

Names, devices and the seeds of unseeded ops don't count, so two processes that build the same
pipeline agree, whatever else is in their graphs.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from estimator_harness.compat.private import datasets, op_facts, seeds
from estimator_harness.graphs import ancestry

# These hold names that TensorFlow has counted or drawn.
_IGNORED_ATTRIBUTES = {
    "metadata",
    "shared_name",
    "container",
    "token",
    "debug_name",
    "config_proto",
}
# These give a table, an iterator or a queue its content, but are no ancestors of its readers.
_FILLS_A_RESOURCE = re.compile(r"InitializeTable|LookupTableImport|MakeIterator|QueueEnqueue")
# By the prefix of an op's type, the inputs that only say where it keeps its data.
_STORAGE_INPUTS = {"CacheDataset": {"filename"}, "SnapshotDataset": {"path"}}
_SEED_INPUTS = {"seed", "seed2", "seed_generator"}
READS_FILES = re.compile(r"File|Reader|(Record|Line|CSV|LMDB|Load|Sql)Dataset|^IO>")
_MAX_DATA_BYTES_OF_A_SETTING = 64


@dataclasses.dataclass
class PipelineIdentity:
    digest: str = ""
    # The digest of its large constants alone, which is the same on every version of TensorFlow.
    data_digest: str = ""
    op_types: set[str] = dataclasses.field(default_factory=set)
    # The functions that its ops call. The digest knows nothing of them.
    python_functions: list[Any] = dataclasses.field(default_factory=list)
    has_unseeded_ops: bool = False


def of(
    roots: Iterable[tf.Operation], rename: Callable[[list[bytes]], list[bytes]] | None = None
) -> PipelineIdentity:
    """Returns the identity of the pipeline that ends in `roots`.

    If it reads files, `rename` gives the strings to hash in place of a constant's.
    """
    roots = list(roots)
    if not roots:
        return PipelineIdentity()
    ops = ancestry.ancestors(roots)
    while fillers := _fillers(ops) - ops:
        roots += fillers
        ops |= ancestry.ancestors(fillers)
    op_types = ancestry.op_types(ops)
    reads_files = any(map(READS_FILES.search, op_types))
    rename = rename if reads_files else None
    if not reads_files and any(re.match("Parse.*Example", op_type) for op_type in op_types):
        rename = _all_in_fixed_order
    hasher = _Hasher(roots[0].graph, rename)
    digests = hasher.of_nodes({op.name: op.node_def for op in ops}, [op.name for op in roots], {})
    count = len(roots) - sum(bool(_FILLS_A_RESOURCE.match(op.type)) for op in roots)
    return PipelineIdentity(
        digest=_hashed(*digests[:count], *sorted(digests[count:])).hex(),
        data_digest=_hashed(*sorted(hasher.data)).hex(),
        op_types=op_types,
        python_functions=hasher.python_functions,
        has_unseeded_ops=hasher.has_unseeded_ops,
    )


def in_fixed_order(record: bytes) -> bytes:
    """Serializes an Example again, since each process writes its features in another order."""
    try:  # An Example reads as the context of a SequenceExample.
        return tf.train.SequenceExample.FromString(record).SerializeToString(deterministic=True)
    except DecodeError:
        return record


def _all_in_fixed_order(records: list[bytes]) -> list[bytes]:
    return [in_fixed_order(record) for record in records]


def _fillers(ops: set[tf.Operation]) -> set[tf.Operation]:
    handles = (tensor for op in ops for tensor in op.outputs if tensor.dtype == tf.resource)
    users = (user for handle in handles for user in handle.consumers())
    return {user for user in users if _FILLS_A_RESOURCE.match(user.type)}


class _Hasher:
    def __init__(self, graph: tf.Graph, rename: Callable[[list[bytes]], list[bytes]] | None):
        self._graph = graph
        self._rename = rename
        self._functions: dict[str, bytes] = {}
        self.data: set[bytes] = set()
        self.python_functions: list[Any] = []
        self.has_unseeded_ops = False

    def of_nodes(
        self,
        nodes: Mapping[str, tf.compat.v1.NodeDef],
        wanted: list[str],
        given: Mapping[str, bytes],
    ) -> list[bytes]:
        """Each node's digest covers all that it depends on. `given` are a function's arguments."""
        digests = dict(given)
        entered = set()
        pending = list(reversed(wanted))
        while pending:
            name = pending[-1]
            if name in digests or name not in nodes:
                pending.pop()
            elif name not in entered:
                entered.add(name)
                sources = (_source(reference)[0] for reference in reversed(_inputs(nodes[name])))
                pending += (source for source in sources if source not in entered)
            else:
                digests[name] = self._of_node(nodes[name], digests)
        return [digests.get(name, b"") for name in wanted]

    def _of_node(self, node: tf.compat.v1.NodeDef, digests: Mapping[str, bytes]) -> bytes:
        """Hashes one node. An input that closes a loop has no digest yet, and counts as empty."""
        values: list[bytes] = []
        controls: list[bytes] = []
        for reference in _inputs(node):
            name, output = _source(reference)
            inputs = controls if reference.startswith("^") else values
            inputs.append(digests.get(name, b"") + output)
        is_op = op_facts.is_registered(node.op)
        kind = node.op.encode() if is_op else self._of_function(node.op)
        return _hashed(kind, *self._attributes(node), *values, *sorted(controls))

    def _attributes(self, node: tf.compat.v1.NodeDef) -> list[bytes]:
        ignored = set(_IGNORED_ATTRIBUTES)
        if seeds.is_unseeded(node):
            self.has_unseeded_ops = True
            ignored |= _SEED_INPUTS
        if "PyFunc" in node.op:
            self.python_functions.append(datasets.python_function(node.attr["token"].s))
        names = sorted(name for name in node.attr if name[0] != "_" and name not in ignored)
        return [name.encode() + self._of_value(node.attr[name]) for name in names]

    def _of_value(self, value: tf.compat.v1.AttrValue) -> bytes:
        references = (value.func, *value.list.func)
        if functions := [reference.name for reference in references if reference.name]:
            return _hashed(*map(self._of_function, functions))
        if not value.HasField("tensor"):
            return value.SerializeToString(deterministic=True)
        tensor = value.tensor
        if tensor.string_val and self._rename:
            content = [tensor.tensor_shape.SerializeToString(), *self._rename([*tensor.string_val])]
        else:
            content = [tensor.SerializeToString(deterministic=True)]
        digest = _hashed(*content)
        if sum(map(len, content)) > _MAX_DATA_BYTES_OF_A_SETTING:
            self.data.add(digest)
        return digest

    def _of_function(self, name: str) -> bytes:
        function = op_facts.function_definition(self._graph, name)
        if function is not None and name not in self._functions:
            self._functions[name] = b""  # It may call itself.
            signature = function.signature
            arguments = enumerate(signature.input_arg)
            given = {argument.name: b"argument %d" % index for index, argument in arguments}
            results = [_source(function.ret[output.name]) for output in signature.output_arg]
            wanted = [*(node for node, _ in results), *sorted(function.control_ret.values())]
            digests = self.of_nodes({node.name: node for node in function.node_def}, wanted, given)
            values = digests[: len(results)]
            effects = sorted(digests[len(results) :])
            self._functions[name] = _hashed(*values, *(output for _, output in results), *effects)
        return self._functions.get(name, b"")


def _inputs(node: tf.compat.v1.NodeDef) -> list[str]:
    ignored = next(
        (names for prefix, names in _STORAGE_INPUTS.items() if node.op.startswith(prefix)), set()
    )
    if node.op.startswith(seeds.SEEDED_DATASETS) and seeds.is_unseeded(node):
        ignored = _SEED_INPUTS
    if not ignored:
        return list(node.input)
    names = op_facts.input_names(node.op)
    skipped = {index for index, name in enumerate(names) if name in ignored}
    return [reference for index, reference in enumerate(node.input) if index not in skipped]


def _source(reference: str) -> tuple[str, bytes]:
    """The node that an input comes from, and which of its outputs it is."""
    name, _, output = reference.lstrip("^").partition(":")
    return name, output.encode()


def _hashed(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()
