"""Applies the rules to every op between a signature's inputs and its outputs."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from estimator_harness.compat.private import op_facts
from estimator_harness.graphs import ancestry
from estimator_harness.serving.layouts import dense, shaping, sizes, sparse
from estimator_harness.serving.layouts.kinds import (
    ROWS,
    Entries,
    Layout,
    Shared,
    Sizes,
    Squeezed,
    Unknown,
)
from estimator_harness.serving.layouts.node import Conditions, Node, NoRule

_RULES = dense.RULES | shaping.RULES | sizes.RULES | sparse.RULES
# TensorFlow calls these stateful, but they return the same each time unless another op writes.
_READING = frozenset(
    {
        *("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather", "Assert"),
        *("HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"),
        *("MutableDenseHashTableV2", "LookupTableFindV2", "LookupTableSizeV2"),
    }
)


@dataclasses.dataclass(frozen=True)
class Analysis:
    layouts: dict[str, Layout]
    conditions: Conditions
    # Why a batch's outputs can't be split among its rows. None if they can.
    obstacle: Unknown | None


def analyze(
    inputs: Collection[tf.Tensor],
    outputs: Mapping[str, tf.Tensor],
    *,
    parsers: Collection[tf.Operation] = (),
    fixed_batch_size: int | None = None,
) -> Analysis:
    """Finds the outputs' layouts, for batches whose rows have inputs of the same shapes."""
    conditions = Conditions()
    layouts: dict[str, Layout] = {}
    for tensor in inputs:
        is_scalar = tensor.shape.rank == 0  # It has room for one row only.
        layouts[tensor.name] = Unknown(tensor.op.name, "a scalar") if is_scalar else Entries(ROWS)

    def node_of(op: tf.Operation, tensors: Sequence[tf.Tensor]) -> Node:
        # Only the input that closes a loop has no layout yet.
        known = [layouts.get(tensor.name, Unknown(op.name, op.type)) for tensor in tensors]
        return Node(op, known, conditions, parsers, fixed_batch_size)

    fed = {tensor.op for tensor in inputs}
    needed = ancestry.ancestors(outputs.values(), control=False, stop_at=fed)
    for op in next(iter(inputs)).graph.get_operations():  # Each comes after its inputs.
        if op in needed:
            node = node_of(op, op.inputs)
            found = _apply_rule(node)
            for index, tensor in enumerate(op.outputs):
                layout = found[index] if index < len(found) else node.unknown()
                layouts.setdefault(tensor.name, layout)

    results = {}
    obstacle = None
    for name, tensor in outputs.items():
        node = node_of(tensor.op, [tensor])
        try:
            layout = node.layout(0)
        except NoRule:
            layout = node.unknown()
        results[name] = layout
        if layout not in (Shared(), Entries(ROWS), Squeezed()):
            obstacle = obstacle or (layout if isinstance(layout, Unknown) else node.unknown())
    return Analysis(results, conditions, obstacle)


def _apply_rule(node: Node) -> Sequence[Layout]:
    op = node.op
    if _clips_to_one_value(op):
        return [Shared()]
    unknown = next((layout for layout in node.inputs if isinstance(layout, Unknown)), None)
    if unknown:
        return [unknown] * len(op.outputs)
    if not _follows_from_inputs(op):
        return []
    if all(isinstance(layout, Shared) for layout in node.inputs):
        return [Shared()] * len(op.outputs)
    rules = [_RULES.get(op.type), _same_for_all]
    if all(isinstance(layout, Shared | Sizes) for layout in node.inputs):
        rules.insert(0, sizes.ARITHMETIC.get(op.type))
    for rule in filter(None, rules):
        with contextlib.suppress(NoRule):
            return rule(node)
    return []


def _same_for_all(node: Node) -> list[Layout]:
    """Any op may compute on sizes that are the same for a batch as for its rows."""
    node.require_shared(*range(len(node.inputs)))
    return [Shared()] * len(node.op.outputs)


def _clips_to_one_value(op: tf.Operation) -> bool:
    """Whether it is `minimum(n, maximum(n, x))`, with which `bincount` sets its number of bins."""
    if op.type != "Minimum" or op.inputs[1].op.type != "Maximum" or op.outputs[0].shape.rank != 0:
        return False
    limits = op.inputs[0], op.inputs[1].op.inputs[0]
    if not op.outputs[0].dtype.is_integer or any(limit.op.type != "Const" for limit in limits):
        return False
    upper, lower = map(tf.get_static_value, limits)
    return bool(upper == lower)


def _follows_from_inputs(op: tf.Operation) -> bool:
    if op.type in ("Merge", "RefMerge"):  # A control dependency may choose among its inputs.
        return False
    op_types = {op.type, *(inner.op for inner in op_facts.nodes_in_functions(op))}
    return not any(map(op_facts.is_stateful, op_types - _READING))
