"""Gives rows to a signature that parses `tf.Example`s."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_harness.compat.tf_types import Session
from estimator_harness.errors import UsageError
from estimator_harness.graphs import ancestry
from estimator_harness.serving import example_features
from estimator_harness.serving.cells import Column
from estimator_harness.serving.example_features import Feature
from estimator_harness.serving.rows import Array, Rows, Values

_KINDS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}


class ExampleParser:
    """Stands for all ops that parse the signature's input."""

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        outputs: Collection[tf.Tensor],
        source: tf.Tensor,
        session: Session,
    ) -> None:
        """`source` is the session's input. `ops` and `outputs` may be in a copy of its graph."""
        self._source = source
        self._session = session
        self.features = [feature for op in ops for feature in example_features.of_parser(op)]
        by_name = collections.defaultdict(list)
        for feature in self.features:
            by_name[feature.name].append(feature)
        self.columns = [_column(name, features) for name, features in by_name.items()]
        needed = ancestry.ancestors(outputs)
        read = {tensor.name for op in needed for tensor in op.inputs}
        read |= {tensor.name for tensor in outputs}
        # The features that an output depends on. A parser may list others, such as a label.
        self.used = {
            feature.name
            for feature in self.features
            if any(tensor.name in read for tensor in feature.tensors)
        }
        self.can_bypass = self._is_bypass_safe(ops, outputs)
        defaults = [feature.default for feature in self.features if feature.default is not None]
        by_tensor = {default.name: default for default in defaults}
        self._defaults = session.run(by_tensor) if self.can_bypass else {}
        self._lengths: dict[str, tf.Tensor] = {}
        with session.graph.as_default():
            self._records = tf.compat.v1.placeholder(tf.string, [None])

    def _is_bypass_safe(self, ops: Sequence[tf.Operation], outputs: Collection[tf.Tensor]) -> bool:
        """Whether the parsers' results can be fed, and nothing else needs the records."""
        if ops[0].graph is not self._session.graph or self._source.shape.rank != 1:
            return False
        later = ancestry.ancestors(outputs, stop_at=ops)
        settings = ancestry.ancestors(tensor for op in ops for tensor in op.inputs[1:])
        return (
            all(feature.kind == "sparse" or feature.shape is not None for feature in self.features)
            and all(op.inputs[0].shape.rank == 1 for op in ops)
            and self._source.op not in later | settings
            and all(set(ops).isdisjoint(op.control_inputs) for op in later)
        )

    def lengths(self, rows: Rows, name: str) -> Array:
        """How many values of a feature each row has."""
        if rows.records is None:
            return rows.columns[name].lengths
        if name not in self._lengths:
            dtype = next(feature.values.dtype for feature in self.features if feature.name == name)
            with self._session.graph.as_default():
                parsed = tf.io.parse_example(self._records, {name: tf.io.RaggedFeature(dtype)})
                self._lengths[name] = parsed[name].row_lengths()
        return self._session.run(self._lengths[name], {self._records: rows.records})

    def results(self, rows: Rows) -> dict[tf.Tensor, Array]:
        """Returns what the parsers would. Serializing rows takes longer than most models do."""
        feed: dict[tf.Tensor, Array] = {}
        for feature in self.features:
            values = rows.columns[feature.name]
            if feature.shape is None or feature.default is None:
                feed |= zip(feature.tensors, _sparse_batch(values), strict=True)
            else:
                default = self._defaults[feature.default.name]
                feed[feature.values] = _dense_batch(values, feature.shape, default)
        return feed


def _column(name: str, features: list[Feature]) -> Column:
    """Returns a column that meets the demands of every parser that reads the feature."""
    dtypes = {feature.values.dtype for feature in features}
    shapes = [feature.shape for feature in features if feature.shape is not None]
    if len(dtypes) > 1 or len(set(map(math.prod, shapes))) > 1:
        raise UsageError(
            f"The signature parses '{name}' twice, with different types or sizes, so no row can "
            "have it. Export the model with one spec for it."
        )
    is_required = any(feature.is_required for feature in features)
    dtype = np.dtype(dtypes.pop().as_numpy_dtype)
    return Column(name, dtype, shapes[0] if shapes else None, is_required)


def _dense_batch(values: Values, shape: tuple[int, ...], default: Any) -> Array:
    count = len(values.offsets) - 1
    if values.flat.size == count * math.prod(shape):
        return values.flat.reshape(count, *shape)
    batch = np.empty((count, *shape), values.flat.dtype)
    batch[:] = np.asarray(default, batch.dtype).reshape(shape)
    batch[values.lengths > 0] = values.flat.reshape(-1, *shape)
    return batch


def _sparse_batch(values: Values) -> tuple[Array, Array, Array]:
    lengths = values.lengths
    indices = np.empty((len(values.flat), 2), np.int64)
    indices[:, 0] = np.repeat(np.arange(len(lengths)), lengths)
    indices[:, 1] = np.arange(len(indices)) - values.offsets[indices[:, 0]]
    return indices, values.flat, np.array([len(lengths), lengths.max()], np.int64)


def serialized(rows: Rows) -> Array:
    return np.array([_example(rows, index) for index in range(len(rows))], object)


def _example(rows: Rows, index: int) -> bytes:
    example = tf.train.Example()
    for name, values in rows.columns.items():
        own = values.flat[values.offsets[index] : values.offsets[index + 1]]
        if own.size:
            value_list = getattr(example.features.feature[name], _KINDS[own.dtype.kind])
            value_list.value.extend(own.tolist())
    return example.SerializeToString(deterministic=True)
