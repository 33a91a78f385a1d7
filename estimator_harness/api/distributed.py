"""A worker's place among the others: `context.distributed`."""

import dataclasses
from typing import TypeVar

from estimator_harness.cluster.collective import Collective

_Value = TypeVar("_Value")


@dataclasses.dataclass(frozen=True)
class Distributed:
    """All workers must make the same calls of `allgather`, `gather` and `broadcast`."""

    rank: int
    size: int
    local_rank: int
    collective: dataclasses.InitVar[Collective]

    def __post_init__(self, collective: Collective) -> None:
        object.__setattr__(self, "_collective", collective)

    def __deepcopy__(self, memo: object) -> "Distributed":
        return self  # Estimator copies its `params`, which may hold this.

    def allgather(self, stuff: _Value) -> list[_Value]:
        """Returns every worker's value, by rank. The value must pickle."""
        return vars(self)["_collective"].all_gather_object("context.distributed", stuff)

    def gather(self, stuff: _Value) -> list[_Value] | None:
        """Returns every worker's value on rank 0, and None on the others."""
        values = self.allgather(stuff)
        return None if self.rank else values

    def broadcast(self, stuff: _Value) -> _Value:
        """Returns rank 0's value."""
        return self.allgather(stuff)[0]

    # Determined's spellings.

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        return vars(self)["_collective"].host_count
