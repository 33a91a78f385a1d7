"""Chooses the fusions for one set of fetches, and groups those that can run as one op."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from estimator_harness.graphs import ancestry
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.kernels import lookups, updates
from estimator_harness.kernels.fusion import VARIABLES, Fusion, Match, NoMatch
from estimator_harness.kernels.values import Values

Element: TypeAlias = tf.Tensor | tf.Operation
Node: TypeAlias = tf.Operation | Fusion

_PATTERNS = {**lookups.PATTERNS, **updates.PATTERNS}
_ON_ROWS = {"ResourceGather", *(name for name in updates.PATTERNS if "Assign" not in name)}
# How each op of TensorFlow 1's control flow changes the depth of branches and loops.
_NESTING = {"Switch": 1, "Enter": 1, "Merge": -1, "Exit": -2}
# A smaller group is not worth a thread of its own.
_MEMBERS_PER_THREAD = 8
_MAX_LOOP_DEPTH = 8
_MIN_USES = 12
_MIN_VALUES = 2**14


class NoPlan(Exception):
    """The session runs the graph as it is."""


class _Conflict(Exception):
    """Something else needs an op that the fusion in `args` would have replaced."""


@dataclasses.dataclass(frozen=True)
class Plan:
    # Each becomes one op.
    groups: list[list[Fusion]]
    # The fusion, and the number of its output, that replaces the tensor of each name.
    outputs: dict[str, tuple[Fusion, int]]
    # The fusion that does the work of each op that must not run.
    owners: dict[tf.Operation, Fusion]
    # The other ops that depend on a fusion.
    affected: list[tf.Operation]
    # Of the rest, those that read an iterator or depend on one that does.
    after_readers: list[tf.Operation]


def is_worthwhile(ops: Iterable[tf.Operation]) -> bool:
    """Not for a few tiny tables, which gain less than a second version of the graph costs."""
    tables = [op.inputs[0].op for op in ops if op.type in _ON_ROWS]
    shapes = (table.get_attr("shape") for table in tables if table.type in VARIABLES)
    size = sum(tf.TensorShape(shape).num_elements() or 0 for shape in shapes)
    return len(tables) >= _MIN_USES or size >= _MIN_VALUES


def make(fetches: Sequence[Element], fed: Collection[str], threads: int) -> Plan:
    """`fed` are the names of the tensors that the session is fed."""
    values = Values(fed)
    ops: dict[Any, list[Any]] = _Graph([], fed, values).walk(fetches)
    if not any(op.type in _ON_ROWS for op in ops):
        raise NoPlan
    candidates = sorted(_candidates(ops, fed), key=lambda fusion: -len(fusion.covered))
    while True:
        graph = _Graph(candidates, fed, values)
        try:
            parents = graph.walk(fetches)
            break
        except _Conflict as conflict:
            candidates.remove(conflict.args[0])
    fusions = [node for node in parents if isinstance(node, Fusion)]
    # A lookup or two is as quick on TensorFlow's kernel.
    if len(fusions) < 4 and all(fusion.outputs for fusion in fusions):
        raise NoPlan
    levels, affected = _levels(parents)
    groups = list(_groups(fusions, levels, threads))
    readers = [op for op in ops if op.type == "IteratorGetNext"]
    reached = ancestry.descendants(readers, ops).difference(affected)
    after_readers = [node for node in parents if node in reached]
    return Plan(groups, graph.outputs, graph.owners, affected, after_readers)


def _candidates(ops: dict[Any, list[Any]], fed: Collection[str]) -> Iterator[Fusion]:
    depths: dict[tf.Operation, int] = {}
    for op, parents in ops.items():
        change = _NESTING.get(op.type.removeprefix("Ref"), 0)
        change = 0 if change and _closes_loop(op) else change
        depths[op] = max(0, change + max((depths.get(p, 0) for p in parents), default=0))
    for op, depth in depths.items():
        # In a branch or a loop, an op does not run just once for each time that the others do.
        if op.type in _PATTERNS and not depth:
            with contextlib.suppress(NoMatch):
                yield _PATTERNS[op.type](Match(op, ops, fed))


def _closes_loop(op: tf.Operation) -> bool:
    return any(_is_next_iteration(tensor.op) for tensor in op.inputs)


def _is_next_iteration(node: Node) -> bool:
    return isinstance(node, tf.Operation) and node.type.endswith("NextIteration")


class _Graph:
    """The graph with fusions in place of their ops. Of two that overlap, it takes the first."""

    def __init__(self, candidates: Iterable[Fusion], fed: Collection[str], values: Values) -> None:
        self._fed = fed
        self.outputs: dict[str, tuple[Fusion, int]] = {}
        self.owners: dict[tf.Operation, Fusion] = {}
        alike: dict[Hashable, Fusion] = {}
        for fusion in candidates:
            exclusive = fusion.exclusive_ops
            names = {t.name: n for n, t in enumerate(fusion.outputs) if t is not None}
            if any(op in self.owners for op in exclusive) or self.outputs.keys() & names:
                continue
            if fusion.kernel in lookups.ON_IDS and not fusion.control_inputs:
                key = (
                    values.first(given).name if isinstance(given, tf.Tensor) else repr(given)
                    for given in fusion.arguments
                )
                fusion = alike.setdefault((fusion.kernel, *key), fusion)
            self.owners.update(dict.fromkeys(exclusive, fusion))
            self.outputs.update({name: (fusion, number) for name, number in names.items()})

    def walk(self, fetches: Sequence[Element]) -> dict[Node, list[Node]]:
        """Returns the parents of each node that runs. A node comes after them, except in a loop."""
        found: dict[Node, list[Node]] = {}
        open_nodes: dict[Node, list[Node]] = {}
        later = self._sources(fetches)
        while later:
            stack = [later.pop()]
            while stack:
                node = stack[-1]
                if node in found or node in open_nodes:
                    stack.pop()
                    found.setdefault(node, open_nodes.pop(node, []))
                    continue
                open_nodes[node] = self._parents(node)
                for parent in open_nodes[node]:
                    if _is_next_iteration(parent):
                        later.append(parent)
                    elif parent in open_nodes:  # An op runs between two that a fusion covers.
                        raise NoPlan
                    elif parent not in found:
                        stack.append(parent)
        return found

    def _parents(self, node: Node) -> list[Node]:
        tensors = [given for given in node.inputs if isinstance(given, tf.Tensor)]
        return self._sources([*tensors, *node.control_inputs])

    def _sources(self, elements: Iterable[Element]) -> list[Node]:
        nodes: list[Node] = []
        for element in elements:
            if isinstance(element, tf.Operation):
                nodes.append(self.owners.get(element, element))
            elif element.name in self._fed:
                continue
            elif element.name in self.outputs:
                nodes.append(self.outputs[element.name][0])
            elif element.op in self.owners:
                raise _Conflict(self.owners[element.op])
            else:
                nodes.append(element.op)
        return list(dict.fromkeys(nodes))


def _levels(parents: dict[Node, list[Node]]) -> tuple[dict[Node, int], list[tf.Operation]]:
    """Returns the most fusions and collectives on any path to each node, and the affected ops.

    Fusions of one level don't depend on each other, so joining them makes no cycle. Nor can it make
    two workers wait for each other's collectives in opposite orders.
    """
    levels: dict[Node, int] = {}
    affected: dict[Node, None] = {}
    raising = {node for node in parents if isinstance(node, Fusion) or is_collective_op(node.name)}
    has_loops = any(map(_is_next_iteration, parents))
    for _ in range(_MAX_LOOP_DEPTH):  # A loop's ops come out of order, and take further passes.
        before = levels.copy(), len(affected)
        for node, own in parents.items():
            highest = max((levels.get(parent, 0) for parent in own), default=0)
            levels[node] = highest + (node in raising)
            if isinstance(node, Fusion) or not affected.keys().isdisjoint(own):
                affected[node] = None
        if not has_loops or (levels, len(affected)) == before:
            return levels, [node for node in affected if not isinstance(node, Fusion)]
    raise NoPlan  # There is a collective in a loop.


def _groups(
    fusions: Sequence[Fusion], levels: dict[Node, int], threads: int
) -> Iterator[list[Fusion]]:
    alike: dict[Hashable, list[list[Fusion]]] = collections.defaultdict(list)
    for fusion in fusions:
        dtypes = (tf.as_dtype(given.dtype) for given in fusion.inputs)
        groups = alike[levels[fusion], fusion.kernel, fusion.option, tuple(dtypes)]
        # An op locks each of its variables, and so must not have one twice.
        own = _names(fusion)
        group = next((g for g in groups if all(own.isdisjoint(_names(m)) for m in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(fusion)
    for groups in alike.values():
        for group in groups:
            count = max(1, min(threads, len(group) // _MEMBERS_PER_THREAD))
            yield from (group[start::count] for start in range(count))


def _names(fusion: Fusion) -> set[bytes | str]:
    return {handle.op.get_attr("shared_name") or handle.name for handle in fusion.variables}
