"""Compares the split graph with the plain one on the same rows, and changes no state.

It runs copies of both, in which each op with an effect does nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.cluster.collective import Collective
from estimator_harness.compat.private import errors as tf_errors
from estimator_harness.compat.private import op_facts
from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import WorkerLost
from estimator_harness.graphs import ancestry, copying, provenance, random_ops
from estimator_harness.graphs.names import is_collective_op
from estimator_harness.parallel.fields import Arrays
from estimator_harness.parallel.flat_graph import Value
from estimator_harness.parallel.global_batch import BatchValues, Feeds, GlobalBatch
from estimator_harness.parallel.layouts import Partial, Rows
from estimator_harness.parallel.split_graph import Proposal, SplitGraph

# These bound the norm of the difference, relative to the tensor's own norm.
_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 5e-2
# A gradient that should be zero holds only rounding errors, so it is measured against the largest
# one.
_SHARE_OF_LARGEST = 1e-2
# If the batch can't be made smaller and its activations take more, only the forward pass is run.
_MAX_BYTES = 2**30
_HARMLESS = (
    *("VarHandleOp", "Variable", "ReadVariableOp", "ResourceGather", "Assert", "CheckNumerics"),
    *("HashTable", "MutableHashTable", "LookupTableFind", "LookupTableSize", "TensorArray"),
    *("Stack", "VarIsInitializedOp", "IsVariableInitialized", "DeepCopy"),
    # What these do is in their functions.
    *("If", "While", "Case", "StatefulPartitionedCall"),
)


class Unverifiable(Exception):
    """The model's results depend on an op that can't run twice. Its text says where."""


class Check:
    def __init__(
        self,
        batch: GlobalBatch,
        split: SplitGraph,
        proposal: Proposal,
        loss: tf.Tensor,
        collective: Collective,
        *,
        step_ops: set[tf.Operation],
        slices: int,
        is_compressed: bool,
    ) -> None:
        self._batch = batch
        self._collective = collective
        self._slices = slices
        inputs = [tensor for tensors in batch.tensors for tensor in tensors]
        is_fixed = any(tensors[0].shape.rank and tensors[0].shape[0] for tensors in batch.tensors)
        self._may_shrink = not is_fixed and proposal.axis == 0
        compared = {loss: split.flat.value(loss), **_exchanged(split, proposal, step_ops)}
        forward = ancestry.ancestors([loss], control=False)
        facts = proposal.plan.facts
        if not self._may_shrink and _activation_bytes(proposal) > _MAX_BYTES:
            compared = {tensor: value for tensor, value in compared.items() if tensor.op in forward}
        self._compared = list(compared)
        self.has_passed = False
        self._are_gradients = [
            tensor.dtype.is_floating
            and tensor.op not in forward
            and isinstance(facts[value].layout, Partial)
            for tensor, value in compared.items()
        ]
        has_halves = any(
            tensor.dtype in (tf.float16, tf.bfloat16) for op in step_ops for tensor in op.outputs
        )
        self._tolerance = _TOLERANCE_IN_16_BITS if has_halves or is_compressed else _TOLERANCE

        own = [field.tensors[0] for field in batch.fields] if batch.runs_on_own_rows else []
        self._whole_inputs = _placeholders_like(inputs)
        self._own_inputs = _placeholders_like(own)
        given = dict(zip([*inputs, *own], [*self._whole_inputs, *self._own_inputs], strict=True))
        self._other_inputs = _placeholders_like(batch.others)
        given.update(zip(batch.others, self._other_inputs, strict=True))
        self._plain = _without_effects(self._compared, given, has_collectives=False)
        twins = [split.twin(value) for value in compared.values()]
        self._split = _without_effects(twins, given, has_collectives=True)

    def mismatch(self, session: Session, values: BatchValues, feeds: Feeds) -> str | None:
        """Returns what is wrong, in a clause. All workers call it, and get the same answer."""
        count = self._batch.count_rows(values.whole)
        candidates = [values.whole]
        if self._may_shrink and count:
            # One slice's number of rows, so that the plain graph needs no more memory than a step.
            few = min(count, max(math.ceil(count / self._slices), 2 * self._slices))
            candidates.insert(0, self._batch.first_rows(values.whole, few))
        for rows in candidates:
            own = values.own if rows is values.whole else None
            given = {**feeds, **self._feeds(rows, own)}
            given.update(zip(self._other_inputs, values.others, strict=True))
            try:
                expected = session.run(self._plain, given)
            except tf.errors.OpError:  # It may need more rows, or else the step will fail too.
                expected = None
            if all(self._collective.all_gather_object("check's plain run", expected is not None)):
                return self._compare(session, given, expected)
        return None

    def _feeds(self, whole: list[Arrays], own: list[Arrays] | None) -> dict[tf.Tensor, Any]:
        flat = [array for arrays in whole for array in arrays]
        feeds = dict(zip(self._whole_inputs, flat, strict=True))
        rank, size = self._collective.rank, self._collective.size
        for index, tensor in enumerate(self._own_inputs):
            feeds[tensor] = own[index][0] if own else whole[index][0][rank::size]
        return feeds

    def _compare(self, session: Session, feeds: Feeds, expected: Sequence[Any]) -> str | None:
        try:
            cause = self._difference(expected, session.run(self._split, feeds))
            return next(
                filter(None, self._collective.all_gather_object("check's verdict", cause)), None
            )
        except (tf.errors.OpError, WorkerLost) as error:
            self._collective.reconnect()  # The others may be waiting for this worker's results.
            has_waited = any(map(is_collective_op, tf_errors.failed_nodes(error)))
            is_cause = isinstance(error, tf.errors.OpError) and not has_waited
            causes = self._collective.all_gather_object(
                "check's error", is_cause and tf_errors.gist(error)
            )
            return f"a trial on slices has failed ({next(filter(None, causes), 'no cause given')})"

    def _difference(self, expected: Sequence[Any], found: Sequence[Any]) -> str | None:
        pairs = zip(expected, self._are_gradients, strict=True)
        sums = (_norm(array) for array, is_gradient in pairs if is_gradient)
        floor = _SHARE_OF_LARGEST * max(sums, default=0)
        for index, (plain, split) in enumerate(zip(expected, found, strict=True)):
            least = floor if index else 0  # The first is the loss.
            if not self._agree(np.ravel(plain), np.ravel(split), least):
                place = provenance.user_line(self._compared[index].op)
                return f"slices gave another result at {place}"
        self.has_passed = True
        return None

    def _agree(self, plain: np.ndarray, split: np.ndarray, least_norm: float) -> bool:
        if plain.shape != split.shape:
            return False
        if plain.dtype.kind in "OSb":
            return bool(np.sum(plain != split) <= self._tolerance * plain.size)
        kind = plain.dtype if plain.dtype in (np.float64, np.complex64, np.complex128) else "f"
        plain = plain.astype(kind, copy=False)
        split = split.astype(kind, copy=False)
        # 16-bit floats overflow at other places, while a loss scale is still coming down.
        if self._tolerance == _TOLERANCE and (np.isfinite(plain) & ~np.isfinite(split)).any():
            return False
        both = np.isfinite(plain) & np.isfinite(split)
        gap = _norm(plain[both] - split[both])
        return gap <= self._tolerance * max(_norm(plain), least_norm)


def _placeholders_like(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.compat.v1.placeholder(tensor.dtype, tensor.shape) for tensor in tensors]


def _norm(values: Any) -> float:
    """Returns the norm of the finite values."""
    sizes = np.abs(np.ravel(values)).astype(np.float64)
    return float(np.linalg.norm(sizes[np.isfinite(sizes)]))


def _exchanged(
    split: SplitGraph, proposal: Proposal, step_ops: set[tf.Operation]
) -> dict[tf.Tensor, Value]:
    """The plain graph's tensors that the slices exchange, the gradients among them."""
    plain = {
        split.flat.value(tensor): tensor
        for op in ancestry.in_order(step_ops)
        if op in split.flat and op.graph.is_fetchable(op)
        for tensor in op.outputs
    }
    found = {}
    for task in proposal.exchanges:
        value = task.value
        while (
            value not in plain and value.node.type in ("Identity", "Reshape") and value.node.inputs
        ):
            value = value.node.inputs[0]
        if value in plain and not (value.node.is_nested or task.node.is_nested):
            found[plain[value]] = task.value
    return found


def _activation_bytes(proposal: Proposal) -> int:
    return sum(
        (value.tensor.shape.num_elements() or 0) * value.tensor.dtype.size
        for value, fact in proposal.plan.facts.items()
        if isinstance(fact.layout, Rows) and value.tensor.dtype.is_floating
    )


def _without_effects(
    results: Sequence[Any], inputs: dict[tf.Tensor, tf.Tensor], *, has_collectives: bool
) -> list[tf.Tensor]:
    sources = {tensor.op for tensor in inputs}
    needed = copying.needed_ops((result.op for result in results), sources.__contains__)
    used = {*results, *(tensor for op in needed for tensor in op.inputs)}
    idle = {op for op in needed if _has_effects(op) and not is_collective_op(op.name)}
    for op in needed:
        is_foreign = is_collective_op(op.name) and not has_collectives
        gives_values = any(out in used and out.dtype == out.dtype.base_dtype for out in op.outputs)
        if is_foreign or (op in idle and gives_values):
            raise Unverifiable(provenance.user_line(op))
    # A copy of a random op has a generator of its own, which starts where the other copy's does.
    fresh = (op for op in needed if random_ops.is_random(op.type) or "Enter" in op.type)
    changed = ancestry.descendants([*sources, *idle, *fresh], needed)

    def edit(op: tf.Operation, node: tf.compat.v1.NodeDef) -> None:
        if op not in idle:
            return
        is_relay = any(tensor in used for tensor in op.outputs)
        parents = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - sources
        # A relay keeps its first input, and both kinds keep their order among the changed ops.
        controls = [f"^{parent.name}" for parent in ancestry.in_order(parents & changed)]
        node.input[1 if is_relay else 0 :] = controls
        node.op = "RefIdentity" if is_relay else "NoOp"
        node.ClearField("attr")
        if is_relay:
            node.attr["T"].type = op.outputs[0].dtype.base_dtype.as_datatype_enum

    ops = [op for op in needed if op in changed]
    return copying.copy_ops(
        ops, results, lambda tensor: inputs.get(tensor, tensor), name="harness_trial", edit=edit
    )


def _has_effects(op: tf.Operation) -> bool:
    if op.type in ancestry.PYTHON_OPS and op.name.startswith(ancestry.BOOKKEEPING):
        return False
    if random_ops.is_random(op.type):
        return op_facts.is_in_v1_loop(op)  # Its turns draw in no fixed order.
    if any(tensor.dtype != tensor.dtype.base_dtype for tensor in op_facts.written_inputs(op)):
        return not op.type.startswith("Ref")
    stateful = (op_type for op_type in ancestry.op_types([op]) if op_facts.is_stateful(op_type))
    return not all(op_type.startswith(_HARMLESS) for op_type in stateful)
