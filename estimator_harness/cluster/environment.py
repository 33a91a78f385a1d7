"""What a worker's environment variables say, and what it sets in them."""

import contextlib
import os
from collections.abc import Iterator

# horovodrun and our launcher; Open MPI; MPICH and Intel MPI.
_SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")


def job_size() -> int:
    """The number of workers in the job that this process was started in."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def job_rank() -> int:
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_variables(threads: int | None) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}


@contextlib.contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """For this process, if TensorFlow has not yet run an op, and for those that it starts."""
    variables = thread_variables(threads)
    former = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(former)


def share_cores(local_workers: int) -> None:
    """Takes this worker's share of the threads. It counts only before TensorFlow's first op."""
    for name in _THREAD_VARIABLES:
        os.environ.setdefault(name, str(max(1, core_count() // local_workers)))
