"""Finds where a loss adds up the rows of its batch.

A loss has three parts. The *row ops* compute something for each row, and their shapes have an
unknown dimension. The *reductions* add rows up, or count them. The *tail* makes the loss out of
those totals and of *leaves*, such as a weight penalty, that no batch reaches.
"""

import dataclasses
import re
from collections.abc import Collection

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs import ancestry, row_mixing
from estimator_harness.graphs.row_mixing import MixesRows, has_rows

_REDUCTIONS = frozenset({"Sum", "Mean", "L2Loss", "Size", "Shape"})
_CONTROL_FLOW = re.compile(r"(Ref)?(Switch|Merge|Enter|Exit)|(Stateless)?(If|Case|While)")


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
    parts.normalizations = list(row_mixing.check(row_ops, sources))
    return parts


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
