"""The combiners of sparse lookups, whose entries say to which row each belongs.

The entries are whole. A slice picks those of its own rows, and numbers their rows anew.
"""

import tensorflow as tf

from estimator_harness.parallel.facts import Decision, Fact, NoRule, OpView, static_dims
from estimator_harness.parallel.flat_graph import Node
from estimator_harness.parallel.layouts import Partial, Partition, Rows
from estimator_harness.parallel.sizes import ONE, Size
from estimator_harness.parallel.slices import Dealing, kept_if

_COMBINERS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
OPS = (*_COMBINERS, *(f"{combiner}Grad" for combiner in _COMBINERS))


def decide(op: OpView) -> Decision:
    node = op.node
    (value,) = node.outputs
    dims = static_dims(value, [None, *op.dims(0)[1:]])
    if node.is_nested or dims is None:
        raise NoRule
    if op.type in _COMBINERS:
        count = Size.unknown(f"{value.name}[0]")
        rows = Rows(0, Partition(count, node.inputs[2], is_of_segments=True))
        return Decision((None,) * 3, (Fact(dims, rows, is_light=False),), is_sliced=True)
    given = op.rows(0)
    if given is None or (given.axis, given.outer, given.inner) != (0, ONE, ONE):
        raise NoRule
    fact = Fact(dims, Partial(given.partition), is_light=False)
    return Decision((given, None, None, None), (fact,), is_sliced=True)


def count(segment_ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.maximum(tf.reduce_max(segment_ids), -1), tf.int32) + 1


def on_slice(node: Node, inputs: list[tf.Tensor], dealing: Dealing) -> tf.Tensor:
    values, indices, segment_ids, *rest = inputs
    offsets = tf.cast(segment_ids, tf.int32) - dealing.start
    stride = 1 if dealing.stride is None else dealing.stride
    rows = offsets // stride
    is_own = (offsets >= 0) & (rows < dealing.count) & tf.equal(rows * stride, offsets)
    own = tf.reshape(tf.where(is_own), [-1])
    entries = {"indices": tf.gather(indices, own), "segment_ids": tf.gather(rows, own)}
    if node.type in _COMBINERS:
        combine = getattr(tf.raw_ops, f"{node.type}WithNumSegments")
        return combine(data=values, num_segments=dealing.count, **entries)
    gradient = getattr(tf.raw_ops, node.type)(grad=values, output_dim0=rest[0], **entries)
    return kept_if(tf.size(own) > 0, gradient)  # With no entries, the kernel writes nothing.
