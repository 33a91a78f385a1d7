"""The op with which a signature parses `tf.Example`s, and two ways to give it rows."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.graphs import ancestry
from estimator_harness.serving.cells import Column
from estimator_harness.serving.rows import Array, Rows, Values

_PASSING_ON = ("Identity", "Reshape", "ExpandDims", "Squeeze")
_KINDS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}


def find(tensor: tf.Tensor) -> tf.Operation | None:
    for op in tensor.consumers() if tensor.dtype == tf.string else ():
        if op.type in ("ParseExample", "ParseExampleV2") and op.inputs[0] is tensor:
            return op
        if op.type in _PASSING_ON and (parser := find(op.outputs[0])):
            return parser
    return None


class ExampleParser:
    def __init__(
        self, op: tf.Operation, source: tf.Tensor, outputs: Iterable[tf.Tensor], session: Any
    ) -> None:
        """`source` is the signature's input, and `outputs` are its outputs."""
        self._source = source
        dense_types = op.get_attr("Tdense")
        defaults = op.inputs[len(op.inputs) - len(dense_types) :]
        sparse, dense, ragged = _feature_names(op, session)
        results = iter(op.outputs)
        indices, values, shapes = ([next(results) for _ in sparse] for _ in range(3))
        self._sparse = dict(zip(sparse, zip(indices, values, shapes, strict=True), strict=True))
        self._dense = {name: next(results) for name in dense}
        varying = dict(zip([*sparse, *ragged], [*values, *results], strict=False))
        # The tensor that holds each feature's values.
        self.tensors = self._dense | varying
        self._defaults = session.run(dict(zip(dense, defaults, strict=True)))
        self._shapes = dict(
            zip(dense, map(tf.TensorShape, op.get_attr("dense_shapes")), strict=True)
        )
        self.columns = [self._column(name, tensor) for name, tensor in self.tensors.items()]
        ops = ancestry.ancestors(outputs, stop_at=[op])
        self._can_bypass = (
            not ragged
            and all(shape.is_fully_defined() for shape in self._shapes.values())
            and source.shape.rank == op.inputs[0].shape.rank == 1
            and source.op not in ops
            and not any(op in each.control_inputs for each in ops)
        )

    def _column(self, name: str, tensor: tf.Tensor) -> Column:
        dtype, shape = np.dtype(tensor.dtype.as_numpy_dtype), self._shapes.get(name)
        if shape is None or not shape.is_fully_defined():
            return Column(name, dtype, None, is_required=False)
        return Column(name, dtype, tuple(shape.as_list()), not np.size(self._defaults[name]))

    def feed(self, rows: Rows) -> dict[tf.Tensor, Array]:
        """If it can, what the op would return, since serializing takes longer than most models."""
        if not self._can_bypass:
            examples = [_example(rows, index) for index in range(len(rows))]
            return {self._source: np.array(examples, object)}
        feed = {t: self._dense_batch(name, rows.columns[name]) for name, t in self._dense.items()}
        for name, tensors in self._sparse.items():
            feed |= zip(tensors, _sparse_batch(rows.columns[name]), strict=True)
        return feed

    def _dense_batch(self, name: str, values: Values) -> Array:
        shape, count = self._shapes[name].as_list(), len(values.offsets) - 1
        if values.flat.size == count * math.prod(shape):
            return values.flat.reshape(count, *shape)
        batch = np.empty((count, *shape), values.flat.dtype)
        batch[:] = np.asarray(self._defaults[name], batch.dtype).reshape(shape)
        batch[values.lengths > 0] = values.flat.reshape(-1, *shape)
        return batch


def _feature_names(op: tf.Operation, session: Any) -> list[list[str]]:
    """Those of the sparse, the dense and the ragged features."""
    if op.type == "ParseExampleV2":
        keys = op.inputs[2:5]
    else:
        inputs, sparse, dense = op.inputs[2:], op.get_attr("Nsparse"), op.get_attr("Ndense")
        keys = [inputs[:sparse], inputs[sparse : sparse + dense], []]
    return [[key.decode() for key in each] for each in session.run(list(keys))]


def _sparse_batch(values: Values) -> tuple[Array, Array, Array]:
    lengths = values.lengths
    indices = np.empty((len(values.flat), 2), np.int64)
    indices[:, 0] = np.repeat(np.arange(len(lengths)), lengths)
    indices[:, 1] = np.arange(len(indices)) - values.offsets[indices[:, 0]]
    return indices, values.flat, np.array([len(lengths), lengths.max()], np.int64)


def _example(rows: Rows, index: int) -> bytes:
    example = tf.train.Example()
    for name, values in rows.columns.items():
        if (own := values.flat[values.offsets[index] : values.offsets[index + 1]]).size:
            getattr(example.features.feature[name], _KINDS[own.dtype.kind]).value.extend(
                own.tolist()
            )
    return example.SerializeToString()
