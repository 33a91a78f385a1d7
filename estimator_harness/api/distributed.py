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
        """Every worker's value, by rank. It must pickle."""
        return vars(self)["_collective"].all_gather_object("context.distributed", stuff)

    def gather(self, stuff: _Value) -> list[_Value] | None:
        """The same, but None on every worker except rank 0."""
        values = self.allgather(stuff)
        return None if self.rank else values

    def broadcast(self, stuff: _Value) -> _Value:
        """Rank 0's value."""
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
