"""The graph that computes a step on slices, with a twin for each part of the plain graph."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private.errors import OWN_CHECK
from estimator_harness.graphs import ancestry, provenance
from estimator_harness.parallel import table_lookups
from estimator_harness.parallel.accumulation import Accumulation
from estimator_harness.parallel.exchanges import Exchanges
from estimator_harness.parallel.facts import Fact, static_dims
from estimator_harness.parallel.fields import Dense, Sparse
from estimator_harness.parallel.flat_graph import FlatGraph, Node, Value
from estimator_harness.parallel.global_batch import DIFFERENT_BATCHES, GlobalBatch
from estimator_harness.parallel.layouts import Partial, Partition, Rows
from estimator_harness.parallel.plan import Plan, is_costly
from estimator_harness.parallel.rewrite import Rewrite
from estimator_harness.parallel.slices import Dealing
from estimator_harness.parallel.tasks import BATCH, Compute, Exchange, Task, Tasks

Element: TypeAlias = tf.Tensor | tf.Operation
# Each step compares this many of a batch's tensors, and of their rows, among the workers.
_SAMPLED_TENSORS = 3
_SAMPLED_ROWS = 4


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A plan, and what it would do in a step."""

    plan: Plan
    # The axis of the inputs that have more than one, which is 1 for time-major ones.
    axis: int
    rounds: list[list[Task]]

    @property
    def tasks(self) -> list[Task]:
        return [task for tasks in self.rounds for task in tasks]

    @property
    def exchanges(self) -> list[Exchange]:
        return [task for task in self.tasks if isinstance(task, Exchange)]

    @property
    def split_share(self) -> float:
        """The share of the products and convolutions, which stand for the work, that is split."""
        costly = [
            task.is_sliced
            for task in self.tasks
            if isinstance(task, Compute) and task.node.is_from_batch and is_costly(task.node)
        ]
        return sum(costly) / len(costly) if costly else float(bool(self.exchanges))

    @property
    def obstacle(self) -> str:
        """Names the first op that takes rows and gives none, in a clause."""
        facts = self.plan.facts
        whole = (task for task in self.tasks if isinstance(task, Compute) and not task.is_sliced)
        for node in sorted((task.node for task in whole), key=lambda node: node.number):
            takes_rows = any(isinstance(facts[value].layout, Rows) for value in node.inputs)
            is_shape = node.type in ("Shape", "Rank")
            if takes_rows and not (is_shape or any(facts[value].layout for value in node.outputs)):
                return f"{provenance.user_line(node.origin)} needs all rows at once"
        return "the model takes no batch of known rank from its input_fn"


class SplitGraph:
    def __init__(
        self, batch: GlobalBatch, model_ops: Sequence[tf.Operation], step: Sequence[Element]
    ) -> None:
        """Prepares to plan, and builds no ops. `step` has the loss, and then all else that runs."""
        self._batch = batch
        self._step = step
        inputs = [tensor for tensors in batch.tensors for tensor in tensors]
        used = ancestry.descendants((tensor.op for tensor in inputs), model_ops)
        roots = [*(op for op in model_ops if op in used), *map(ancestry.op_of, step)]
        self.flat = FlatGraph(inputs, roots)

    def propose(self, *, accumulates: bool) -> Proposal:
        best = self._propose(0, accumulates)
        if best.split_share < 0.5 and not self._batch.needs_feeding:
            time_major = self._propose(1, accumulates)
            return max(best, time_major, key=lambda proposal: proposal.split_share)
        return best

    def _propose(self, axis: int, accumulates: bool) -> Proposal:
        graph = self._step[0].graph
        plan = Plan(
            self.flat,
            self._batch_facts(axis),
            self.flat.value(self._step[0]),
            table_lookups.in_graph(graph),
            cuts_lookups=not accumulates,
        )
        tasks = Tasks(plan)
        roots = (self._task(tasks, element) for element in self._step)
        return Proposal(plan, axis, tasks.in_rounds(roots))

    def _batch_facts(self, wanted_axis: int) -> dict[Value, Fact]:
        facts = {}
        for field, tensors in zip(self._batch.fields, self._batch.tensors, strict=True):
            values = [self.flat.value(tensor) for tensor in tensors]
            facts.update({value: Fact(static_dims(value)) for value in values})
            dims = facts[values[0]].dims
            if isinstance(field, Dense) and dims:
                axis = field.axis or min(wanted_axis, len(dims) - 1)
                length = BATCH if dims[axis].unknowns else dims[axis]
                if length.number is None or length.factor > 1:
                    facts[values[0]] = Fact(
                        (*dims[:axis], length, *dims[axis + 1 :]),
                        Rows(axis, Partition(length)),
                        is_light=not self._batch.runs_on_own_rows,
                    )
                continue
            # The entries of a sparse or a ragged tensor are rows of their own.
            for value in values[: 2 if isinstance(field, Sparse) else 1]:
                if (own := facts[value].dims) and own[0].unknowns:
                    facts[value] = Fact(own, Rows(0, Partition(own[0], value)))
        return facts

    def _task(self, tasks: Tasks, element: Element) -> Task:
        if isinstance(element, tf.Operation):
            return tasks.for_node(self.flat.node(element))
        return tasks.for_value(self.flat.value(element))

    def build(
        self, proposal: Proposal, collective: Collective, *, accumulate_steps: int, compress: bool
    ) -> None:
        self._proposal = proposal
        self._collective = collective
        self._slices = collective.size * accumulate_steps
        accumulation = None
        with self._step[0].graph.name_scope("harness_split/"):
            if accumulate_steps > 1:
                accumulation = Accumulation(collective.rank, accumulate_steps)
            self._index = accumulation.index if accumulation else tf.constant(collective.rank)
            self._exchanges = Exchanges(collective, accumulation)
            own_batch, size = self._measure_batch()
            guard = self._guard() if self._batch.are_copies else None
        self._rewrite = Rewrite(
            proposal.plan,
            own_batch=own_batch,
            batch_size=size,
            deal=self._deal,
            index=self._index,
            exchanges=self._exchanges,
            accumulation=accumulation,
        )
        compressed = [task for task in proposal.rounds[-1] if compress and self._is_gradient(task)]
        roots = [self._task(self._rewrite.tasks, element) for element in self._step]
        self._rewrite.build(roots, compressed=compressed, guard=guard)
        if accumulation:
            twins = [self.twin(self.part(element)) for element in self._step]
            accumulation.hold_back_updates(twins)
        self._end_of_step = self._exchanges.branch_off()
        self._totals = accumulation.totals if accumulation else []
        self._totals_of_step = len(self._totals)

    def _is_gradient(self, task: Task) -> bool:
        if not isinstance(task, Exchange):
            return False
        fact = self._proposal.plan.facts[task.value]
        is_float = task.value.tensor.dtype.is_floating
        return is_float and isinstance(fact.layout, Partial) and fact.dims != ()

    def _measure_batch(self) -> tuple[dict[Value, tf.Tensor], tf.Tensor | None]:
        """This worker's own rows, if it keeps them, and the batch's size if it varies."""
        facts = self._proposal.plan.facts
        self._as_read: Dealing | None = None
        own = {}
        lengths = []
        for field, (tensor, *_) in zip(self._batch.fields, self._batch.tensors, strict=True):
            value = self.flat.value(tensor)
            if self._batch.runs_on_own_rows:
                own[value] = tensor = tf.identity(field.tensors[0])
            rows = facts[value].layout
            if isinstance(rows, Rows) and rows.partition.rows == BATCH:
                lengths.append(tf.shape(tensor)[rows.axis])
        size = _common_length(lengths) if lengths else None
        if not own:
            return own, size
        workers = self._collective
        if size is None:
            counts = tf.constant([next(iter(own.values())).shape[0]] * workers.size)
        else:
            counts = tf.reshape(self._exchanges.all_gather_now(size[None]), [workers.size])
        self._as_read = Dealing.as_read(counts, workers.rank, workers.size)
        return own, self._as_read.total

    def _deal(self, total: tf.Tensor) -> Dealing:
        if self._as_read and total is self._as_read.total:
            return self._as_read
        even = Dealing.evenly(total, self._index, self._slices)
        return even.unless_as_long_as(self._as_read) if self._as_read else even

    def _guard(self) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Operation]]:
        """Returns a fingerprint of a few rows, and a check of its sum over the slices."""
        # A sparse field has its indices first, and then its values.
        values = [tensors[1 if len(tensors) == 3 else 0] for tensors in self._batch.tensors]
        values = [value for value in values if value.shape.rank]
        values.sort(key=lambda value: -(value.shape[1:].num_elements() or 1))
        prints = [
            tf.fingerprint(tf.reshape(value[:_SAMPLED_ROWS], [1, -1]))
            for value in values[:_SAMPLED_TENSORS]
        ]
        own = tf.cast(tf.concat(prints or [[0]], 0), tf.float32)

        def check(total: tf.Tensor) -> tf.Operation:
            is_same = tf.reduce_all(tf.equal(total, own * self._slices))
            message = tf.constant(DIFFERENT_BATCHES.rstrip("."))
            return tf.raw_ops.Assert(condition=is_same, data=[message], name=OWN_CHECK)

        return own, check

    def can_add(self, parts: Iterable[Value | Node]) -> bool:
        """False if the loop over a worker's slices would have to end inside a branch."""
        if self._slices == self._collective.size:
            return True
        rounds = self._rewrite.tasks.in_rounds(self._tasks_for(parts))
        return not any(
            isinstance(task, Exchange) and task.node.is_nested for tasks in rounds for task in tasks
        )

    def _tasks_for(self, parts: Iterable[Value | Node]) -> list[Task]:
        tasks = self._rewrite.tasks
        return [
            tasks.for_node(part) if isinstance(part, Node) else tasks.for_value(part)
            for part in parts
        ]

    def add(self, parts: Iterable[Value | Node]) -> None:
        """Builds more than a step needs. All workers must ask for the same, in the same order."""
        self._exchanges.branch_off(self._end_of_step)
        self._rewrite.build(self._tasks_for(parts))

    def to_compute_first(self, twins: Sequence[Element]) -> list[tf.Tensor]:
        """Returns the loops that only `twins` need. Beside the step, they could see new weights."""
        if len(self._totals) == self._totals_of_step:
            return []
        needed = ancestry.ancestors(twins)
        extra = (total for total in self._totals[self._totals_of_step :] if total.op in needed)
        return [total for total in extra if not ancestry.state_writers(ancestry.ancestors([total]))]

    def part(self, element: Element) -> Value | Node:
        flat = self.flat
        return flat.node(element) if isinstance(element, tf.Operation) else flat.value(element)

    def twin(self, part: Value | Node) -> Element:
        """What gives the same on slices, once it has been built."""
        return self._rewrite.op(part) if isinstance(part, Node) else self._rewrite.tensor(part)


def _common_length(lengths: list[tf.Tensor]) -> tf.Tensor:
    if len(lengths) == 1:
        return lengths[0]
    message = (
        "The tensors of a training batch differ in their numbers of rows, though those of the "
        "first batch did not. Give each a row for each example, or train on one worker"
    )
    is_same = tf.reduce_all(tf.equal(tf.stack(lengths), lengths[0]))
    check = tf.raw_ops.Assert(condition=is_same, data=[tf.constant(message)], name=OWN_CHECK)
    with tf.control_dependencies([check]):
        return tf.identity(lengths[0])
