"""Builds the ops of a plan, beside those of the plain graph, which stays as it is.

An op whose inputs are the plain graph's own is not copied.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_harness.compat.private import graph_building, graph_edits, op_facts
from estimator_harness.graphs import random_ops
from estimator_harness.parallel import containers, exchanges, segments
from estimator_harness.parallel.accumulation import Accumulation
from estimator_harness.parallel.exchanges import Exchanges, Term
from estimator_harness.parallel.flat_graph import BACK_EDGES, ENTERS, Node, Value
from estimator_harness.parallel.frames import Frames
from estimator_harness.parallel.layouts import Partial, Partition, Rows, ShapeOfSlice, Wanted
from estimator_harness.parallel.plan import Plan
from estimator_harness.parallel.sizes import ONE, Dims
from estimator_harness.parallel.slices import Dealing, Slices, kept_if
from estimator_harness.parallel.tasks import BATCH, Compute, Exchange, Task, Tasks, starts_round

_REDUCTIONS = {
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
}


class Rewrite:
    def __init__(
        self,
        plan: Plan,
        *,
        own_batch: Mapping[Value, tf.Tensor],
        batch_size: tf.Tensor | None,
        deal: Callable[[tf.Tensor], Dealing],
        index: tf.Tensor,
        exchanges: Exchanges,
        accumulation: Accumulation | None,
    ) -> None:
        """Prepares to build the ops of one slice.

        Args:
            own_batch: This worker's rows of the inputs, if it has not read the whole batch.
            batch_size: The value of `BATCH`.
            deal: Deals out a number of rows.
            index: This slice's number.
        """
        self.tasks = Tasks(plan)
        self._plan = plan
        self._graph = index.graph
        self._batch_size = batch_size
        self._deal = deal
        self._index = index
        self._exchanges = exchanges
        self._accumulation = accumulation
        self._frames = Frames()
        self._ops: dict[Task, tf.Operation] = {}
        self._outputs: dict[Task, Sequence[tf.Tensor]] = {}
        for value, tensor in own_batch.items():
            self._note(Compute(value.node, True), tensor.op, [tensor])
        self._converted: dict[tuple[Value, Wanted], tf.Tensor] = {}
        self._slices: dict[Any, Slices] = {}
        self._shapes: dict[tuple[Dims, tf.DType], tf.Tensor] = {}
        self._parallel_iterations: dict[bytes, int] = {}
        self._open_merges: list[tuple[tf.Operation, int, Value, Wanted]] = []

    def build(
        self,
        roots: Iterable[Task],
        *,
        compressed: Iterable[Task] = (),
        guard: tuple[tf.Tensor, Callable[[tf.Tensor], tf.Operation]] | None = None,
    ) -> None:
        """Builds what `roots` need, one round of exchanges at a time.

        Args:
            compressed: The exchanges that may travel as float16.
            guard: A term for the first round, and what checks its sum before the step goes on.
        """
        rounds = self.tasks.in_rounds(roots, self._outputs)
        for task in itertools.chain.from_iterable(rounds):
            if isinstance(task, Exchange):
                # The collective ops of a loop's iterations must not overtake each other.
                for loop in task.node.frame:
                    self._parallel_iterations.setdefault(loop, 1)
        with self._graph.name_scope("harness_split/"):
            for number, tasks in enumerate(rounds):
                first = [
                    task for task in tasks if isinstance(task, Exchange) and starts_round(task)
                ]
                if first:
                    self._exchange(first, set(compressed), guard if number == 1 else None)
                count = self._graph.version
                for task in tasks[len(first) :]:
                    if isinstance(task, Exchange):
                        self._exchange([task], set(), None)
                    else:
                        self._compute(task)
                self._frames.connect(self._graph.get_operations()[count:])
                while self._open_merges:
                    merge, index, value, wanted = self._open_merges.pop()
                    graph_edits.replace_input(merge, index, self.tensor(value, wanted))

    def op(self, node: Node) -> tf.Operation:
        return self._ops[self.tasks.for_node(node)]

    def tensor(self, value: Value, wanted: Wanted = None) -> tf.Tensor:
        """A value that has been built, whole or in another form."""
        task = self.tasks.for_value(value, wanted)
        tensor = self._outputs[task][0 if isinstance(task, Exchange) else value.index]
        if wanted is None or self.tasks.is_ready(value, wanted):
            return tensor
        if (value, wanted) not in self._converted:
            self._converted[value, wanted] = self._convert(value, tensor, wanted)
        return self._converted[value, wanted]

    def _convert(
        self, value: Value, whole: tf.Tensor, wanted: Rows | Partial | ShapeOfSlice
    ) -> tf.Tensor:
        if isinstance(wanted, Partial):
            return kept_if(tf.equal(self._index, 0), whole)
        if isinstance(wanted, ShapeOfSlice):
            return self._slices_of(wanted.rows.partition).shape_of_slice(whole, wanted)
        dims = self._plan.facts[value].dims
        partition = wanted.partition
        is_simple = wanted.outer == wanted.inner == ONE and bool(dims)
        is_simple = is_simple and dims is not None and dims[wanted.axis] == partition.rows
        return self._slices_of(partition).take(whole, wanted, has_one_per_row=is_simple)

    def _slices_of(self, partition: Partition) -> Slices:
        key = partition if partition.source else partition.rows
        if key not in self._slices:
            if partition.source:
                source = self.tensor(partition.source)
                total = segments.count(source) if partition.is_of_segments else tf.shape(source)[0]
            else:
                is_fixed = partition.rows != BATCH
                total = tf.constant(partition.rows.factor) if is_fixed else self._batch_size
            self._slices[key] = Slices(self._deal(total))
        return self._slices[key]

    def _compute(self, task: Compute) -> None:
        node = task.node
        decision = self.tasks.decision(task)
        controls = [self.op(control) for control in node.controls]
        if (dims := self.tasks.known_shape(node)) is not None:
            shape = self._shape(dims, node.outputs[0].tensor.dtype)
            if controls:
                with tf.control_dependencies(controls):
                    shape = tf.identity(shape)
            self._note(task, shape.op, [shape])
            return
        pairs = self.tasks.inputs(task)
        back_edges = [i for i, (value, _) in enumerate(pairs) if value.node.type in BACK_EDGES]
        ready = [None if i in back_edges else self.tensor(*pair) for i, pair in enumerate(pairs)]
        # Any other input stands in for a back edge, until `build` closes the loop.
        present = [tensor for tensor in ready if tensor is not None]
        inputs = [present[0] if tensor is None else tensor for tensor in ready]
        if dims := self.tasks.constant_shape(task):
            inputs.append(tf.constant([dim.factor for dim in dims], node.inputs[1].tensor.dtype))

        if self._is_unchanged(task, inputs, controls):
            op = node.op
        elif task.is_sliced and node.type in segments.OPS:
            assert decision.outputs[0].layout is not None
            dealing = self._slices_of(decision.outputs[0].layout.partition).dealing
            with tf.control_dependencies(controls):
                op = segments.on_slice(node, inputs, dealing).op
        elif task.is_sliced and node in self._plan.lookup_marks and len(inputs) == 2:
            # The plain graph divides a table's gradient among the workers; this one is its own.
            rows = decision.wanted[0]
            assert isinstance(rows, Rows)
            with tf.control_dependencies(controls):
                op = tf.identity(self._slices_of(rows.partition).counted(inputs[0])).op
        else:
            with tf.control_dependencies(controls):
                op = graph_building.copy_op(
                    node.op,
                    inputs,
                    name=f"{'slice' if task.is_sliced else 'whole'}/{node.op.name}",
                    attributes={**decision.attributes, **self._loop_attributes(node)},
                    original=node.origin,
                )
        self._open_merges += [(op, index, *pairs[index]) for index in back_edges]
        outputs = list(op.outputs)
        if shape := decision.gives_shape_of:
            outputs[0] = self._slices_of(shape.rows.partition).shape_of_whole(outputs[0], shape)
        layout = decision.outputs[0].layout if outputs else None
        if node.type == "Mean" and task.is_sliced and isinstance(layout, Partial):
            outputs[0] *= tf.cast(self._slices_of(layout.partition).share, outputs[0].dtype)
        self._note(task, op, outputs)

    def _is_unchanged(
        self, task: Compute, inputs: list[tf.Tensor], controls: list[tf.Operation]
    ) -> bool:
        node = task.node
        if task.is_sliced or node.frame or node.op.graph is not self._graph:
            return False
        # The batch's own ops have no inputs here.
        same_inputs = all(new is old for new, old in zip(inputs, node.op.inputs, strict=False))
        return same_inputs and (not controls or set(controls) == set(node.op.control_inputs))

    def _loop_attributes(self, node: Node) -> dict[str, tf.compat.v1.AttrValue]:
        if node.type not in ENTERS:
            return {}
        loop = node.frame[-1]
        turns = self._parallel_iterations.setdefault(loop, node.attribute("parallel_iterations"))
        return {
            "frame_name": tf.compat.v1.AttrValue(s=loop + b"/split"),
            "parallel_iterations": tf.compat.v1.AttrValue(i=turns),
        }

    def _shape(self, dims: Dims, dtype: tf.DType) -> tf.Tensor:
        if (dims, dtype) not in self._shapes:
            size: Any = self._batch_size
            sizes = [math.prod([size] * len(dim.unknowns), start=dim.factor) for dim in dims]
            self._shapes[dims, dtype] = tf.cast(tf.convert_to_tensor(sizes, tf.int32), dtype)
        return self._shapes[dims, dtype]

    def _note(self, task: Task, op: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
        self._ops[task] = op
        self._outputs[task] = outputs
        node = task.node
        accumulation = self._accumulation
        if accumulation is None:
            return
        has_rows = any(self._plan.facts[value].layout for value in node.outputs)
        is_input = node.is_from_batch and not (node.inputs or node.controls)
        if isinstance(task, Exchange) or is_input:
            accumulation.once.add(op)
        elif node.is_nested or containers.is_container_op(node):
            accumulation.in_each_turn.add(op)
        elif not task.is_sliced and _has_effects(node):
            accumulation.once.add(op)
        # This keeps the random masks of all slices from being in memory at once.
        elif node.type.startswith("Stateless") and has_rows:
            accumulation.in_each_turn.add(op)

    def _exchange(
        self,
        tasks: list[Exchange],
        compressed: set[Task],
        guard: tuple[tf.Tensor, Callable[[tf.Tensor], tf.Operation]] | None,
    ) -> None:
        terms: dict[Exchange, Term] = {}
        pieces: dict[Exchange, tf.Tensor] = {}
        for task in tasks:
            fact = self._plan.facts[task.value]
            assert fact.layout is not None
            own = self._outputs[Compute(task.node, True)][task.value.index]
            slices = self._slices_of(fact.layout.partition)
            if isinstance(fact.layout, Rows):
                pieces[task] = slices.to_send(own, fact.layout, len(fact.dims or ()))
            elif fact.layout.reduction == "Sum":
                terms[task] = Term(slices.counted(exchanges.widened(own)), task in compressed)
            else:
                pieces[task] = tf.expand_dims(own, 0)
        sums, joined = self._exchanges.run(
            [*terms.values(), *([Term(guard[0])] if guard else [])],
            list(pieces.values()),
            is_nested=tasks[0].node.is_nested,
        )
        with tf.control_dependencies([guard[1](sums.pop())] if guard else []):
            results = {
                task: tf.identity(tf.cast(total, task.value.tensor.dtype))
                for task, total in zip(terms, sums, strict=True)
            }
            joined = [tf.identity(piece) for piece in joined]
        for task, whole in zip(pieces, joined, strict=True):
            layout = self._plan.facts[task.value].layout
            dims = self._plan.facts[task.value].dims
            if isinstance(layout, Rows):
                slices = self._slices_of(layout.partition)
                results[task] = slices.from_sent(whole, layout, len(dims or ()))
            elif isinstance(layout, Partial):
                results[task] = _REDUCTIONS[layout.reduction](whole, 0)
        for task, result in results.items():
            self._note(task, result.op, [result])


def _has_effects(node: Node) -> bool:
    is_stateful = op_facts.is_stateful(node.type) or not op_facts.is_registered(node.type)
    return is_stateful or random_ops.is_random(node.type) or bool(op_facts.written_inputs(node.op))
