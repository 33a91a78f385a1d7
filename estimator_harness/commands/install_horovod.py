"""Builds Horovod for the installed TensorFlow, and installs it."""

from pathlib import Path

from estimator_harness import logs
from estimator_harness.cluster.engines import horovod_build
from estimator_harness.compat import versions


def install_horovod(*, mpi: bool, nccl: bool) -> tuple[str, Path]:
    """Returns its version and its cached wheel."""
    with logs.capture():
        versions.warn_if_untested()
        wheel = horovod_build.install(mpi=mpi, nccl=nccl)
    return horovod_build.VERSION, wheel
