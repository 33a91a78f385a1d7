"""Small operations that the helpers and decoders share."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def embedding_function(embedding: Any) -> Callable[[Any], tf.Tensor]:
    """`embedding` is a table, or already a function of ids."""
    return (
        embedding if callable(embedding) else functools.partial(v1.nn.embedding_lookup, embedding)
    )


def of_rank(rank: int, value: Any, name: str, dtype: Any = None) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype, name=name)
    if tensor.shape.rank not in (rank, None):
        kind = "a vector" if rank else "a scalar"
        raise ValueError(f"{name} must be {kind}, but has the shape {tensor.shape}.")
    return tensor


def swap_batch_and_time(tensor: tf.Tensor) -> tf.Tensor:
    """A tensor with fewer than two axes stays as it is."""
    if tensor.shape.rank is None:
        return tf.transpose(tensor, tf.concat([[1, 0], tf.range(2, tf.rank(tensor))], 0))
    if tensor.shape.rank < 2:
        return tensor
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def where_rows(is_chosen: tf.Tensor, chosen: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    result = v1.where(is_chosen, chosen, other)
    result.set_shape(other.shape)
    return result


def size_of(tensor: tf.Tensor, axis: int) -> Any:
    """A number if the graph knows it, and otherwise a tensor."""
    known = tf.compat.dimension_value(tensor.shape[axis])
    return tf.shape(tensor)[axis] if known is None else known


def check_cell(cell: Any) -> None:
    if not (callable(cell) and all(_has(cell, name) for name in ("state_size", "output_size"))):
        raise TypeError(f"`cell` must be an RNNCell, but is {cell!r}.")


def _has(value: object, name: str) -> bool:
    # The class is asked first, so that a property isn't computed.
    return hasattr(type(value), name) or hasattr(value, name)


def output_size(cell: Any, output_layer: Any) -> Any:
    """The shape of one row of a step's outputs."""
    if output_layer is None:
        return cell.output_size
    batched = tf.nest.map_structure(
        lambda size: tf.TensorShape([None]).concatenate(size), cell.output_size
    )
    return tf.nest.map_structure(
        lambda shape: shape[1:], output_layer.compute_output_shape(batched)
    )
