"""Starts the workers through mpirun, while our own launcher supervises them.

mpirun gives a rank no pipe of its own to the launcher. So the launcher first starts a relay for
each (mpi_relay.py), whose streams the rank then takes over (mpi_rank.py).
"""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from estimator_harness.cluster.launch import mpi_rank, mpi_relay, remote
from estimator_harness.cluster.launch.placement import Place
from estimator_harness.cluster.launch.process import WorkerProcess
from estimator_harness.errors import RunError

_BARE_PYTHON = (sys.executable, "-I", "-S")
_POLL_SECS = 0.02
_EXIT_SECS = 5
# With these, mpirun would mistake the job that the launcher runs in for its own.
_OUTER_JOB = ("SLURM_", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_", "OMPI_COMM_")
# Settings of Open MPI and Intel MPI, as defaults that the user's environment overrides.
_SETTINGS = {
    "I_MPI_PIN": "0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # Only this host need be able to log in.
}
# Shared memory alone, so that no worker listens on the network.
_ON_ONE_HOST = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    "I_MPI_FABRICS": "shm",
}
# The variables that name mpirun's login program, and that add to that program's arguments.
_OPEN_MPI_4_LOGIN = "OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_rsh_args"
_OPEN_MPI_5_LOGIN = "PRTE_MCA_plm_ssh_agent", "PRTE_MCA_plm_ssh_args"
_MPICH_LOGIN = "HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXTRA_ARGS"
_INTEL_LOGIN = "I_MPI_HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"
# Hydra, the mpirun of MPICH and Intel MPI, sends its whole environment to every host. So it gets
# only what it and ssh need.
_HYDRA_NAMES = ("HOME", "LOGNAME", "TMPDIR", "USER", "SSH_AUTH_SOCK", *remote.EARLY_VARIABLES)
_HYDRA_PREFIXES = ("KRB5", "FI_", "UCX_", "HYDRA_", "I_MPI_", "MPI_", "MPICH_", "MPIR_", "MPI4PY_")


def program() -> str | None:
    """Finds mpirun, beside Python first, since mpi4py prefers its own environment's library."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which("mpirun", path=os.pathsep.join(folders))


def through_relay(command: Sequence[str]) -> list[str]:
    """What the launcher runs in place of a worker's command."""
    return [*_BARE_PYTHON, mpi_relay.__file__, *command]


@contextlib.contextmanager
def running(
    relays: Sequence[WorkerProcess],
    places: Sequence[Place],
    remote_hosts: set[str],
    timeout_secs: float,
) -> Iterator[None]:
    """Yields once every relay has its rank. End the relays before leaving the block."""
    deadline = time.monotonic() + timeout_secs
    is_hydra = _is_hydra()

    def has_relay_ended() -> bool:
        return any(relay.exit_status() is not None for relay in relays)

    if not _wait(lambda: all(relay.relay_folder for relay in relays), has_relay_ended, deadline):
        rank = next(relay.rank for relay in relays if not relay.relay_folder)
        raise RunError(
            f"Worker {rank} could not be started on {places[rank].hostname}. Check that Python and "
            "the harness have the same paths there, or raise worker_timeout_secs."
        )
    folders = [str(relay.relay_folder) for relay in relays]
    rank_command = [*_BARE_PYTHON, mpi_rank.__file__, *folders]
    with (
        _command(rank_command, places, remote_hosts, is_hydra) as command,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(remote_hosts, is_hydra),
            start_new_session=True,  # Ctrl-C reaches the launcher alone.
        )
        try:
            if not _wait(
                lambda: all(relay.is_started for relay in relays),
                lambda: process.poll() is not None,
                deadline,
            ):
                output.seek(0)
                raise RunError(
                    "mpirun could not start the workers, or took over worker_timeout_secs:\n"
                    + (output.read().strip() or "It said nothing.")
                )
            yield
        finally:
            _end(process)


def _wait(is_done: Callable[[], bool], has_failed: Callable[[], bool], deadline: float) -> bool:
    while not (is_done() or has_failed() or time.monotonic() > deadline):
        time.sleep(_POLL_SECS)
    return is_done()


def _end(process: subprocess.Popen[bytes]) -> None:
    """Waits for mpirun, which exits once its ranks have, and kills it if it doesn't."""
    for stop in (process.terminate, process.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECS)
        stop()
    process.wait()


def _is_hydra() -> bool:
    version = subprocess.run([str(program()), "--version"], capture_output=True, text=True)
    return bool(re.search(r"HYDRA|Intel\(R\) MPI", version.stdout))


def _environment(remote_hosts: set[str], is_hydra: bool) -> dict[str, str]:
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_OUTER_JOB)}
    if not remote_hosts:
        return _SETTINGS | _ON_ONE_HOST | inherited
    if is_hydra:
        needed = {
            name: value
            for name, value in inherited.items()
            if name in _HYDRA_NAMES or name.startswith(_HYDRA_PREFIXES)
        }
        defaults = {_MPICH_LOGIN[0]: "ssh", _INTEL_LOGIN[0]: "ssh", "I_MPI_PIN": "0"}
        return _with_ssh_options(defaults | needed, [_MPICH_LOGIN, _INTEL_LOGIN])
    return _with_ssh_options(_SETTINGS | inherited, [_OPEN_MPI_4_LOGIN, _OPEN_MPI_5_LOGIN])


def _with_ssh_options(variables: dict[str, str], logins: list[tuple[str, str]]) -> dict[str, str]:
    """Keeps the user's own arguments, and adds none for a login program other than ssh."""
    if not all(re.search(r"\bssh\b", variables.get(agent, "ssh")) for agent, _ in logins):
        return variables
    users_own = [word for _, name in logins for word in variables.get(name, "").split()]
    return variables | {name: " ".join([*remote.SSH_OPTIONS, *users_own]) for _, name in logins}


@contextlib.contextmanager
def _command(
    rank_command: list[str], places: Sequence[Place], remote_hosts: set[str], is_hydra: bool
) -> Iterator[list[str]]:
    command = [str(program())]
    if not is_hydra:
        command += ["--oversubscribe", "--bind-to", "none"]
    all_ranks = ["-n", str(len(places)), *rank_command]
    hostnames = itertools.groupby(place.hostname for place in places)
    hosts = [(name, len(list(same))) for name, same in hostnames]
    if not remote_hosts:
        yield [*command, *all_ranks]
    elif is_hydra:  # MPICH and Intel MPI read this file alike, but not their `-hosts`.
        with tempfile.NamedTemporaryFile("w") as file:
            print(*(f"{name}:{count}" for name, count in hosts), sep="\n", file=file, flush=True)
            yield [*command, "-machinefile", file.name, *all_ranks]
    else:
        for name, count in hosts:  # One part for each host, which keeps the ranks in this order.
            command += ["--host", f"{name}:{count}", "-n", str(count), *rank_command, ":"]
        yield command[:-1]
