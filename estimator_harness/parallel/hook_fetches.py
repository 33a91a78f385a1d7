"""Gives hooks the whole values of what they fetch beside a step that runs on slices.

One worker's hook may ask for something that the others' don't, and all must compute their part.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import graph_edits
from estimator_harness.graphs import ancestry, copying
from estimator_harness.parallel.flat_graph import Node, Value
from estimator_harness.parallel.global_batch import Feeds
from estimator_harness.parallel.split_graph import Element, SplitGraph

# The number of a node, and of its output or -1, which are the same on all workers.
_Key = tuple[int, int]
# The fetches that are first asked for in one step make one chain of exchanges. A step can run this
# many chains.
_MAX_CHAINS = 4


class HookFetches:
    def __init__(self, graph: tf.Graph, split: SplitGraph, collective: Collective) -> None:
        self._graph = graph
        self._split = split
        self._collective = collective
        # For each part that has been built, the number of its chain.
        self._built: dict[_Key, int] = {}
        # For each element, the model's parts that it needs and the hook's own ops in between.
        self._needs: dict[Element, tuple[list[Value | Node], list[tf.Operation]]] = {}
        self._twins: dict[Element, Element] = {}

    def reserve(self) -> None:
        """Builds ops that never run, so that the engine prepares the session for later chains."""
        if self._collective.size > 1:
            for _ in range(_MAX_CHAINS):
                self._collective.all_reduce(tf.zeros([]))

    def agree(self, fetches: Any, feeds: Feeds) -> tuple[list[Element], dict[str, Element]] | None:
        """Returns what else this worker must fetch, and what stands for each of its fetches.

        It returns None if a hook feeds a tensor from the batch, which takes the plain graph.
        """
        elements = list(self._elements(fetches))
        parts = [part for element in elements for part in self._need(element)[0]]
        is_plain = any(self._is_from_batch(element) for element in self._elements(list(feeds)))
        unbuilt = [part for part in parts if _key(part) not in self._built]
        has_nested = any(_node(part).is_nested for part in unbuilt)
        is_plain |= has_nested or not self._split.can_add(unbuilt)
        everyone = self._collective.all_gather_object(
            "hooks' fetches", (is_plain, [*map(_key, parts)])
        )
        if any(wants_plain for wants_plain, _ in everyone):
            return None
        keys = sorted({key for _, keys in everyone for key in keys})
        chain = len(self._built)
        if len({self._built.get(key, chain) for key in keys}) > _MAX_CHAINS:
            return None
        new = [element for element in elements if element not in self._twins]
        if new or not self._built.keys() >= set(keys):
            with graph_edits.adding_ops(self._graph):
                self._split.add([self._part(key) for key in keys if key not in self._built])
                self._built = dict.fromkeys(keys, chain) | self._built
                self._twins.update((element, self._twin(element)) for element in new)
        others = [self._split.twin(self._part(key)) for key in keys]
        twins = {old.name: self._twins[old] for old in elements if self._twins[old] is not old}
        return [ancestry.op_of(other) for other in others], twins

    def _elements(self, structure: Any) -> Iterator[Element]:
        for fetch in tf.nest.flatten(structure, expand_composites=True):
            with contextlib.suppress(KeyError, TypeError, ValueError):  # The session will say why.
                yield self._graph.as_graph_element(fetch)

    def _is_from_batch(self, element: Element) -> bool:
        is_known = ancestry.op_of(element) in self._split.flat
        return is_known and _node(self._split.part(element)).is_from_batch

    def _need(self, element: Element) -> tuple[list[Value | Node], list[tf.Operation]]:
        if element not in self._needs:
            own = copying.needed_ops([ancestry.op_of(element)], self._split.flat.__contains__)
            tensors, controls = copying.inputs_of(own)
            candidates = [*tensors, *controls] if own else [element]
            sources = list(filter(self._is_from_batch, candidates))
            changed = ancestry.descendants(map(ancestry.op_of, sources), own)
            parts = [self._split.part(source) for source in sources]
            self._needs[element] = parts, [op for op in own if op in changed]
        return self._needs[element]

    def _twin(self, element: Element) -> Element:
        def twin(source: Element) -> Element:
            if self._is_from_batch(source):
                return self._split.twin(self._split.part(source))
            return source

        own = self._need(element)[1]
        if not own:
            return twin(element)
        with tf.control_dependencies([twin(control) for control in copying.inputs_of(own)[1]]):
            return copying.copy_ops(own, [element], twin, name="harness_hook")[0]

    def _part(self, key: _Key) -> Value | Node:
        number, index = key
        node = self._split.flat.nodes[number]
        return node if index < 0 else node.outputs[index]


def _node(part: Value | Node) -> Node:
    return part.node if isinstance(part, Value) else part


def _key(part: Value | Node) -> _Key:
    return _node(part).number, part.index if isinstance(part, Value) else -1
