"""How a tensor of the plain graph is held by the slices of a step.

A slice is what one worker computes at one time. None stands for a whole tensor: each slice has
all of it.
"""

import dataclasses
from typing import TYPE_CHECKING

from estimator_harness.parallel.sizes import ONE, Size

if TYPE_CHECKING:
    from estimator_harness.parallel.flat_graph import Value


@dataclasses.dataclass(frozen=True)
class Partition:
    """A number of rows, which are dealt out to the slices.

    Which rows a slice gets follows from that number alone, so equally long partitions agree.
    """

    rows: Size
    # The tensor whose first axis has these rows, or None for the batch's own.
    source: "Value | None" = None
    # Whether the source instead has the number of a row for each of its entries.
    is_of_segments: bool = False


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each slice has its own rows along `axis`, which is `outer * rows * inner` long.

    A batch-major sequence that is flattened has an `inner` of its length, and a time-major one
    has such an `outer`. At least one of the two is a known number.
    """

    axis: int
    partition: Partition
    outer: Size = ONE
    inner: Size = ONE

    @property
    def length(self) -> Size:
        return self.outer * self.partition.rows * self.inner

    def on_axis(self, axis: int) -> "Rows":
        return dataclasses.replace(self, axis=axis)

    def matches(self, other: "Rows") -> bool:
        """Whether two axes that are known to be equally long are cut alike."""
        agreements = (
            self.outer == other.outer,
            self.partition.rows == other.partition.rows,
            self.inner == other.inner,
        )
        return sum(agreements) >= 2


@dataclasses.dataclass(frozen=True)
class Partial:
    """Each slice has a tensor of the full shape, and `reduction` over them gives the value."""

    partition: Partition
    # Sum, Max, Min, All or Any.
    reduction: str = "Sum"


@dataclasses.dataclass(frozen=True)
class ShapeOfSlice:
    """What an op wants of an input that is a shape: that of a slice of such a tensor."""

    rows: Rows
    rank: int


Layout = Rows | Partial | None
Wanted = Layout | ShapeOfSlice
