"""Starts an engine in a worker's process. The modules that import TensorFlow are imported late."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from estimator_harness.cluster import jobs
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.engines import gloo, local_transport, mpi_process
from estimator_harness.cluster.engines.choice import HOROVOD, MPI
from estimator_harness.cluster.engines.transport import Transport
from estimator_harness.cluster.jobs import Job
from estimator_harness.cluster.signing import SecretStore
from estimator_harness.compat.patches import patching, table
from estimator_harness.compat.private.errors import failed_nodes
from estimator_harness.errors import UsageError, WorkerLost
from estimator_harness.graphs.names import is_collective_op


class Invitation(TypedDict):
    """What our launcher tells a worker, so that it can join the others."""

    engine: str
    size: int
    # In hexadecimal.
    secret: str
    timeout_secs: float
    # For the local engine: the fields of an Endpoint.
    endpoint: dict[str, Any] | None


def join_launched(invitation: Invitation, on_arrival: Callable[[], None]) -> Collective:
    """Joins the workers that our own launcher has started. Returns once all have joined.

    `on_arrival` is called whenever this worker is about to wait for the others.
    """
    engine = invitation["engine"]
    secret = bytes.fromhex(invitation["secret"])
    if engine != HOROVOD:
        return _python_workers(engine, connect(invitation, on_arrival), secret)
    from estimator_harness.cluster.engines.horovod import HorovodWorkers

    return HorovodWorkers(gloo.interface_variable(os.environ), secret, on_arrival)


def connect(invitation: Invitation, on_arrival: Callable[[], None]) -> Transport:
    """Opens the transport of the local or the MPI engine."""
    if fields := invitation["endpoint"]:
        endpoint = local_transport.Endpoint(**fields)
        return local_transport.LocalTransport(endpoint, invitation["timeout_secs"], on_arrival)
    return mpi_process.connect(invitation["size"], invitation["timeout_secs"], on_arrival)


@contextlib.contextmanager
def joined(job: Job, engine: str, store: SecretStore, timeout_secs: float) -> Iterator[Collective]:
    """Joins the tasks of a job that another launcher has started."""
    if engine == HOROVOD:  # It stays started, since the user's program may use it too.
        yield _join_horovod(job, store, timeout_secs)
    else:
        transport = mpi_process.connect(job.size, timeout_secs, lambda: None)
        try:
            yield _python_workers(MPI, transport, store)
        finally:
            transport.leave()


def _python_workers(engine: str, transport: Transport, secret: bytes | SecretStore) -> Collective:
    # Imported after MPI's start, which blocks all threads until every rank has reached it.
    from estimator_harness.cluster.engines.python_workers import PythonWorkers

    return PythonWorkers(engine, transport, secret)


def _join_horovod(job: Job, store: SecretStore, timeout_secs: float) -> Collective:
    from estimator_harness.cluster.engines import horovod

    is_started = job.launcher == jobs.HOROVODRUN or (
        job.launcher == jobs.MPIRUN and horovod.has_mpi()
    )
    if not is_started and job.chief is None:
        raise UsageError(
            "The first address of the cluster in TF_CONFIG is not HOST:PORT. Correct it."
            if job.launcher == jobs.TF_CONFIG
            else "This job was started by mpirun, but Horovod was built without MPI. Set "
            "engine=mpi, or run: estimator-harness install-horovod --mpi"
        )
    variables = {} if is_started else gloo.variables_for(job, store, timeout_secs)
    workers = horovod.HorovodWorkers(variables, store, lambda: None)
    if workers.size != job.size:
        raise UsageError(
            f"This process is {job.describe()}, but Horovod finds {workers.size}. Start the job "
            "with the launcher of the MPI that Horovod was built with."
        )
    return workers


def finalize_mpi() -> None:
    """Call it before `os._exit`, or else mpirun takes the exit for a crash and kills the others."""
    mpi_process.end()


def on_user_horovod_init(call: Callable[[], None]) -> None:
    """Makes the user's own `hvd.init()` run `call` instead. Use it after joining."""
    patching.install(table.SCRIPT_HOROVOD, lambda _: lambda *args, **kwargs: call())


def is_peer_failure(error: BaseException) -> bool:
    """Whether an error only says that some other worker has gone."""
    return isinstance(error, WorkerLost) or any(map(is_collective_op, failed_nodes(error)))
