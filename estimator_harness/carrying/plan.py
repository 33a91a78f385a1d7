"""Matches a model's variables with those of a checkpoint, row by row where their columns differ."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from estimator_harness.carrying import blocks
from estimator_harness.carrying.blocks import Layouts, RowMap
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Variable
from estimator_harness.storage import table_files

# The slots for the parts of a variable are saved under keys of their own.
PART = re.compile(r"/part_(\d+)(?=/)")


@dataclasses.dataclass(frozen=True)
class Remapping:
    # The keys in the checkpoint, whose values are the earlier rows when put end to end.
    keys: list[str]
    # For each axis that has changed.
    axes: dict[int, RowMap]


@dataclasses.dataclass
class CarryPlan:
    """Each variable's name is in one of these."""

    # With its key in the checkpoint.
    whole: dict[str, str] = dataclasses.field(default_factory=dict)
    remapped: dict[str, Remapping] = dataclasses.field(default_factory=dict)
    # It belongs to a column that the earlier model did not have.
    added: list[str] = dataclasses.field(default_factory=list)
    unfit: list[str] = dataclasses.field(default_factory=list)
    # Those of the unfit that depend on changed columns in a way that is not known.
    unplaced: list[str] = dataclasses.field(default_factory=list)
    # The variables and sharded tables whose columns differ, each with its earlier number of rows.
    row_maps: dict[str, tuple[RowMap, int]] = dataclasses.field(default_factory=dict)

    @property
    def has_changes(self) -> bool:
        return bool(self.remapped or self.added or self.unplaced)

    def lineage(self, prefix: str, tables: Sequence[str]) -> dict[str, Any]:
        """`tables` are the names of the model's sharded tables."""
        saved = set(table_files.table_names(Path(prefix).parent))
        remapped = {
            name: {
                "kept": int((rows >= 0).sum()),
                "new": int((rows < 0).sum()),
                "dropped": old_count - int((rows >= 0).sum()),
            }
            for name, (rows, old_count) in sorted(self.row_maps.items())
            if name in self.remapped or name in saved
        }
        return {
            "carried": sorted({*self.whole, *saved.intersection(tables)} - remapped.keys()),
            "remapped": remapped,
            "new": sorted({*self.added, *self.unfit, *set(tables) - saved}),
        }


def make(
    prefix: str, variables: Sequence[Variable], new: Layouts, old: Layouts | None
) -> CarryPlan:
    """`old` is None if the checkpoint's source has no record of its columns."""
    reader, keys = tf.train.load_checkpoint(prefix), savers.checkpoint_keys(prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    plan, changes = CarryPlan(), _changes(new, old or {})
    for name, change in changes.items():
        if change.axes:
            first = min(change.axes)
            plan.row_maps[name] = change.axes[first], change.old_sizes[first]
    offsets = {variable.op.name: savers.saved_offset(variable) for variable in variables}
    owners = {*new, *map(savers.saved_name, tf.compat.v1.trainable_variables())}
    for name, variable in {savers.saved_name(v): v for v in variables}.items():
        key, shape, dtype = keys.get(name, name), savers.saved_shape(variable), variable.dtype
        owner = _owner(name, owners) if shape else ""
        if shape and owner in changes:
            change = changes[owner]
            former = name.replace(owner, change.old_name)
            part = PART.search(name)
            old_keys = _parts_like(former, shapes) if part else [keys.get(former, former)]
            old_shapes = [shapes.get(old_key) or [0] for old_key in old_keys]
            axes = dict(change.axes)
            if part and 0 in axes and len(axes[0]) != shape[0]:  # It has the shape of its part.
                start = offsets[f"{owner}{part[0]}"][0]
                axes[0] = axes[0][start : start + shape[0]]
                old_shapes = [[sum(own[0] for own in old_shapes), *own[1:]] for own in old_shapes]
            expected = [change.old_sizes.get(axis, size) for axis, size in enumerate(shape)]
            has_sizes = all(shape[axis : axis + 1] == [len(rows)] for axis, rows in axes.items())
            if axes and has_sizes and old_shapes and all(own == expected for own in old_shapes):
                plan.remapped[name] = Remapping(old_keys, axes)
            else:
                plan.unfit.append(name)
                plan.unplaced += [name] * (not axes)
        elif (shapes.get(key), dtypes.get(key)) == (shape, dtype.base_dtype):
            plan.whole[name] = key
        elif owner in new and old is not None and owner not in old and key not in shapes:
            plan.added.append(name)
        else:
            plan.unfit.append(name)
    return plan


@dataclasses.dataclass(frozen=True)
class _Change:
    old_name: str
    # Empty if the variable's values can't be matched with the earlier ones.
    axes: dict[int, RowMap]
    old_sizes: dict[int, int]


def _changes(new: Layouts, old: Layouts) -> dict[str, _Change]:
    changes = {}
    for name, layout in new.items():
        shared = (n for n in old if n not in new and set(old[n].users) & set(layout.users))
        old_name = name if name in old else next(shared, None)
        if old_name is None or (old_name == name and old[name] == layout):
            continue
        former, axes = old[old_name], {}
        if former.unplaced == layout.unplaced and former.axes.keys() == layout.axes.keys():
            axes = {a: blocks.row_map(own, former.axes[a]) for a, own in layout.axes.items()}
        sizes = {axis: sum(block.rows for block in former.axes[axis]) for axis in axes}
        changes[name] = _Change(old_name, axes, sizes)
    return changes


def _owner(name: str, owners: Iterable[str]) -> str:
    """The model's variable that `name` is, or is a slot or an average of."""
    return max((owner for owner in owners if f"/{owner}/" in f"/{name}/"), key=len, default="")


def _parts_like(name: str, keys: dict[str, Any]) -> list[str]:
    parts = {int(part[1]): key for key in keys if (part := PART.search(key)) and _same(key, name)}
    return [parts[number] for number in sorted(parts)]


def _same(first: str, second: str) -> bool:
    return PART.sub("", first) == PART.sub("", second)
