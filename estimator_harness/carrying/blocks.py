"""What a stretch of a variable's rows stands for, and which of them are an earlier model's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

# For each row, the earlier row that it takes its values from, or -1.
RowMap = np.ndarray[Any, np.dtype[np.int64]]


@dataclasses.dataclass(frozen=True)
class Ids:
    """The meaning of a categorical column's ids."""

    count: int
    # The words of the first ids. Any further ids are out-of-vocabulary buckets.
    words: list[Any] | None = None
    # Without words: whether an id is a hash, whose meaning depends on `count`.
    is_hashed: bool = False
    # For a cross: the columns whose ids it hashes.
    crossed: list["Ids"] = dataclasses.field(default_factory=list)
    # For a cross: the names of all that it hashes, in order, and its key.
    recipe: str = ""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Ids":
        return cls(**{**values, "crossed": [cls.from_json(key) for key in values["crossed"]]})

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "crossed": [key.to_json() for key in self.crossed]}

    def rows_in(self, old: "Ids") -> RowMap:
        rows = np.full(self.count, -1)
        if self.words is not None and old.words is not None:
            places = {word: place for place, word in enumerate(old.words)}
            rows[: len(self.words)] = [places.get(word, -1) for word in self.words]
            if self.count - len(self.words) == old.count - len(old.words):
                rows[len(self.words) :] = np.arange(len(old.words), old.count)
        elif self.words is None and old.words is None and self._hashes_like(old):
            common = min(self.count, old.count)
            rows[:common] = np.arange(common)
        return rows

    def _hashes_like(self, old: "Ids") -> bool:
        if not (self.is_hashed or old.is_hashed):
            return True
        is_alike = (self.is_hashed, self.count, self.recipe) == (
            old.is_hashed,
            old.count,
            old.recipe,
        )
        pairs = zip(self.crossed, old.crossed, strict=False)
        return is_alike and all(own.keeps_ids_of(former) for own, former in pairs)

    def keeps_ids_of(self, old: "Ids") -> bool:
        if self.words is not None and old.words is not None:
            return self.words[: len(old.words)] == old.words
        return bool((self.rows_in(old)[: old.count] >= 0).all())


@dataclasses.dataclass(frozen=True)
class Block:
    """The rows of one column."""

    column: str
    rows: int
    # None if the rows are not ids, as for the values of an embedding.
    ids: Ids | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Block":
        return cls(values["column"], values["rows"], values["ids"] and Ids.from_json(values["ids"]))

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "ids": self.ids and self.ids.to_json()}

    def rows_in(self, old: "Block") -> RowMap:
        if self.ids and old.ids:
            return self.ids.rows_in(old.ids)
        return np.arange(self.rows) if self == old else np.full(self.rows, -1)


@dataclasses.dataclass
class Layout:
    """What a variable's values have to do with the columns."""

    # The blocks along some of its axes.
    axes: dict[int, list[Block]] = dataclasses.field(default_factory=dict)
    # It depends on the order of these too, but it is not known how.
    unplaced: list[Block] = dataclasses.field(default_factory=list)
    # For a table: the columns that use it. A shared table is named after them all.
    users: list[str] = dataclasses.field(default_factory=list, compare=False)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Layout":
        axes = {int(axis): [*map(Block.from_json, own)] for axis, own in values["axes"].items()}
        return cls(axes, [*map(Block.from_json, values["unplaced"])], values["users"])

    def to_json(self) -> dict[str, Any]:
        axes = {str(axis): [*map(Block.to_json, own)] for axis, own in self.axes.items()}
        return {"axes": axes, "unplaced": [*map(Block.to_json, self.unplaced)], "users": self.users}


# By each variable's name in a checkpoint.
Layouts = dict[str, Layout]


def from_json(values: dict[str, Any]) -> Layouts:
    return {name: Layout.from_json(layout) for name, layout in values.items()}


def to_json(layouts: Layouts) -> dict[str, Any]:
    return {name: layout.to_json() for name, layout in layouts.items()}


def row_map(new: Sequence[Block], old: Sequence[Block]) -> RowMap:
    # A column that a layer takes twice is matched in order.
    starts = np.cumsum([0, *(block.rows for block in old)])
    unused, parts = list(zip(old, starts, strict=False)), []
    for block in new:
        place = next((n for n, (other, _) in enumerate(unused) if other.column == block.column), -1)
        if place < 0:
            parts.append(np.full(block.rows, -1))
            continue
        other, start = unused.pop(place)
        rows = block.rows_in(other)
        parts.append(np.where(rows < 0, -1, rows + start))
    return np.concatenate(parts)
