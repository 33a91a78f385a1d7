"""Decides for each op of the plain graph whether it runs on slices, and how its tensors lie.

An op runs on slices only if a rule says that it treats rows apart. Any other gets whole inputs.
Cutting its result again is always correct, so where to do that is only a guess at what pays.
"""

import collections
import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from estimator_harness.parallel import containers, cutting, joining_facts, segments, shape_values
from estimator_harness.parallel.facts import Decision, Fact, NoRule, OpView, static_dims
from estimator_harness.parallel.flat_graph import (
    BACK_EDGES,
    MERGES,
    SWITCHES,
    FlatGraph,
    Node,
    Value,
)
from estimator_harness.parallel.layouts import Partial, Partition, Rows, ShapeOfSlice
from estimator_harness.parallel.rules import RULES
from estimator_harness.parallel.sizes import ONE, Dims, Size, product
from estimator_harness.parallel.table_lookups import Lookup

_COSTLY = ("MatMul", "Einsum", "Conv", "Depthwise", "BlockLSTM", "LSTMBlock", "GRUBlock", "Cudnn")
_VARIABLES = ("VariableV2", "Variable", "VarHandleOp", "ReadVariableOp")
_RELAYS = ("Identity", "Enter", "Exit", "Switch", "NextIteration")
_LINEAR = ("Reshape", "Transpose", "Neg", "Cast", "ExpandDims", "Squeeze")
_SUMS = ("Add", "AddV2", "AddN")
# What a loop holds is known after a few passes over it.
_MAX_PASSES = 20


class CannotSplit(Exception):
    """The step can't run on slices. The message is the cause."""


def is_costly(node: Node) -> bool:
    return node.type.removeprefix("Batch").startswith(_COSTLY)


class Plan:
    def __init__(
        self,
        graph: FlatGraph,
        batch: Mapping[Value, Fact],
        loss: Value,
        lookups: list[Lookup],
        *,
        cuts_lookups: bool,
    ) -> None:
        """`batch` says where the rows of the model's inputs are."""
        self.facts: dict[Value, Fact] = dict(batch)
        self.decisions = {
            value.node: Decision((), (fact,), is_sliced=not fact.is_light)
            for value, fact in batch.items()
        }
        self._batch = set(self.decisions)
        self._containers = containers.Containers()
        self._row_lengths: dict[Size, Rows] = {}
        self._fixed_lengths: dict[Size, Rows] = {}
        self._forward = _data_ancestors([loss.node])
        costly = [node for node in graph.nodes if is_costly(node) or node.frame]
        self._before_costly = _data_ancestors(costly)
        self._of_update: set[Node] = set()
        self._uses = collections.Counter(value for node in graph.nodes for value in node.inputs)
        self._entering: dict[Node, list[Fact]] = {}
        self._seen: dict[Node, list[Fact | None]] = {}
        self._cuts_lookups = cuts_lookups
        self._find_lookups(graph, lookups)
        for fact in batch.values():
            self._note_length(fact)
        if all(self._pass(graph.nodes) for _ in range(_MAX_PASSES)):
            raise CannotSplit("the rows in one of the model's loops could not be followed")
        self._convert_before_loops(graph.nodes)

    def _find_lookups(self, graph: FlatGraph, lookups: list[Lookup]) -> None:
        # For each op that marks a lookup, the keys of that lookup.
        self._keys_of: dict[Node, Value] = {}
        self._vectors: set[Node] = set()
        for lookup in (lookup for lookup in lookups if lookup.keys in graph):
            marks = [op for op in (lookup.keys, lookup.vectors, *lookup.gradients) if op in graph]
            keys = graph.node(lookup.keys).inputs[0]
            self._keys_of.update(dict.fromkeys(map(graph.node, marks), keys))
            self._vectors.update(graph.node(op) for op in marks if op is lookup.vectors)
        self.lookup_marks = self._keys_of.keys() - self._vectors
        # These hold other values on each worker, so they are neither cut nor joined.
        self._private = set(self.lookup_marks)
        if lookups:
            for node in graph.nodes:
                has_private_input = any(value.node in self._private for value in node.inputs)
                if has_private_input and node not in self._vectors:
                    self._private.add(node)

    def _pass(self, nodes: list[Node]) -> bool:
        """Returns whether another pass is needed."""
        has_changed = has_cycles = False
        for node in nodes:
            inputs = [self.facts.get(value) for value in node.inputs]
            is_cyclic = node.type in MERGES or containers.is_container_op(node)
            has_cycles |= is_cyclic
            if node in self._batch or (self._seen.get(node) == inputs and not is_cyclic):
                continue
            self._seen[node] = inputs
            decision = self._decide(node)
            if decision != self.decisions.get(node):
                has_changed = True
                self.decisions[node] = decision
                self.facts.update(zip(node.outputs, decision.outputs, strict=True))
                for fact in decision.outputs:
                    self._note_length(fact)
        return has_changed and has_cycles

    def _note_length(self, fact: Fact) -> None:
        rows = fact.layout
        if isinstance(rows, Rows) and fact.dims:
            length = fact.dims[rows.axis]
            if not length.unknowns:
                self._fixed_lengths.setdefault(length, rows)
            elif length.divided_by(rows.partition.rows):
                self._row_lengths.setdefault(length, rows)

    def _decide(self, node: Node) -> Decision:
        if node.type in MERGES:
            return self._merge(node)
        op = OpView(node, self.facts, self._row_lengths)
        if node in self._keys_of:
            return self._lookup_mark(op)
        if containers.is_container_op(node) and (decision := self._containers.decide(op)):
            return decision
        stays_whole = node in self._private or self._is_of_update(op)
        if node.type in _RELAYS and not (stays_whole and op.inputs[0].layout):
            return self._relay(op)
        for fact in op.inputs:
            if fact.container:
                fact.container.keep_whole()
        whole = None
        if node.is_from_batch and not stays_whole:
            try:
                decision = self._by_rule(op)
            except NoRule:
                pass
            else:
                if decision.is_sliced and (weighed := self._weighed(op, decision)):
                    return weighed
                whole = [output.dims for output in decision.outputs]
        return self._on_whole_tensors(op, whole)

    def _is_of_update(self, op: OpView) -> bool:
        """Whether it comes after the gradients' norm, or some other total of theirs.

        It then takes sparse gradients whole, which travel with the dense ones, and not later.
        """
        node = op.node
        if node in self._forward or node in self._before_costly:
            return False
        if node.type in (*_LINEAR, "Identity") and isinstance(op.inputs[0].layout, Partial):
            return False  # It needs no exchange yet, and nothing may ever need its value.
        for value, fact in zip(node.inputs, op.inputs, strict=True):
            is_total = isinstance(fact.layout, Partial) and value.node not in self._forward
            is_total = is_total and fact.dims is not None and product(fact.dims) == ONE
            if is_total or value.node in self._of_update:
                self._of_update.add(node)
        return node in self._of_update

    def _by_rule(self, op: OpView) -> Decision:
        if decision := self._on_partials(op):
            return decision
        if op.type in ("Shape", "Rank"):
            return self._shape(op)
        if op.type == "Reshape":
            return cutting.reshape(op)
        if op.type in segments.OPS:
            return segments.decide(op)
        if op.type not in RULES:
            raise NoRule
        return cutting.by_signature(op, RULES[op.type](op))

    def _weighed(self, op: OpView, decision: Decision) -> Decision | None:
        """Returns the decision, or None if whole tensors cost less than a later exchange."""
        cut = (
            fact
            for fact, wanted in zip(op.inputs, decision.wanted, strict=True)
            if fact.layout and isinstance(wanted, Rows | Partial)
        )
        # A second copy of an op that reads a variable could run after the update.
        is_light = not (is_costly(op.node) or any(map(_is_variable, op.node.inputs)))
        is_light = is_light and all(fact.is_light for fact in (*cut, *decision.outputs))
        if is_light and any(isinstance(output.layout, Partial) for output in decision.outputs):
            return None
        outputs = (
            dataclasses.replace(output, is_light=is_light or not output.layout)
            for output in decision.outputs
        )
        return dataclasses.replace(decision, outputs=tuple(outputs))

    def _on_whole_tensors(self, op: OpView, dims: list[Dims | None] | None = None) -> Decision:
        node = op.node
        outputs = []
        for value in node.outputs:
            array = shape_values.evaluate(op, value.index)
            if array is not None:
                elements = tuple(
                    size or Size.unknown(f"{value.name}#{place}")
                    for place, size in enumerate(array.flat)
                )
                outputs.append(Fact(tuple(map(Size, array.shape)), elements=elements))
                continue
            spelled_out = None if value.index else shape_values.result_dims(op)
            fact = Fact(static_dims(value, dims[value.index] if dims else spelled_out))
            outputs.append(dataclasses.replace(fact, layout=self._guess(op, value, fact)))
        return Decision((None,) * len(node.inputs), tuple(outputs))

    def _guess(self, op: OpView, value: Value, fact: Fact) -> Rows | None:
        """Where to cut a whole tensor, if at all."""
        node = op.node
        dtype = value.tensor.dtype
        is_data = dtype not in (tf.variant, tf.resource) and dtype == dtype.base_dtype
        if not (fact.dims and is_data and node.is_from_batch):
            return None
        if node in self._private or node in self._of_update:
            return None
        for axis, length in enumerate(fact.dims):
            if rows := self._row_lengths.get(length):
                return rows.on_axis(axis)
        length = fact.dims[0]
        has_rows = any(isinstance(given.layout, Rows) or given.dims is None for given in op.inputs)
        if length in self._fixed_lengths and (has_rows or node in self._forward):
            return self._fixed_lengths[length].on_axis(0)
        # Distinct values are few, and are needed whole.
        is_distinct = node.type.startswith("Unique")
        if length.unknowns and has_rows and node in self._forward:
            return None if node.is_nested or is_distinct else Rows(0, Partition(length, value))
        return None

    def _shape(self, op: OpView) -> Decision:
        fact = op.inputs[0]
        (source,) = op.node.inputs
        is_cheap = fact.is_light and not (
            self.decisions[source.node].is_sliced and source.tensor.dtype.is_floating
        )
        if fact.layout is None or is_cheap:
            raise NoRule
        rows = op.rows(0) if op.type == "Shape" else None
        return Decision(
            (fact.layout,),
            self._on_whole_tensors(op).outputs,
            is_sliced=True,
            gives_shape_of=ShapeOfSlice(rows, op.rank(0)) if rows else None,
        )

    def _on_partials(self, op: OpView) -> Decision | None:
        """Puts an exchange off for as long as that makes it no larger, so that fewer are needed."""
        node = op.node
        if node.type not in (*_LINEAR, *_SUMS):
            return None
        given = node.inputs[0].tensor.dtype
        dtype = node.outputs[0].tensor.dtype
        if not (dtype.is_floating or (given.is_integer and dtype == tf.int64)):  # It may round.
            return None
        terms = node.inputs if node.type in _SUMS else node.inputs[:1]
        layouts = {self.facts[term].layout for term in terms}
        if node.frame:  # As where a loop starts to add up a gradient.
            layouts.discard(None)
        elif any(self._uses[term] > 1 for term in terms):
            return None
        layout = layouts.pop() if len(layouts) == 1 else None
        if not isinstance(layout, Partial) or layout.reduction != "Sum":
            return None
        wanted = tuple(layout if index < len(terms) else None for index in range(len(node.inputs)))
        dims = static_dims(node.outputs[0], shape_values.result_dims(op))
        return Decision(wanted, (Fact(dims, layout),), is_sliced=True)

    def _relay(self, op: OpView) -> Decision:
        node = op.node
        fact = op.inputs[0]
        is_of_loop = node.type in ("Exit", "NextIteration") or (
            node.type == "Switch" and node.inputs[1].node.type == "LoopCond"
        )
        is_last_use = node.type == "Identity" and (node.frame or self._uses[node.inputs[0]] == 1)
        if isinstance(fact.layout, Partial) and not (is_of_loop or is_last_use):
            fact = Fact(fact.dims)
        wanted = (fact.layout, None) if node.type in SWITCHES else (fact.layout,)
        outputs = [
            dataclasses.replace(fact, dims=static_dims(value, fact.dims)) for value in node.outputs
        ]
        return Decision(wanted, tuple(outputs), is_sliced=fact.layout is not None)

    def _merge(self, node: Node) -> Decision:
        entering = [self.facts[value] for value in node.inputs if value.node.type not in BACK_EDGES]
        # What came round the loop is out of date if it started from something else.
        is_current = self._entering.get(node) == entering
        self._entering[node] = entering
        facts = [self.facts[value] for value in node.inputs] if is_current else entering
        if not is_current and len(entering) < len(node.inputs):
            self.decisions.pop(node, None)  # So that there is another pass.
        value, index = node.outputs
        fact = joining_facts.join(facts, value.name)
        fact = dataclasses.replace(fact, dims=static_dims(value, fact.dims))
        wanted = (fact.layout,) * len(node.inputs)
        return Decision(wanted, (fact, Fact(static_dims(index))), fact.layout is not None)

    def _convert_before_loops(self, nodes: list[Node]) -> None:
        """Converts ahead of a loop, since nothing may come between its Merge and the inputs."""
        for merge in nodes:
            sources = (value.node.type for value in merge.inputs)
            if merge.type in MERGES and any(source in BACK_EDGES for source in sources):
                fact = self.facts[merge.outputs[0]]
                for value in merge.inputs:
                    self.facts[value] = fact
                    is_sliced = fact.layout is not None
                    self.decisions[value.node] = Decision((fact.layout,), (fact,), is_sliced)

    def _lookup_mark(self, op: OpView) -> Decision:
        node = op.node
        keys = self.facts[self._keys_of[node]]
        rows = keys.layout if self._cuts_lookups and isinstance(keys.layout, Rows) else None
        if node in self._vectors:
            dims = static_dims(node.outputs[0], [keys.dims[0] if keys.dims else None, None])
            whole = (None,) * len(node.inputs)
            if rows is None:
                layout = keys.layout if isinstance(keys.layout, Rows) else None
                return Decision(whole, (Fact(dims, layout),))
            return Decision(whole, (Fact(dims, rows, is_light=False),), is_sliced=True)
        wanted = (rows, None)[: len(node.inputs)]
        return Decision(wanted, (Fact(static_dims(node.outputs[0])),), is_sliced=rows is not None)


def _is_variable(value: Value) -> bool:
    return value.behind("Identity", "Enter", "Switch", "Cast").node.type in _VARIABLES


def _data_ancestors(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    pending = list(nodes)
    while pending:
        fresh = {value.node for value in pending.pop().inputs} - found
        found |= fresh
        pending += fresh
    return found
