"""The engines that carry the workers' messages and tensors: `local`, `mpi` and `horovod`."""

from estimator_harness.cluster.engines.choice import (
    FASTEST_FIRST,
    HOROVOD,
    LOCAL,
    MPI,
    PACKAGES,
    add_alike,
    choose,
    describe,
    problem,
)
from estimator_harness.cluster.engines.joining import (
    Invitation,
    before_sudden_exit,
    is_peer_failure,
    join_launched,
    joined,
    on_own_use,
)

__all__ = [
    "FASTEST_FIRST",
    "HOROVOD",
    "LOCAL",
    "MPI",
    "PACKAGES",
    "Invitation",
    "add_alike",
    "before_sudden_exit",
    "choose",
    "describe",
    "is_peer_failure",
    "join_launched",
    "joined",
    "on_own_use",
    "problem",
]
