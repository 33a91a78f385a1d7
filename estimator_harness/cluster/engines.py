"""The engines that carry the workers' messages and gradients. Horovod is the one so far."""

from collections.abc import Callable

from estimator_harness.cluster import horovod_build
from estimator_harness.cluster.collective import Collective, is_collective_op
from estimator_harness.compat.errors import failed_nodes
from estimator_harness.errors import UsageError, WorkerLost

_BUILT_WITH = """
import estimator_harness, horovod.tensorflow as hvd
print(", ".join(name for name in ("gloo", "mpi", "nccl") if getattr(hvd, name + "_built")()))
"""


def join(on_arrival: Callable[[], None] = lambda: None) -> Collective:
    """Joins the job that this process was started in, and returns once all workers have.

    `on_arrival` is called whenever this worker is about to wait for the others.
    """
    from estimator_harness.cluster.horovod import HorovodWorkers  # Which imports TensorFlow.

    return HorovodWorkers(on_arrival)


def on_own_use(call: Callable[[], None]) -> None:
    """After `join`: makes this call if the user's code starts the engine for itself."""
    from estimator_harness.cluster import horovod

    horovod.on_own_init(call)


def is_peer_failure(error: BaseException) -> bool:
    """Whether an error only says that some other worker has gone."""
    return isinstance(error, WorkerLost) or any(map(is_collective_op, failed_nodes(error)))


def describe(ask: Callable[[str, str, str], str]) -> dict[str, str]:
    """Facts for `doctor`, or a UsageError if there is no engine.

    `ask(program, library, fix)` runs a program in a process of its own, and returns its answer.
    """
    if absent := horovod_build.problem():
        raise UsageError(" ".join(filter(None, [f"{absent}.", horovod_build.missing_build_tool()])))
    fix = "Run: estimator-harness install-horovod"
    return {"horovod engines": ask(_BUILT_WITH, "Horovod", fix)}
