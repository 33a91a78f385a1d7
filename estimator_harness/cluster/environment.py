"""Sets a worker's numbers of threads, which TensorFlow reads from environment variables."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")


def own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    return len(own_cores())


def thread_variables(threads: int | None) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}


def using_threads(threads: int | None) -> contextlib.AbstractContextManager[None]:
    """Sets the threads of child processes, and of this one if TensorFlow has not yet run an op."""
    return using(thread_variables(threads))


@contextlib.contextmanager
def using(variables: Mapping[str, str]) -> Iterator[None]:
    former = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(former)


def share_cores(workers: int) -> None:
    """Gives this worker its share of the threads. It works only before TensorFlow's first op."""
    for name in _THREAD_VARIABLES:
        os.environ.setdefault(name, str(max(1, core_count() // workers)))


def ranks_sharing_cores(local_cores: Iterable[Iterable[int]]) -> int:
    """How many of this host's workers run on this one's cores. A scheduler may have split them."""
    own = set(own_cores())
    return sum(not own.isdisjoint(cores) for cores in local_cores)


def inter_op_threads() -> int:
    given = os.environ.get("TF_NUM_INTEROP_THREADS", "")
    return (int(given) if given.isdecimal() else 0) or core_count()
