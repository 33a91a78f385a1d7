"""The form of a rule, which is that of an einsum: it gives a label to each axis.

A matrix product is `Signature.of("ik,kj->ij", reduction="Sum")`. It can run on a slice along any
label: each tensor that has the label is cut there, and the others are whole. An output that lacks
the label is partial.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from estimator_harness.parallel.facts import OpView

# None is the label of an axis that can't be cut, and whose length says nothing about another's.
Labels = Sequence[Hashable]
# The label of an output's axis of length 1.
UNIT = "1"


@dataclasses.dataclass(frozen=True)
class Signature:
    # The labels by the input's number. An input that is left out is whole.
    inputs: Mapping[int, Labels]
    # None for an output that is only handed on to the op's gradient.
    outputs: Sequence[Labels | None]
    # How partial outputs combine. Without it, only labels that all outputs have can be cut.
    reduction: str | None = None
    # Labels that can't be cut, and only tell that axes are equally long.
    uncut: Collection[Hashable] = ()
    # Inputs that are shapes, with the label of each of their elements.
    shapes: Mapping[int, Labels] = dataclasses.field(default_factory=dict)
    # Whether an axis of length 1 stands for any length.
    broadcasts: bool = False
    # Attributes that differ in the op on a slice.
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, equation: str, **fields: Any) -> "Signature":
        """Parses an equation, in which `.` is the label None, and `-` leaves a tensor out."""
        left, right = equation.split("->")
        inputs = [_parse_term(term) for term in left.split(",")]
        outputs = [_parse_term(term) for term in right.split(",")]
        labelled = {index: labels for index, labels in enumerate(inputs) if labels is not None}
        return cls(labelled, outputs, **fields)


Rule = Callable[[OpView], Signature]


def _parse_term(term: str) -> Labels | None:
    if term == "-":
        return None
    return [None if label == "." else label for label in term]


def axes(rank: int) -> list[Hashable]:
    return list(range(rank))


def without(labels: Labels, places: Collection[int]) -> list[Hashable]:
    return [label for place, label in enumerate(labels) if place not in places]


def blanked(labels: Labels, places: Collection[int], blank: Hashable = None) -> list[Hashable]:
    return [blank if place in places else label for place, label in enumerate(labels)]
