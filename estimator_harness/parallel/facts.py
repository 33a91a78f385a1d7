"""What is known of each tensor before a step runs, and what each op is to do about it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from estimator_harness.parallel.flat_graph import Node, Value
from estimator_harness.parallel.layouts import Layout, Rows, ShapeOfSlice, Wanted
from estimator_harness.parallel.sizes import Dims, Size

if TYPE_CHECKING:
    from estimator_harness.parallel.containers import Container

# Larger integer tensors are data, and not shapes or axes.
MAX_ELEMENTS = 32


class NoRule(Exception):
    """Too little is known of an op to say that it treats rows apart."""


@dataclasses.dataclass(frozen=True)
class Fact:
    # The whole tensor's dimensions, or None if not even its rank is known.
    dims: Dims | None
    layout: Layout = None
    # The flat values of a small integer tensor.
    elements: Dims | None = None
    # What a TensorArray, a stack, a list or an optional holds.
    container: "Container | None" = None
    # Whether the whole tensor is cheap to compute without the other slices.
    is_light: bool = True


@dataclasses.dataclass(frozen=True)
class Decision:
    """How a node is computed."""

    # The form in which it takes each input, and what it then gives.
    wanted: tuple[Wanted, ...]
    outputs: tuple[Fact, ...]
    # Whether it computes on a slice.
    is_sliced: bool = False
    # The attributes that differ in the op on a slice.
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Set if that op gives a slice's shape, from which the whole tensor's is worked out.
    gives_shape_of: ShapeOfSlice | None = None


def static_dims(
    value: Value,
    derived: Sequence[Size | None] | None = None,
    *,
    shape: tf.TensorShape | None = None,
) -> Dims | None:
    """TensorFlow's own knowledge of a shape, completed by `derived` and by new unknowns."""
    shape = value.tensor.shape if shape is None else shape
    if shape.rank is None and derived is None:
        return None
    known = [None] * len(derived or ()) if shape.rank is None else shape.as_list()
    if derived is None or len(derived) != len(known):
        derived = [None] * len(known)
    return tuple(
        (size or Size.unknown(f"{value.name}[{axis}]")) if number is None else Size(number)
        for axis, (number, size) in enumerate(zip(known, derived, strict=True))
    )


class OpView:
    """A node with the facts of its inputs, as a rule sees it. What is unknown raises NoRule."""

    def __init__(
        self, node: Node, facts: Mapping[Value, Fact], row_lengths: Mapping[Size, Rows]
    ) -> None:
        """`row_lengths` has the unknown lengths that are known to count rows."""
        self.node = node
        self.type = node.type
        self.attribute = node.attribute
        self.row_lengths = row_lengths
        self._facts = facts
        self.inputs = [facts[value] for value in node.inputs]

    def source(self, index: int) -> tuple["OpView", int]:
        """The op that gives an input, and the number of that output."""
        value = self.node.inputs[index]
        if any(source not in self._facts for source in value.node.inputs):
            raise NoRule
        return OpView(value.node, self._facts, self.row_lengths), value.index

    def rows(self, index: int) -> Rows | None:
        layout = self.inputs[index].layout
        return layout if isinstance(layout, Rows) else None

    def dims(self, index: int) -> Dims:
        dims = self.inputs[index].dims
        if dims is None:
            raise NoRule
        return dims

    def held_dims(self, index: int) -> Dims:
        """The shape of the variable of which an input is the handle."""
        value = self.node.inputs[index].behind("Identity", "Enter", "Switch")
        if value.node.type != "VarHandleOp":
            raise NoRule
        dims = static_dims(value, shape=tf.TensorShape(value.node.attribute("shape")))
        if dims is None:
            raise NoRule
        return dims

    def rank(self, index: int) -> int:
        return len(self.dims(index))

    def array(self, index: int) -> np.ndarray[Any, Any]:
        """The Sizes in a small integer input."""
        shape = numbers(self.dims(index))
        count = int(np.prod(shape))
        if count > MAX_ELEMENTS:
            raise NoRule
        name = self.node.inputs[index].name
        elements = self.inputs[index].elements
        if elements is None:
            elements = tuple(Size.unknown(f"{name}#{place}") for place in range(count))
        return np.array(elements, object).reshape(shape)

    def sizes(self, index: int) -> Dims:
        return tuple(self.array(index).flat)

    def ints(self, index: int) -> list[int]:
        return numbers(self.sizes(index))

    def axis(self, index: int, rank: int) -> int:
        (axis,) = self.ints(index)
        return axis % max(rank, 1)


def numbers(sizes: Sequence[Size]) -> list[int]:
    if any(size.unknowns for size in sizes):
        raise NoRule
    return [size.factor for size in sizes]
