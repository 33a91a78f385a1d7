"""Finds where a loss adds up the rows of its batch.

A loss has three parts. The *row ops* compute something for each row, and their shapes have an
unknown dimension. The *reductions* add rows up, or count them. The *tail* makes the loss out of
those totals and of *leaves*, such as a weight penalty, that no batch reaches.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs import ancestry

_REDUCTIONS = frozenset({"Sum", "Mean", "L2Loss", "Size", "Shape"})
_ALONG_AXES = frozenset({"Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm"})
_OF_SHAPE = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_CONTROL_FLOW = re.compile(r"(Ref)?(Switch|Merge|Enter|Exit)|(Stateless)?(If|Case|While)")
_NORMALIZATION = re.compile(r"(?i)(^|/)moments(_\d+)?/")


class MixesRows(Exception):
    """The loss is no sum of what its rows give alone, or can't be shown to be."""

    def __init__(self, op: tf.Operation, deed: str = "works across the rows of a batch") -> None:
        super().__init__(f"the op '{op.name}' {deed}")


@dataclasses.dataclass
class LossParts:
    reductions: list[tf.Tensor] = dataclasses.field(default_factory=list)
    leaves: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # Each op comes after those that it reads.
    tail: list[tf.Operation] = dataclasses.field(default_factory=list)
    # The ops of batch normalization, which mix rows and are let through.
    normalizations: list[tf.Operation] = dataclasses.field(default_factory=list)


def parts_of(loss: tf.Tensor, sources: Collection[tf.Operation]) -> LossParts:
    """`sources` give the batch. A loss that has a value for each row is its own reduction."""
    ops = ancestry.ancestors([loss], control=False, stop_at=sources)
    from_batch = ancestry.fed_by(sources.__contains__, ops)
    parts, seen = LossParts(), set()

    def visit(tensor: tf.Tensor) -> None:
        op = tensor.op
        if tensor.ref() in seen or op in parts.tail:
            return
        seen.add(tensor.ref())
        if op not in from_batch or op.type == "Rank":
            parts.leaves.append(tensor)
        elif not any(each.op in from_batch and has_rows(each) for each in op.inputs):
            if _CONTROL_FLOW.fullmatch(op.type) or not _can_copy(op):
                raise MixesRows(op, "acts on the totals of a batch, and can't be copied")
            for each in op.inputs:
                visit(each)
            parts.tail.append(op)
        elif op.type in _REDUCTIONS and (op.type != "Shape" or _rows_lead(op.inputs[0], sources)):
            parts.reductions.append(tensor)
        else:
            raise MixesRows(op)

    if loss.op in from_batch and has_rows(loss):
        parts.reductions.append(loss)
        rows = [loss]
    else:
        visit(loss)
        rows = [each.op.inputs[0] for each in parts.reductions]
    row_ops = ancestry.ancestors(rows, control=False, stop_at=sources) & from_batch
    parts.normalizations = list(_check_rows(row_ops, sources))
    return parts


def has_rows(tensor: tf.Tensor) -> bool:
    return not tensor.shape.is_fully_defined()


def _can_copy(op: tf.Operation) -> bool:
    return op.type.startswith("CheckNumerics") or not internals.is_stateful(op.type)


def _rows_lead(tensor: tf.Tensor, sources: Collection[tf.Operation]) -> bool:
    """Whether only its first dimension depends on the number of rows."""
    if not tensor.shape.rank or tensor.shape[0] is not None:
        return False
    ops = ancestry.ancestors([tensor], control=False, stop_at=sources)
    from_batch = ancestry.fed_by(sources.__contains__, ops)
    orders = (tf.get_static_value(op.inputs[1]) for op in from_batch if op.type == "Transpose")
    is_in_order = all(each is not None and each[0] == 0 for each in orders)
    return is_in_order or tensor.shape[1:].is_fully_defined()


def _check_rows(
    ops: set[tf.Operation], sources: Collection[tf.Operation]
) -> Iterator[tf.Operation]:
    """Raises if a row's value may depend on other rows. Yields the batch normalizations."""
    normalizations = set(filter(_normalizes_batch, ops))
    statistics = {op for op in normalizations if op.type in _ALONG_AXES}
    of_shape = {op for op in ops if op.type in _OF_SHAPE}
    from_values = ancestry.fed_by(sources.__contains__, ops, stop_at=of_shape | statistics)
    from_counts = ancestry.fed_by(lambda op: _counts_rows(op, from_values), ops - from_values)
    for op in ancestry.in_order(ops - set(sources)):
        is_float = bool(op.outputs) and op.outputs[0].dtype.is_floating
        if op in normalizations:
            yield op
        elif is_float and op in from_values:
            _check_row_op(op, from_values)
        elif is_float and op.type == "Cast" and op in from_counts and not has_rows(op.outputs[0]):
            raise MixesRows(op, "puts the batch size into each row")


def _check_row_op(op: tf.Operation, from_values: set[tf.Operation]) -> None:
    result = op.outputs[0]
    if op.type == "L2Loss" or (op.type in _ALONG_AXES and not has_rows(result)):
        raise MixesRows(op)
    if op.type in (*_ALONG_AXES, "Cumsum") and _takes_first_axis(op):
        raise MixesRows(op)
    if op.type == "MatMul" and all(each.op in from_values for each in op.inputs):
        raise MixesRows(op)
    if (result.shape.rank or 0) > 1 and (result.shape[0] or 0) > 1:
        if op.type == "Reshape" and op.inputs[0].shape.rank and op.inputs[0].shape[0] is None:
            raise MixesRows(op, "has a fixed batch size")
        if not has_rows(result):
            raise MixesRows(op, "has a fixed batch size")


def _takes_first_axis(op: tf.Operation) -> bool:
    axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    return axes is not None and any(axis in (0, -(rank or 0)) for axis in np.ravel(axes))


def _normalizes_batch(op: tf.Operation) -> bool:
    if op.type.startswith("FusedBatchNorm"):
        return bool(op.get_attr("is_training"))
    return op.type == "Mean" and bool(_NORMALIZATION.search(op.name)) and _takes_first_axis(op)


def _counts_rows(op: tf.Operation, from_values: set[tf.Operation]) -> bool:
    if op.type == "Size":
        return op.inputs[0].op in from_values
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return False
    return np.ravel(tf.get_static_value(op.inputs[1])).tolist() == [0]
