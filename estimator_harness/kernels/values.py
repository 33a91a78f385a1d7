"""Finds the tensors that are equal because the same ops compute them from the same tensors.

A wide and a deep column prepare the same ids, and an optimizer works its settings out anew for
each variable. TensorFlow merges neither inside a group, and the second not even outside one.
"""

from collections.abc import Collection, Hashable

import tensorflow as tf

_PURE_OPS = frozenset(
    {"AsString", "Bucketize", "Cast", "Equal", "ExpandDims", "Less", "LogicalOr", "Reshape"}
    | {"Select", "SparseFillEmptyRows", "StringToHashBucketFast", "ZerosLike"}
    | {"AddV2", "Mul", "RealDiv", "Sqrt", "Sub"}
)
_MAX_DEPTH = 16


class Values:
    def __init__(self, fed: Collection[str]) -> None:
        self._fed = fed
        self._by_key: dict[Hashable, tf.Tensor] = {}
        self._by_name: dict[str, tf.Tensor] = {}

    def first(self, tensor: tf.Tensor, depth: int = 0) -> tf.Tensor:
        """The first tensor that has been asked about, of those that equal this one."""
        if tensor.name not in self._by_name:
            same = tensor
            if depth < _MAX_DEPTH and tensor.name not in self._fed and _is_pure(tensor.op):
                inputs = [self.first(given, depth + 1).name for given in tensor.op.inputs]
                key = tensor.op.type, tensor.value_index, *_attributes(tensor.op), *inputs
                same = self._by_key.setdefault(key, tensor)
            self._by_name[tensor.name] = same
        return self._by_name[tensor.name]


def _is_pure(op: tf.Operation) -> bool:
    if op.control_inputs:
        return False
    if op.type == "Const":
        return bool(op.outputs[0].shape.num_elements() <= 4)
    return op.type in _PURE_OPS and not any(map(_may_change, op.inputs))


def _may_change(tensor: tf.Tensor) -> bool:
    """A reference variable's `read` is the variable's own memory."""
    source = tensor.op.inputs[0] if tensor.op.type == "Identity" else tensor
    return bool(source.dtype != source.dtype.base_dtype)


def _attributes(op: tf.Operation) -> list[tuple[str, bytes]]:
    attributes = op.node_def.attr
    public = sorted(name for name in attributes if not name.startswith("_"))
    return [(name, attributes[name].SerializeToString()) for name in public]
