"""Loads what a plan carries into a new session."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.carrying.plan import CarryPlan, Remapping
from estimator_harness.compat.private import savers
from estimator_harness.compat.tf_types import Session, Variable
from estimator_harness.storage import saved_weights


class Loader:
    """Made while the graph can still be changed. What it does not load keeps its initial value."""

    def __init__(self, plan: CarryPlan, prefix: str, variables: Sequence[Variable]) -> None:
        self._prefix = prefix
        whole: dict[str, Any] = {}
        self._remapped = []
        for variable in variables:
            name = savers.saved_name(variable)
            if name in plan.whole:
                whole.setdefault(plan.whole[name], []).append(variable)
            elif name in plan.remapped:
                value = tf.compat.v1.placeholder(variable.dtype.base_dtype, variable.shape)
                assign = tf.group(variable.assign(value))
                self._remapped.append((variable, value, assign, plan.remapped[name]))
        whole = {key: parts if len(parts) > 1 else parts[0] for key, parts in whole.items()}
        saved = tf.train.load_checkpoint(prefix)
        for table in tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS):
            if all(saved.has_tensor(spec.name) for spec in table.specs):
                whole[table.name] = table
        self._saver = tf.compat.v1.train.Saver(whole) if whole else None

    def load(self, session: Session) -> None:
        if self._saver:
            self._saver.restore(session, self._prefix)
        for variable, value, assign, remapping in self._remapped:
            initial = np.array(session.run(variable))
            old = saved_weights.end_to_end(self._prefix, remapping.keys)
            _carry(old, remapping, initial, savers.saved_offset(variable))
            session.run(assign, {value: initial})


def _carry(old: Any, remapping: Remapping, values: Any, offset: Sequence[int]) -> None:
    """`offset` is where `values` lie in their variable, if they are a part of one."""
    places = [
        remapping.axes.get(axis, np.arange(old.shape[axis]))[start : start + size]
        for axis, (start, size) in enumerate(zip(offset, values.shape, strict=True))
    ]
    kept = np.ix_(*(own >= 0 for own in places))
    values[kept] = old[np.ix_(*(own[own >= 0] for own in places))]
