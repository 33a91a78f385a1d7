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
    finalize_mpi,
    is_peer_failure,
    join_launched,
    joined,
    on_user_horovod_init,
)

__all__ = [
    "FASTEST_FIRST",
    "HOROVOD",
    "LOCAL",
    "MPI",
    "PACKAGES",
    "Invitation",
    "add_alike",
    "choose",
    "describe",
    "finalize_mpi",
    "is_peer_failure",
    "join_launched",
    "joined",
    "on_user_horovod_init",
    "problem",
]
