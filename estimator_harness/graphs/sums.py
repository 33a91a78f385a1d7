"""Fixes the order in which a graph adds three tensors or more.

AddN starts with the first input that no other op still needs, so that it can reuse its memory.
Which one that is depends on how the threads happen to run, and the order changes the last bits.
"""

import tensorflow as tf

from estimator_harness.compat.private import graph_edits

_SUMS = ("Add", "AddV2", "AddN")
_SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")


def fix_order(ops: set[tf.Operation]) -> None:
    sums = {op for op in ops if _is_inexact_sum(op)}
    for root in sums:
        if root.type == "AddN" and len(root.inputs) > 2:
            graph_edits.never_reuse_inputs(root)
            graph_edits.never_merge_sum(root)
        elif not _is_inner(root, sums):
            # Grappler would make one AddN of these.
            tree, terms = _tree(root, sums)
            if len(terms) > 2 and sum(map(_is_shared, terms)) > 1:
                for op in tree:
                    graph_edits.never_merge_sum(op)


def _is_inexact_sum(op: tf.Operation) -> bool:
    return op.type in _SUMS and (op.outputs[0].dtype.is_floating or op.outputs[0].dtype.is_complex)


def _is_inner(op: tf.Operation, sums: set[tf.Operation]) -> bool:
    readers = _readers(op.outputs[0])
    return len(readers) == 1 and readers[0] in sums and len(readers[0].inputs) == 2


def _tree(
    root: tf.Operation, sums: set[tf.Operation]
) -> tuple[list[tf.Operation], list[tf.Tensor]]:
    """The sums that serve `root` alone, with `root` itself, and the terms that they add up."""
    tree = [root]
    terms = []
    for op in tree:
        for tensor in op.inputs:
            if tensor.op in sums and len(tensor.op.inputs) == 2 and _is_inner(tensor.op, sums):
                tree.append(tensor.op)
            else:
                terms.append(tensor)
    return tree, terms


def _is_shared(tensor: tf.Tensor) -> bool:
    return len(_readers(tensor)) > 1


def _readers(tensor: tf.Tensor) -> list[tf.Operation]:
    return [op for op in tensor.consumers() if op.type not in _SHAPE_READERS]
