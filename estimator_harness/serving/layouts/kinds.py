"""The layouts: how a tensor's value for a batch is made of its values for single rows."""

import dataclasses
from collections.abc import Hashable
from typing import TypeAlias


@dataclasses.dataclass(frozen=True)
class Axis:
    """A first dimension whose entries come from the rows. Equal axes have the same entries."""

    key: Hashable
    # How many entries each row has, if all have the same number.
    per_row: int | None = None
    has_every_row: bool = False
    # Set if its entries are the values of this feature of the input's tf.Examples.
    feature: str | None = None


def repeated_rows(times: int) -> Axis:
    return Axis("rows", times, has_every_row=True)


ROWS = repeated_rows(1)


@dataclasses.dataclass(frozen=True)
class Count:
    """The length of an axis."""

    axis: Axis


@dataclasses.dataclass(frozen=True)
class Longest:
    """The most entries that any row of the batch has on an axis."""

    axis: Axis


# None is a number that the graph does not show, but that is the same for a batch as for its rows.
Size: TypeAlias = int | Count | Longest | None


@dataclasses.dataclass(frozen=True)
class Shared:
    """The same for a batch as for each of its rows, as a weight is."""


@dataclasses.dataclass(frozen=True)
class Entries:
    """Each entry along the first dimension has the value that it would have without other rows."""

    axis: Axis


@dataclasses.dataclass(frozen=True)
class Padded:
    """An entry for each row, whose second dimension is filled up to that of the longest row."""

    width: Longest
    fill: object = None


@dataclasses.dataclass(frozen=True)
class Squeezed:
    """An entry for each row, except that a batch of one row has no first dimension."""


@dataclasses.dataclass(frozen=True)
class Positions:
    """Each entry holds positions on the axis `into`, which are those of its own row's values."""

    axis: Axis
    into: Axis


@dataclasses.dataclass(frozen=True)
class Indices:
    """A sparse tensor's indices. The first column is `Positions`, and the others are `Entries`."""

    axis: Axis
    into: Axis


@dataclasses.dataclass(frozen=True)
class TransposedIndices:
    indices: Indices


@dataclasses.dataclass(frozen=True)
class RowSplits:
    """Where each row's entries of a ragged tensor begin."""

    axis: Axis


@dataclasses.dataclass(frozen=True)
class Channels:
    """`Entries` behind a first dimension of one, as Keras arranges them to normalize a layer."""

    axis: Axis


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A shape, or a part of one. A scalar has one item."""

    items: tuple[Size, ...]


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A value that may depend on the other rows of its batch."""

    # The first op on the way here that no rule covers.
    op_name: str
    op_type: str


Layout: TypeAlias = (
    Shared
    | Entries
    | Padded
    | Squeezed
    | Positions
    | Indices
    | TransposedIndices
    | RowSplits
    | Channels
    | Sizes
    | Unknown
)
