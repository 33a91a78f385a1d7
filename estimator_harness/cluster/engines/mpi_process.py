"""Starts MPI in this process, and ends it so that no rank is left waiting."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from estimator_harness import scratch
from estimator_harness.cluster.engines.mpi_transport import MpiTransport
from estimator_harness.errors import UsageError

INSTALL = "pip install 'estimator-harness[mpi]'"
INSTALL_LIBRARY = "apt install openmpi-bin"

# The latest run's transport. The launcher expects MPI to be finalized.
_last_transport: MpiTransport | None = None
_owns_mpi = False


def connect(size: int, timeout_secs: float, on_arrival: Callable[[], None]) -> MpiTransport:
    """Starts MPI. `size` is the number of processes that the launcher has started."""
    global _last_transport
    if (found := _start_mpi().COMM_WORLD.size) != size:
        raise UsageError(
            f"The job has {size} processes, but MPI finds {found}. Its launcher must be that of "
            "the MPI which `doctor` shows. Put that MPI's mpirun first on PATH, or name the "
            "launcher's library in MPI4PY_LIBMPI."
        )
    _last_transport = MpiTransport(_start_mpi(), timeout_secs, on_arrival)
    return _last_transport


@functools.cache
def _start_mpi() -> Any:
    global _owns_mpi
    import mpi4py

    _owns_mpi = "mpi4py.MPI" not in sys.modules
    if _owns_mpi:
        mpi4py.rc.finalize = False  # At exit it would wait for ever for a rank that has died.
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"mpi4py does not load ({cause}). Try: {INSTALL_LIBRARY}") from None
    atexit.register(end)
    os.register_at_fork(after_in_child=_forget)
    return MPI


def end() -> None:
    """Waits for the other ranks to end too, and ends the job if one doesn't answer."""
    transport = _last_transport
    _forget()
    if transport is None or _start_mpi().Is_finalized():
        return
    if not transport.have_all_left():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        scratch.remove()
        _start_mpi().COMM_WORLD.Abort(1)
    elif _owns_mpi:
        _start_mpi().Finalize()


def _forget() -> None:
    global _last_transport
    _last_transport = None
