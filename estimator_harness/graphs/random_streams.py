"""Keeps apart the random draws that would be independent if the run had no seed.

With a seed, the first random op of every function draws the same numbers, and so do two calls of
one function, and the same op on two workers. Only those ops get new seeds; the others keep the
ones that stock Estimator gives them.
"""

import collections
import copy
import hashlib
import itertools
from collections.abc import Container, Iterable, Sequence

import tensorflow as tf

from estimator_harness.compat.private import graph_edits, op_facts, seeds
from estimator_harness.graphs import ancestry

_SHARD = "ShardDataset"
# A function's name must be unique in the process.
_copies = itertools.count()


def derive_seed(*identity: object) -> int:
    digest = hashlib.sha256(repr(identity).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def before_shard(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The ops that make what the workers divide, and that must draw alike on all of them."""
    return ancestry.ancestors(op for op in ops if op.type == _SHARD)


class RandomStreams:
    """The seeds that one graph has used."""

    def __init__(self, graph: tf.Graph, *, shuffles_apart: bool = False) -> None:
        """With `shuffles_apart`, the workers shuffle differently even where none takes a shard."""
        self._graph, self._shuffles_apart = graph, shuffles_apart
        self._uses: collections.Counter[tuple[int, int]] = collections.Counter()

    def separate(self, ops: Container[tf.Operation], rank: int) -> None:
        """Gives each unseeded op among `ops`, and in their functions, a stream of its own."""
        ordered = [op for op in self._graph.get_operations() if op in ops]
        for node in (node for op in ordered for node in _random_nodes(op)):
            if not seeds.is_unseeded(node):
                self._uses[_seeds_of(node)] += 1
        shared = before_shard(ordered)
        for op in ordered:
            # With no shard in sight, the user may divide the records after a shuffle.
            may_differ = bool(shared) or self._shuffles_apart
            own_rank = (
                0 if op in shared or (op.type == "RandomShuffle" and not may_differ) else rank
            )
            if op.type.startswith(seeds.SEEDED_DATASETS):
                if may_differ and own_rank and seeds.is_unseeded(op.node_def):
                    seed = tf.constant(derive_seed(op.name, own_rank), tf.int64)
                    graph_edits.replace_input(op, _seed_input(op.type), seed)
            elif _random_nodes(op):
                old = op.node_def
                new = op.node_def  # Each read gives a copy.
                self._reseed(new, own_rank)
                for name in old.attr:
                    if old.attr[name] != new.attr[name]:
                        seeds.set_attribute(op, name, new.attr[name])

    def _reseed(self, node: tf.compat.v1.NodeDef, rank: int) -> None:
        """Changes a NodeDef in place."""
        if _is_random(node):
            if _seeds_of(node) == (0, 0) and self._graph.seed is None:  # As a raw op has.
                node.attr["seed"].i, node.attr["seed2"].i = seeds.of_an_unseeded_op(self._graph)
            pair = _seeds_of(node)
            earlier_uses = 0
            if seeds.is_unseeded(node):
                earlier_uses = self._uses[pair]
                self._uses[pair] += 1
            if earlier_uses or rank or pair == (0, 0):
                node.attr["seed2"].i = derive_seed(self._graph.seed, pair, earlier_uses, rank)
            if node.op.startswith("CudnnRNN"):  # Its kernel takes seeds of 32 bits at most.
                node.attr["seed"].i %= 2**31
                node.attr["seed2"].i %= 2**31
        if not op_facts.is_registered(node.op):
            node.op = self._reseeded_function(node.op, rank)
        for function in op_facts.function_references(node):
            function.name = self._reseeded_function(function.name, rank)

    def _reseeded_function(self, name: str, rank: int) -> str:
        """Returns the name of a copy with new seeds, or `name` if it needs none."""
        original = op_facts.function_definition(self._graph, name)
        if original is None:
            return name
        function = copy.deepcopy(original)
        shared = _nodes_before_shard(function.node_def)  # A one-shot iterator's whole pipeline.
        for node in list(function.node_def):
            own_rank = 0 if node.name in shared else rank
            if not node.op.startswith(seeds.SEEDED_DATASETS):
                self._reseed(node, own_rank)
            elif (shared or self._shuffles_apart) and own_rank and seeds.is_unseeded(node):
                seed = function.node_def.add(name=f"{node.name}/own_seed", op="Const")
                value = tf.make_tensor_proto(derive_seed(node.name, own_rank), tf.int64)
                seed.attr["value"].tensor.CopyFrom(value)
                seed.attr["dtype"].type = value.dtype
                node.input[_seed_input(node.op)] = f"{seed.name}:output:0"
        if function == original:
            return name
        function.signature.name = f"{name}_stream_{next(_copies)}"
        seeds.add_function(self._graph, function)
        return function.signature.name


def unshare_noisy_datasets(root: tf.Operation) -> None:
    """Copies a dataset with a random `map` for each further use, as in `zip((noisy, noisy))`."""
    visited: set[tf.Operation] = set()
    noisy = ancestry.fed_by(lambda op: bool(_random_nodes(op)), ancestry.ancestors([root]))
    # What a cache holds is the same for all who read it.
    noisy -= ancestry.fed_by(lambda op: op.type.startswith("CacheDataset"), noisy)

    def visit(op: tf.Operation) -> None:
        for index, tensor in enumerate(list(op.inputs)):
            source = tensor.op
            if source in noisy and tensor.dtype == tf.variant and "Dataset" in source.type:
                if source in visited:
                    source = graph_edits.copy_op(source)
                    graph_edits.replace_input(op, index, source.outputs[0])
                visited.add(source)
                visit(source)

    visit(root)


def _is_random(node: tf.compat.v1.NodeDef) -> bool:
    return "seed2" in node.attr and op_facts.is_stateful(node.op)


def _seeds_of(node: tf.compat.v1.NodeDef) -> tuple[int, int]:
    return node.attr["seed"].i, node.attr["seed2"].i


def _random_nodes(op: tf.Operation) -> list[tf.compat.v1.NodeDef]:
    """The op itself and those in its functions, as far as they draw or seed a dataset."""
    own = [op.node_def] if op_facts.is_stateful(op.type) else []
    inner = op_facts.nodes_in_functions(op)
    datasets = [node for node in inner if node.op.startswith(seeds.SEEDED_DATASETS)]
    found = [node for node in (*own, *inner) if _is_random(node)]
    return found + [node for node in datasets if seeds.is_unseeded(node)]


def _seed_input(op_type: str) -> int:
    return op_facts.input_names(op_type).index("seed2")


def _nodes_before_shard(nodes: Sequence[tf.compat.v1.NodeDef]) -> set[str]:
    by_name = {node.name: node for node in nodes}
    found: set[str] = set()
    pending = [node.name for node in nodes if node.op == _SHARD]
    while pending:
        name = pending.pop()
        if name in by_name and name not in found:
            found.add(name)
            pending += (source.lstrip("^").partition(":")[0] for source in by_name[name].input)
    return found
