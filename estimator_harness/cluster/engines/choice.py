"""Which engine a job takes, and why one can't run. Loads without TensorFlow."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection

from estimator_harness.cluster import jobs
from estimator_harness.cluster.engines import horovod_build, mpi_process
from estimator_harness.cluster.jobs import Job
from estimator_harness.cluster.launch import mpirun, placement
from estimator_harness.config.schema import Config
from estimator_harness.errors import UsageError

LOCAL, MPI, HOROVOD = FASTEST_FIRST = ("local", "mpi", "horovod")
# The package by which a model would call an engine itself.
PACKAGES = {HOROVOD: "horovod", MPI: "mpi4py"}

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
    config: Config, job: Job | None, *, recorded: str | None = None, called: Collection[str] = ()
) -> str:
    """`job` is the one to join, or None for workers that we start.

    `recorded` is the engine that the run has trained on, and the model itself uses those `called`.
    """
    is_remote = job is None and bool(placement.remote_hosts_in_use(config))
    causes = {engine: problem(engine, job, is_remote=is_remote) for engine in FASTEST_FIRST}
    usable = [engine for engine, cause in causes.items() if cause is None]
    if config.engine != "auto":
        if cause := causes[config.engine]:
            raise UsageError(
                f"Config key 'engine' is {config.engine}, which can't run here. {cause}"
            )
        return config.engine
    if not usable:
        listed = "".join(f"\n  {engine}: {causes[engine]}" for engine in (MPI, HOROVOD))
        where = "on several hosts" if is_remote else "that another launcher has started"
        raise UsageError(f"Workers {where} need one of these engines.{listed}")
    if recorded:
        return _for_resume(recorded, usable, causes[recorded])
    preferred = [engine for engine in PACKAGES if engine in called]
    if HOROVOD in usable and ((job and job.has_old_pmi) or _can_use_nccl(config, job)):
        preferred.append(HOROVOD)
    return next(engine for engine in (*preferred, *usable) if engine in usable)


def add_alike(engine: str, other: str, workers: int) -> bool:
    """Horovod alone adds in an order of its own, and with two workers there is only one order."""
    return workers <= 2 or (engine == HOROVOD) == (other == HOROVOD)


def _for_resume(recorded: str, usable: list[str], cause: str | None) -> str:
    if recorded in usable:
        return recorded
    if {recorded, usable[0]} == {LOCAL, MPI}:  # They give the same bits.
        return usable[0]
    raise UsageError(
        f"The run has trained on the {recorded} engine, which can't run here. {cause}\n"
        f"To go on with another engine, set engine={usable[0]}."
    )


def problem(engine: str, job: Job | None = None, *, is_remote: bool = False) -> str | None:
    """Why an engine can't be used, with the fix, or None if it can."""
    if engine == LOCAL:
        if job:
            return (
                f"It is for workers that the harness starts, and this process is {job.describe()}."
            )
        return "It is for one machine, and 'hosts' names another." if is_remote else None
    if engine == HOROVOD:
        return horovod_build.problem()
    if job and not job.has_mpi:
        return _NO_MPI_HERE[job.launcher]
    if importlib.util.find_spec("mpi4py") is None:
        return f"mpi4py is not installed. Run: {mpi_process.INSTALL}"
    if job is None and mpirun.program() is None:
        return f"There is no mpirun on PATH. Install an MPI, as with: {mpi_process.INSTALL_LIBRARY}"
    return None


def _can_use_nccl(config: Config, job: Job | None) -> bool:
    """NCCL takes one worker on each GPU. In a joined job, that is the launcher's to see to."""
    most_on_a_host = 1 if job else max(p.local_size for p in placement.configured_places(config))
    if _gpu_count() < most_on_a_host:
        return False
    built = _output_of(sys.executable, "-c", _HOROVOD_FACTS).strip().split(", ")
    needs_own_mpi = job is not None and job.launcher == jobs.MPIRUN and job.chief is None
    return "nccl" in built and ("mpi" in built or not needs_own_mpi)


def _gpu_count() -> int:
    if shutil.which("nvidia-smi") is None:
        return 0
    count = sum(line.startswith("GPU ") for line in _output_of("nvidia-smi", "-L").splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def _output_of(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return "" if done.returncode else done.stdout


def describe(engine: str, ask: Callable[[str, str, str], str]) -> str:
    """For `doctor`: what the engine runs on, or a UsageError with how to get it.

    `ask(program, library, fix)` runs a program in a process of its own, and returns its answer.
    """
    if cause := problem(engine):
        tool = horovod_build.missing_build_tool() if engine == HOROVOD else None
        raise UsageError(f"{cause}. {tool}" if tool else cause)
    if engine == LOCAL:
        return "shared memory"
    if engine == MPI:
        return ask(_MPI_FACTS, "mpi4py", f"Try: {mpi_process.INSTALL_LIBRARY}")
    return ask(_HOROVOD_FACTS, "Horovod", "Run: estimator-harness install-horovod")
