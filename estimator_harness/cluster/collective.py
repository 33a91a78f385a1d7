"""What the loop needs from its workers. One worker is the simple case of many."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from estimator_harness.compat.tf_types import SessionConfig
from estimator_harness.errors import InconsistentState

if TYPE_CHECKING:
    import tensorflow as tf

_Value = TypeVar("_Value")


def values_of(messages: list[tuple[str, _Value]]) -> list[_Value]:
    """Returns the values of the workers' (tag, value) pairs, after checking that the tags match."""
    tags = [tag for tag, _ in messages]
    for rank, tag in enumerate(tags):
        if tag != tags[0]:
            raise InconsistentState(
                f"The workers are out of step: worker 0 is at '{tags[0]}', and worker {rank} at "
                f"'{tag}'. All of them must make the same calls of context.distributed."
            )
    return [value for _, value in messages]


class Collective(Protocol):
    """All workers must make the same calls, and run the ops that they return, together."""

    rank: int
    size: int
    local_rank: int
    host_count: int
    # The config's name for what carries the messages, or None if there are none.
    engine: str | None

    def all_gather_object(self, tag: str, value: _Value) -> list[_Value]:
        """Returns every worker's Python value, by rank, once all of them have called.

        `tag` says what the message is, so that workers that are out of step get an error.
        """

    def broadcast_object(self, tag: str, value: _Value) -> _Value:
        """Returns rank 0's value. The other workers' values are not sent."""
        return self.all_gather_object(tag, value if self.rank == 0 else cast(_Value, None))[0]

    def barrier(self, tag: str) -> None:
        """Returns once every worker has called."""
        self.all_gather_object(tag, None)

    def reconnect(self) -> None:
        """Ends the others' collective calls with WorkerLost, and waits until they call it too."""

    def close(self) -> None: ...

    def prepare_session(self, graph: "tf.Graph", session_config: SessionConfig) -> None:
        """Changes a ConfigProto as the graph's collective ops need, once all of them are built."""

    def all_reduce(self, tensor: "tf.Tensor") -> "tf.Tensor": ...

    def all_gather(self, tensors: Sequence["tf.Tensor"]) -> list["tf.Tensor"]:
        """Joins the workers' values of each tensor, by rank, along their first dimension."""

    def broadcast(self, tensors: Sequence["tf.Tensor"]) -> list["tf.Tensor"]:
        """Returns rank 0's values. The session run must have no other collective op."""

    def all_to_all(
        self, values: "tf.Tensor", counts: "tf.Tensor"
    ) -> tuple["tf.Tensor", "tf.Tensor"]:
        """Sends the next `counts[rank]` values to each rank. Returns what came, and its counts."""


class OneWorker(Collective):
    rank = local_rank = 0
    size: int = 1
    host_count = 1
    engine: str | None = None

    def all_gather_object(self, tag: str, value: _Value) -> list[_Value]:
        return [value]

    def reconnect(self) -> None:
        pass

    close = reconnect

    def prepare_session(self, graph: "tf.Graph", session_config: SessionConfig) -> None:
        pass

    def all_reduce(self, tensor: "tf.Tensor") -> "tf.Tensor":
        return tensor

    def all_gather(self, tensors: Sequence["tf.Tensor"]) -> list["tf.Tensor"]:
        return list(tensors)

    broadcast = all_gather

    def all_to_all(
        self, values: "tf.Tensor", counts: "tf.Tensor"
    ) -> tuple["tf.Tensor", "tf.Tensor"]:
        return values, counts


class DryRunCollective(OneWorker):
    """Acts as rank 0 of `size` identical workers, so that `check` can build their graphs."""

    def __init__(self, size: int) -> None:
        self.size = size

    def all_gather_object(self, tag: str, value: _Value) -> list[_Value]:
        return [value] * self.size

    def all_gather(self, tensors: Sequence["tf.Tensor"]) -> list["tf.Tensor"]:
        import tensorflow as tf

        return [tf.concat([tensor] * self.size, 0) for tensor in tensors]
