"""What has to be built for some results of a plan, and in which order.

Exchanges that don't wait for each other are of one round, and travel together.
"""

import dataclasses
from collections.abc import Container, Iterable, Iterator

from estimator_harness.graphs import provenance
from estimator_harness.parallel.facts import Decision
from estimator_harness.parallel.flat_graph import BACK_EDGES, EXITS, Frame, Node, Value
from estimator_harness.parallel.layouts import Partial, Partition, Rows, ShapeOfSlice, Wanted
from estimator_harness.parallel.plan import CannotSplit, Plan
from estimator_harness.parallel.sizes import MINUS_ONE, Dims, Size

BATCH = Size.unknown("batch")


@dataclasses.dataclass(frozen=True)
class Compute:
    node: Node
    is_sliced: bool


@dataclasses.dataclass(frozen=True)
class Exchange:
    value: Value

    @property
    def node(self) -> Node:
        return self.value.node


Task = Compute | Exchange


class Tasks:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def for_node(self, node: Node) -> Compute:
        return Compute(node, self._plan.decisions[node].is_sliced)

    def for_value(self, value: Value, wanted: Wanted = None) -> Task:
        """The task that gives the value in the wanted form, or else whole."""
        fact = self._plan.facts[value]
        if not self._plan.decisions[value.node].is_sliced:
            return Compute(value.node, False)
        if fact.layout is None or self.is_ready(value, wanted):
            return Compute(value.node, True)
        return Compute(value.node, False) if fact.is_light else Exchange(value)

    def is_ready(self, value: Value, wanted: Wanted) -> bool:
        """Whether the value's op on a slice gives it in this form."""
        have = self._plan.facts[value].layout
        if not self._plan.decisions[value.node].is_sliced or have is None:
            return False
        if isinstance(have, Rows) and isinstance(wanted, Rows):
            return have.axis == wanted.axis and have.matches(wanted)
        return have == wanted

    def decision(self, task: Compute) -> Decision:
        decision = self._plan.decisions[task.node]
        if task.is_sliced:
            return decision
        return Decision((None,) * len(task.node.inputs), decision.outputs)

    def known_shape(self, node: Node) -> Dims | None:
        """A Shape op's result, if the size of the batch is all that it takes."""
        if node.type != "Shape" or node.is_nested or not node.is_from_batch:
            return None
        dims = self._plan.facts[node.inputs[0]].dims
        if dims is None or not all(set(dim.unknowns) <= set(BATCH.unknowns) for dim in dims):
            return None
        return dims

    def constant_shape(self, task: Compute) -> Dims | None:
        """For a Reshape on a slice, a target that needs no computing."""
        if task.node.type != "Reshape" or not task.is_sliced:
            return None
        (fact,) = self._plan.decisions[task.node].outputs
        if not isinstance(fact.layout, Rows) or fact.dims is None:
            return None
        axis = fact.layout.axis
        dims = (*fact.dims[:axis], MINUS_ONE, *fact.dims[axis + 1 :])
        return dims if all(dim.number for dim in dims) else None

    def inputs(self, task: Compute) -> list[tuple[Value, Wanted]]:
        if self.known_shape(task.node) is not None:
            return []
        pairs = list(zip(task.node.inputs, self.decision(task).wanted, strict=True))
        return pairs[:1] if self.constant_shape(task) else pairs

    def _needs(self, task: Task) -> Iterator[Task]:
        layouts: list[Wanted]
        if isinstance(task, Exchange):
            layouts = [self._plan.facts[task.value].layout]
            yield Compute(task.node, True)
        else:
            inputs = self.inputs(task)
            decision = self.decision(task)
            yield from (self.for_value(value, wanted) for value, wanted in inputs)
            yield from map(self.for_node, task.node.controls)
            layouts = [wanted for _, wanted in inputs]
            layouts.append(decision.gives_shape_of if inputs else None)
        for layout in filter(None, layouts):
            if source := partition_of(layout).source:
                yield self.for_value(source)

    def in_rounds(self, roots: Iterable[Task], done: Container[Task] = ()) -> list[list[Task]]:
        """Each round but the first starts with its exchanges. A task follows what it needs."""
        needs = self._collect(roots, done)
        rounds = dict.fromkeys(needs, 0)
        # No iteration of a loop ends before all its inputs have come, so a loop is in one round.
        of_loops: dict[Frame, int] = {}
        max_round = sum(map(starts_round, needs))
        has_changed = True
        while has_changed:
            has_changed = False
            for task, needed in needs.items():
                node = task.node
                number = max((rounds.get(need, 0) for need in needed), default=0)
                if starts_round(task):
                    number += 1
                is_exit = node.type in EXITS and isinstance(task, Compute)
                if loop := (node.inputs[0].node if is_exit else node).frame[:1]:
                    has_changed |= number > of_loops.get(loop, 0)
                    number = of_loops[loop] = max(number, of_loops.get(loop, 0))
                has_changed |= number > rounds[task] and bool(of_loops)
                rounds[task] = number
                if number > max_round:
                    place = provenance.user_line(node.origin)
                    raise CannotSplit(f"a loop waits for {place}, which waits for that loop")
        ordered: list[list[Task]] = [[] for _ in range(max(rounds.values(), default=0) + 1)]
        for task in sorted(needs, key=lambda task: not starts_round(task)):
            ordered[rounds[task]].append(task)
        return ordered

    def _collect(self, roots: Iterable[Task], done: Container[Task]) -> dict[Task, list[Task]]:
        """Returns what each task needs.

        A task follows its needs, except for a loop's back edges.
        """
        needs: dict[Task, list[Task]] = {}
        opened: dict[Task, list[Task]] = {}
        later = list(roots)[::-1]
        while later:
            pending = [later.pop()]
            while pending:
                task = pending[-1]
                if task in needs or task in done:
                    pending.pop()
                elif task in opened:
                    needs[task] = opened.pop(task)
                else:
                    opened[task] = list(self._needs(task))
                    for need in reversed(opened[task]):
                        if need.node.type in BACK_EDGES:
                            later.append(need)
                        else:
                            pending.append(need)
        return needs


def starts_round(task: Task) -> bool:
    return isinstance(task, Exchange) and not task.node.is_nested


def partition_of(layout: Rows | Partial | ShapeOfSlice) -> Partition:
    return (layout.rows if isinstance(layout, ShapeOfSlice) else layout).partition
