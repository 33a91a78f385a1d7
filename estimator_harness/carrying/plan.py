"""Matches a model's variables with those of a checkpoint, row by row where their columns differ."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.carrying import blocks
from estimator_harness.carrying.blocks import Layouts, RowMap
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Variable
from estimator_harness.storage import table_files

# A Keras optimizer's slot for a part of a variable is a variable of its own.
PART = re.compile(r"/part_(\d+)(?=/)")


@dataclasses.dataclass(frozen=True)
class Remapping:
    # The keys in the checkpoint, whose values are the earlier rows when put end to end.
    keys: list[str]
    rows: RowMap


@dataclasses.dataclass
class CarryPlan:
    """Each variable's name is in one of these."""

    # With its key in the checkpoint.
    whole: dict[str, str] = dataclasses.field(default_factory=dict)
    remapped: dict[str, Remapping] = dataclasses.field(default_factory=dict)
    # It belongs to a column that the earlier model did not have.
    added: list[str] = dataclasses.field(default_factory=list)
    unfit: list[str] = dataclasses.field(default_factory=list)
    # The variables and sharded tables whose columns differ, each with its earlier number of rows.
    row_maps: dict[str, tuple[RowMap, int]] = dataclasses.field(default_factory=dict)

    @property
    def has_changes(self) -> bool:
        return bool(self.remapped or self.added)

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
    plan = CarryPlan()
    for name in new.keys() & (old or {}).keys():
        if old and new[name] != old[name]:
            count = sum(block.rows for block in old[name])
            plan.row_maps[name] = blocks.row_map(new[name], old[name]), count
    offsets = {variable.op.name: savers.saved_offset(variable)[:1] for variable in variables}
    for name, variable in {savers.saved_name(v): v for v in variables}.items():
        key, shape, dtype = keys.get(name, name), savers.saved_shape(variable), variable.dtype
        owner = _owner(name, new) if shape else None
        if owner in plan.row_maps and shape:
            rows, old_count = plan.row_maps[owner]
            old_keys = [key]
            if part := PART.search(name):
                (start,) = offsets[f"{owner}{part[0]}"]
                rows, old_keys = rows[start : start + shape[0]], _parts_like(name, shapes)
            old_shapes = [shapes.get(old_key) or [0] for old_key in old_keys]
            fits = len(rows) == shape[0] and sum(s[0] for s in old_shapes) == old_count
            if fits and all(s[1:] == shape[1:] for s in old_shapes):
                plan.remapped[name] = Remapping(old_keys, np.asarray(rows))
            else:
                plan.unfit.append(name)
        elif (shapes.get(key), dtypes.get(key)) == (shape, dtype.base_dtype):
            plan.whole[name] = key
        elif owner and old is not None and owner not in old and key not in shapes:
            plan.added.append(name)
        else:
            plan.unfit.append(name)
    return plan


def _owner(name: str, layouts: Layouts) -> str | None:
    """The variable with a layout that `name` is, or is a slot or an average of."""
    owners = [owner for owner in layouts if f"/{owner}/" in f"/{name}/"]
    return max(owners, key=len, default=None)


def _parts_like(name: str, keys: dict[str, Any]) -> list[str]:
    parts = {int(part[1]): key for key in keys if (part := PART.search(key)) and _same(key, name)}
    return [parts[number] for number in sorted(parts)]


def _same(first: str, second: str) -> bool:
    return PART.sub("", first) == PART.sub("", second)
