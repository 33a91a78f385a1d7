"""The engines that carry the workers' messages and gradients: which one to use, and its start."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator

import wrapt

from estimator_harness.cluster import gloo, horovod_build, jobs, mpi_process, mpirun
from estimator_harness.cluster.collective import Collective
from estimator_harness.cluster.jobs import Job
from estimator_harness.compat.errors import failed_nodes
from estimator_harness.errors import UsageError, WorkerLost
from estimator_harness.graphs.names import is_collective_op

MPI, HOROVOD = "mpi", "horovod"
FASTEST_FIRST = (MPI, HOROVOD)

_HOROVOD_FACTS = """
import estimator_harness, horovod.tensorflow as hvd
print(", ".join(name for name in ("gloo", "mpi", "nccl") if getattr(hvd, name + "_built")()))
"""
_MPI_FACTS = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(" ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split()))
"""
_NO_MPI_HERE = {
    jobs.HOROVODRUN: "horovodrun does not start MPI. Use mpirun.",
    jobs.SRUN: "srun has not started MPI. Run it as: srun --mpi=pmix",
    jobs.TF_CONFIG: "MPI can't start from TF_CONFIG. Use mpirun, as an MPIJob does.",
}


def choose(
    wanted: str, job: Job | None, *, recorded: str | None = None, calls_horovod: bool = False
) -> str:
    """Takes the config's `engine`. `job` is the one to join, or None for workers that we start."""
    if wanted != "auto":
        if cause := problem(wanted, job):
            raise UsageError(f"Config key 'engine' is {wanted}, which can't run here. {cause}")
        return wanted
    if recorded:
        if cause := problem(recorded, job):
            other = next(each for each in FASTEST_FIRST if each != recorded)
            raise UsageError(
                f"The run has trained on the {recorded} engine, which can't run here. {cause}\n"
                f"To go on with the other engine, set engine={other}."
            )
        return recorded
    prefers_horovod = calls_horovod or (job is not None and job.has_old_pmi)
    preferred = reversed(FASTEST_FIRST) if prefers_horovod else FASTEST_FIRST
    causes = {each: problem(each, job) for each in preferred}
    if usable := [each for each, cause in causes.items() if cause is None]:
        return usable[0]
    listed = "".join(f"\n  {each}: {cause}" for each, cause in causes.items())
    raise UsageError(f"Several workers need one of the two engines.{listed}")


def problem(engine: str, job: Job | None = None) -> str | None:
    """Why an engine can't be used, with the fix, or None if it can."""
    if engine == HOROVOD:
        return horovod_build.problem()
    if job and not job.has_mpi:
        return _NO_MPI_HERE[job.launcher]
    if importlib.util.find_spec("mpi4py") is None:
        return f"mpi4py is not installed. Run: {mpi_process.INSTALL}"
    if job is None and mpirun.program() is None:
        return f"There is no mpirun on PATH. Install an MPI, as with: {mpi_process.INSTALL_LIBRARY}"
    return None


def join_launched(engine: str, timeout_secs: float, on_arrival: Callable[[], None]) -> Collective:
    """For a worker of our own launcher. Returns once all have joined.

    `on_arrival` is called whenever this worker is about to wait for the others.
    """
    if engine == MPI:
        return _join_mpi(timeout_secs, on_arrival, is_supervised=True)
    from estimator_harness.cluster.horovod import HorovodWorkers  # Which imports TensorFlow.

    return HorovodWorkers(gloo.interface_variable(os.environ), on_arrival)


@contextlib.contextmanager
def joined(job: Job, engine: str, timeout_secs: float) -> Iterator[Collective]:
    """For a task of another launcher."""
    with jobs.without_cluster():
        if engine == HOROVOD:  # It stays started, since the user's program may use it too.
            workers = _join_horovod(job, timeout_secs)
        else:
            workers = _join_mpi(timeout_secs, lambda: None, is_supervised=False)
        if workers.size != job.size:
            raise UsageError(
                f"This process is {job.describe()}, but the {engine} engine finds {workers.size}. "
                "Start the job with the launcher of the MPI that `doctor` shows."
            )
        try:
            yield workers
        finally:
            if engine == MPI:
                workers.close()


def _join_mpi(
    timeout_secs: float, on_arrival: Callable[[], None], is_supervised: bool
) -> Collective:
    # Before TensorFlow's import, whose length differs: MPI's start stops all threads meanwhile.
    transport = mpi_process.connect(timeout_secs, on_arrival, must_end=not is_supervised)
    from estimator_harness.cluster.mpi import MpiWorkers

    return MpiWorkers(transport, is_supervised=is_supervised)


def _join_horovod(job: Job, timeout_secs: float) -> Collective:
    from estimator_harness.cluster import horovod

    variables = {}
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
    if not is_started:
        variables = gloo.variables_for(job, timeout_secs)
    return horovod.HorovodWorkers(variables, lambda: None)


def before_sudden_exit() -> None:
    """Call it before `os._exit`, or else mpirun takes the exit for a crash and kills the others."""
    mpi_process.end()


def on_own_use(call: Callable[[], None]) -> None:
    """After joining: makes this call if the user's code starts Horovod for itself."""

    def patch(module: object) -> None:
        vars(module)["init"] = lambda *args, **kwargs: call()

    wrapt.register_post_import_hook(patch, "horovod.tensorflow")


def is_peer_failure(error: BaseException) -> bool:
    """Whether an error only says that some other worker has gone."""
    return isinstance(error, WorkerLost) or any(map(is_collective_op, failed_nodes(error)))


def describe(engine: str, ask: Callable[[str, str, str], str]) -> str:
    """For `doctor`: what the engine runs on, or a UsageError with how to get it.

    `ask(program, library, fix)` runs a program in a process of its own, and returns its answer.
    """
    if cause := problem(engine):
        tool = horovod_build.missing_build_tool() if engine == HOROVOD else None
        raise UsageError(f"{cause}. {tool}" if tool else cause)
    if engine == MPI:
        return ask(_MPI_FACTS, "mpi4py", f"Try: {mpi_process.INSTALL_LIBRARY}")
    return ask(_HOROVOD_FACTS, "Horovod", "Run: estimator-harness install-horovod")
