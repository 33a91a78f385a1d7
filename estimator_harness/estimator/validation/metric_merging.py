"""Merges the variables of the workers' validation metrics, since results can't be merged."""

from collections.abc import Sequence

import tensorflow as tf

from estimator_harness.api.reducers import ReducedMetric
from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.tf_types import Session
from estimator_harness.graphs import ancestry

_ADDITIONS = frozenset({"AssignAdd", "AssignAddVariableOp", "ScatterAdd", "ResourceScatterAdd"})


class MetricState:
    """The variables and reducers that a validation's update ops change."""

    def __init__(self, update_ops: set[tf.Operation], reduced: Sequence[ReducedMetric]) -> None:
        self._ops = update_ops
        self._reduced = reduced
        self._writers = ancestry.writers(update_ops)
        variables = {variable.op: variable for variable in tf.compat.v1.local_variables()}
        written = ancestry.in_order(op for op in self._writers if op in variables)
        self._variables = [variables[op] for op in written]

    def cause_not_to_add(self) -> str | None:
        """Returns why summing the workers' state would be wrong, or None if it is right."""
        ours = {name for metric in self._reduced for name in metric.op_names}
        if ancestry.op_types(op for op in self._ops if op.name not in ours) & ancestry.PYTHON_OPS:
            return "a Python function in the model may keep state"
        known = {variable.op for variable in self._variables}
        state = {op for op in self._writers if op.type.startswith(("Var", "Mutable"))}
        from_state = ancestry.fed_by(state.__contains__, self._ops)
        for variable in ancestry.in_order(state):
            adds_up = variable in known and all(
                op.type in _ADDITIONS
                and not any(tensor.op in from_state for tensor in op.inputs[1:])
                for op in self._writers[variable]
            )
            if not adds_up:
                return f"the state '{variable.name}' does not add up"
        return None

    def merge(self, session: Session, collective: Collective) -> None:
        """Leaves every worker with the state of the whole set."""
        for metric in self._reduced:
            metric.merge(collective)
        states = collective.all_gather_object("metric variables", session.run(self._variables))
        session.run([variable.initializer for variable in self._variables])
        for variable, start, *ends in zip(
            self._variables, session.run(self._variables), *states, strict=True
        ):
            total = start + sum(end - start for end in ends)
            session.run(variable.initializer, {variable.initializer.inputs[1]: total})
