"""A copy in memory of what a Saver would write, so that training can go on during the write."""

from typing import Any

import tensorflow as tf

from estimator_harness.compat import internals
from estimator_harness.graphs import ancestry

# A smaller checkpoint is written in a few hundredths of a second, and training waits for that.
LARGE_BYTES = 2**24


class Snapshot:
    def __init__(self, saves: list[tf.Operation]) -> None:
        """`saves` are a Saver's SaveV2 ops."""
        tensors = [tensor for op in saves for tensor in op.inputs[3:]]
        with tf.compat.v1.name_scope(f"{ancestry.BOOKKEEPING}_snapshot"), tf.device("/CPU:0"):
            stores = [_store(each.dtype.base_dtype) for each in tensors]
            pairs = list(zip(stores, tensors, strict=True))
            self._take = [
                tf.raw_ops.AssignVariableOp(resource=store, value=_unchanging(tensor))
                for store, tensor in pairs
            ]
            self._prefix = tf.compat.v1.placeholder(tf.string, [])
            write = tf.raw_ops.SaveV2(
                prefix=self._prefix,
                tensor_names=tf.concat([op.inputs[1] for op in saves], 0),
                shape_and_slices=tf.concat([op.inputs[2] for op in saves], 0),
                tensors=[
                    tf.raw_ops.ReadVariableOp(resource=store, dtype=tensor.dtype.base_dtype)
                    for store, tensor in pairs
                ],
            )
            with tf.control_dependencies([write]):
                self._write = [tf.raw_ops.DestroyResourceOp(resource=each) for each in stores]

    @classmethod
    def of(cls, saver: Any) -> "Snapshot | None":
        """None if the model is small, or if its Saver writes in a way of its own."""
        size = sum(
            (each.shape.num_elements() or 0) * each.dtype.base_dtype.size
            for each in tf.compat.v1.global_variables()
        )
        is_stock = getattr(saver.save, "__func__", None) is tf.compat.v1.train.Saver.save
        if size < LARGE_BYTES or not is_stock:
            return None
        saver.build()
        saving = ancestry.ancestors([ancestry.op_of(saver.saver_def.save_tensor_name)])
        saves = ancestry.in_order(op for op in saving if op.type == "SaveV2")
        return cls(saves) if saves else None

    def take(self, session: Any) -> None:
        session.run(self._take)

    def write(self, session: Any, prefix: str) -> None:
        """Frees the copy. It takes none of the threads that run the steps."""
        session.run(self._write, {self._prefix: prefix}, internals.on_calling_thread())


def _store(dtype: tf.DType) -> tf.Tensor:
    name = tf.compat.v1.get_default_graph().unique_name("copy")
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=name)


def _unchanging(tensor: tf.Tensor) -> tf.Tensor:
    """A resource variable that has been read copies itself before its next change.

    Reference variables and some tables hand out memory that they go on changing.
    """
    source = tensor.op
    while source.type == "Identity":
        source = source.inputs[0].op
    needs_copy = source.type != "ReadVariableOp" and tensor.dtype != tf.variant
    return tf.raw_ops.DeepCopy(x=tensor) if needs_copy else tensor
