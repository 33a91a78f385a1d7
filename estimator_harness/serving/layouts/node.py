"""One op as a rule sees it, and the conditions that a rule may put on a batch."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Axis,
    Count,
    Entries,
    Layout,
    Longest,
    Padded,
    Shared,
    Size,
    Sizes,
    Unknown,
)

_Kind = TypeVar("_Kind")


class NoRule(Exception):
    """The op is in a form that its rule does not cover."""


def require(condition: object) -> None:
    if not condition:
        raise NoRule


@dataclasses.dataclass
class Conditions:
    """What the rows of a batch must have in common for the layouts to hold."""

    # Features of which all rows must have as many values, so that none is padded.
    same_length: set[str] = dataclasses.field(default_factory=set)
    # Pairs of features, such as ids and their weights, of which a row must have as many values.
    paired: set[tuple[str, str]] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class Node:
    """An op with its inputs' layouts.

    Its methods take the index of an input, and raise `NoRule` if that is not as they need it.
    """

    op: tf.Operation
    inputs: Sequence[Layout]
    conditions: Conditions
    # The ops that parse the input's records as they are.
    parsers: Collection[tf.Operation]
    fixed_batch_size: int | None

    def unknown(self) -> Unknown:
        return Unknown(self.op.name, self.op.type)

    def layout(self, index: int) -> Layout:
        """The input's layout, in batches whose rows need no padding."""
        layout = self.inputs[index]
        if isinstance(layout, Padded):
            self.require_same(layout.width)
            return Entries(ROWS)
        if isinstance(layout, Sizes) and not any(isinstance(item, Count) for item in layout.items):
            self.require_same(*layout.items)
            return Shared()
        return layout

    def of_kind(self, index: int, kind: type[_Kind]) -> _Kind:
        layout = self.layout(index)
        if not isinstance(layout, kind):
            raise NoRule
        return layout

    def is_shared(self, index: int) -> bool:
        return isinstance(self.layout(index), Shared)

    def require_shared(self, *indices: int) -> None:
        require(all(map(self.is_shared, indices)))

    def require_others_shared(self, index: int) -> None:
        self.require_shared(*(other for other in range(len(self.inputs)) if other != index))

    def require_same(self, *sizes: Size) -> None:
        """Demands that the sizes are the same for a batch as for each of its rows."""
        for size in sizes:
            require(not isinstance(size, Count))
            if isinstance(size, Longest):
                if size.axis.feature is None:
                    raise NoRule
                self.conditions.same_length.add(size.axis.feature)

    def common_axis(self, first: Axis, *others: Axis) -> Axis:
        """Demands that the axes have the same entries."""
        for other in set(others) - {first}:
            if first.feature is None or other.feature is None:
                raise NoRule
            self.conditions.paired.add((first.feature, other.feature))
        return first

    def rank(self, index: int) -> int:
        rank = self.op.inputs[index].shape.rank
        require(rank is not None)
        return rank

    def constant(self, index: int) -> np.ndarray[Any, Any]:
        layout = self.inputs[index]
        if isinstance(layout, Sizes):
            require(all(isinstance(item, int) for item in layout.items))
            return np.array(layout.items if self.rank(index) else layout.items[0])
        self.require_shared(index)
        value = tf.get_static_value(self.op.inputs[index])
        require(value is not None)
        return np.asarray(value)

    def sizes(self, index: int) -> tuple[Size, ...]:
        """The items of a shape, or of another integer scalar or short vector."""
        layout = self.inputs[index]
        tensor = self.op.inputs[index]
        if isinstance(layout, Sizes):
            return layout.items
        self.require_shared(index)
        require(tensor.dtype.is_integer and self.rank(index) <= 1)
        require(tensor.shape.is_fully_defined())
        value = tf.get_static_value(tensor)
        if value is None:
            return (None,) * tensor.shape.num_elements()
        return tuple(np.ravel(value).tolist())

    def counted_axis(self, index: int) -> Axis:
        """The first dimension of a shape whose other dimensions don't depend on the batch."""
        sizes = self.sizes(index)
        if not sizes or not isinstance(sizes[0], Count):
            raise NoRule
        self.require_same(*sizes[1:])
        return sizes[0].axis


# Returns the layouts of the op's first outputs. Those of any others are unknown.
Rule: TypeAlias = Callable[[Node], Sequence[Layout]]


def table(rules: dict[str, Rule]) -> dict[str, Rule]:
    """Takes keys that list op types with spaces between them, and gives each type its own."""
    return {op_type: rule for types, rule in rules.items() for op_type in types.split()}
