"""What the loop needs from its workers. One worker is the simple case of many."""

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import tensorflow as tf

_Value = TypeVar("_Value")


class Collective(Protocol):
    """All workers must make the same calls, and run the ops that they return, together."""

    rank: int
    size: int
    local_rank: int
    host_count: int

    def exchange(self, value: _Value) -> list[_Value]:
        """Returns every worker's Python value, by rank, once all of them have called."""

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor": ...

    def concat(self, tensor: "tf.Tensor") -> "tf.Tensor":
        """Joins the workers' tensors, by rank, along their first dimension."""

    def broadcast(self, tensor: "tf.Tensor") -> "tf.Tensor":
        """The first worker's tensor."""

    def all_to_all(
        self, values: "tf.Tensor", counts: "tf.Tensor"
    ) -> tuple["tf.Tensor", "tf.Tensor"]:
        """Sends each worker its count of `values`, in turn. Returns what came, and its counts."""


class OneWorker:
    rank = local_rank = 0
    size: int = 1
    host_count = 1

    def exchange(self, value: _Value) -> list[_Value]:
        return [value]

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor":
        return tensor

    concat = broadcast = sum

    def all_to_all(
        self, values: "tf.Tensor", counts: "tf.Tensor"
    ) -> tuple["tf.Tensor", "tf.Tensor"]:
        return values, counts


class Rehearsal(OneWorker):
    """The first of `size` workers that all hold the same, for `check` to build their graphs."""

    def __init__(self, size: int) -> None:
        self.size = size

    def exchange(self, value: _Value) -> list[_Value]:
        return [value] * self.size
