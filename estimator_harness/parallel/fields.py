"""The dense, sparse and ragged tensors of a batch, and how their values are joined and cut."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_Array = np.ndarray[Any, Any]
# The values of a field's tensors.
Arrays = list[_Array]


class CannotJoin(Exception):
    """A field's parts can't be joined. The message completes a sentence about the field."""


@dataclasses.dataclass(frozen=True)
class Dense:
    name: str
    tensors: list[tf.Tensor]
    axis: int = 0
    # The value with which the input pads it to its batch's widest row, if it does.
    padding: Any = None

    def assemble(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return tensors[0]

    def joined_shapes(self, parts: int | None) -> list[tf.TensorShape]:
        shape = self.tensors[0].shape
        if shape.rank is None:
            return [shape]
        dims = shape.as_list()
        if dims[self.axis]:
            dims[self.axis] = dims[self.axis] * parts if parts else None
        return [tf.TensorShape(dims)]

    def count(self, arrays: Arrays) -> int | None:
        return arrays[0].shape[self.axis] if arrays[0].ndim > self.axis else None

    def take(self, arrays: Arrays, rows: _Array) -> Arrays:
        return [arrays[0].take(rows, self.axis)]

    def concat(self, parts: Sequence[Arrays]) -> Arrays:
        arrays = [part[0].swapaxes(0, self.axis) for part in parts]
        shapes = sorted({array.shape[1:] for array in arrays})
        if len(shapes) > 1:
            if self.padding is None:
                raise CannotJoin(f"has rows of the shapes {shapes[0]} and {shapes[-1]}")
            arrays = [_padded(array, np.max(shapes, 0), self.padding) for array in arrays]
        return [np.concatenate(arrays).swapaxes(0, self.axis)]


def _padded(array: _Array, shape: _Array, value: Any) -> _Array:
    padded = np.full([len(array), *shape], value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@dataclasses.dataclass(frozen=True)
class Sparse:
    name: str
    # Its indices, values and dense shape.
    tensors: list[tf.Tensor]
    shape: tf.TensorShape
    # How many batches are joined, if that and their sizes are fixed.
    parts: int | None

    def assemble(self, tensors: Sequence[tf.Tensor]) -> tf.SparseTensor:
        sparse = tf.SparseTensor(*tensors)
        if self.shape.rank:
            sparse.set_shape(
                [self.parts and self.shape[0] and self.shape[0] * self.parts, *self.shape[1:]]
            )
        return sparse

    def joined_shapes(self, parts: int | None) -> list[tf.TensorShape]:
        rank = self.shape.rank
        return [tf.TensorShape(dims) for dims in ([None, rank], [None], [rank])]

    def count(self, arrays: Arrays) -> int | None:
        return int(arrays[2][0]) if arrays[2].size else None

    def take(self, arrays: Arrays, rows: _Array) -> Arrays:
        indices, values, shape = arrays
        places = np.full(shape[0], -1)
        places[rows] = np.arange(len(rows))
        indices = np.column_stack([places[indices[:, 0]], indices[:, 1:]])
        order = np.argsort(indices[:, 0], kind="stable")
        order = order[indices[order, 0] >= 0]
        return [indices[order], values[order], np.array([len(rows), *shape[1:]])]

    def concat(self, parts: Sequence[Arrays]) -> Arrays:
        indices, values, shapes = zip(*parts, strict=True)
        starts = np.cumsum([0, *(shape[0] for shape in shapes)])
        moved = [
            np.column_stack([part[:, 0] + start, part[:, 1:]])
            for part, start in zip(indices, starts[:-1], strict=True)
        ]
        shape = np.array([starts[-1], *np.max(shapes, 0)[1:]])
        return [np.concatenate(moved), np.concatenate(values), shape]


@dataclasses.dataclass(frozen=True)
class Ragged:
    name: str
    # Its flat values, and then its row splits from the outermost.
    tensors: list[tf.Tensor]

    def assemble(self, tensors: Sequence[tf.Tensor]) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_nested_row_splits(tensors[0], tensors[1:], validate=False)

    def joined_shapes(self, parts: int | None) -> list[tf.TensorShape]:
        return [tf.TensorShape([None]).concatenate(tensor.shape[1:]) for tensor in self.tensors]

    def count(self, arrays: Arrays) -> int | None:
        return len(arrays[1]) - 1

    def take(self, arrays: Arrays, rows: _Array) -> Arrays:
        taken = []
        for splits in arrays[1:]:
            lengths = splits[rows + 1] - splits[rows]
            taken.append(_splits_of(lengths))
            rows = np.repeat(splits[rows] - taken[-1][:-1], lengths) + np.arange(taken[-1][-1])
        return [arrays[0][rows], *taken]

    def concat(self, parts: Sequence[Arrays]) -> Arrays:
        values, *levels = zip(*parts, strict=True)
        lengths = (np.concatenate([np.diff(splits) for splits in level]) for level in levels)
        return [np.concatenate(values), *map(_splits_of, lengths)]


def _splits_of(lengths: _Array) -> _Array:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(lengths.dtype)


Field = Dense | Sparse | Ragged


def in_turns(counts: Sequence[int]) -> _Array:
    """The order of the workers' joined rows that undoes `Dataset.shard`, if their counts allow."""
    workers, total = len(counts), sum(counts)
    dealt = [np.arange(rank, total, workers) for rank in range(workers)]
    is_dealt = [*map(len, dealt)] == list(counts)
    return np.argsort(np.concatenate(dealt)) if is_dealt else np.arange(total)
