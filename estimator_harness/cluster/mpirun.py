"""Has mpirun set up an MPI job for workers that our own launcher starts.

A worker that mpirun started would lose its terminal and its pipe to the launcher, and be killed a
second after any other had died. So mpirun starts a placeholder for each rank, and the worker takes
the placeholder's environment variables, by which MPI knows a rank.
"""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from estimator_harness.cluster import mpi_seat, remote
from estimator_harness.cluster.placement import Place
from estimator_harness.errors import RunError

_EXIT_SECS = 5
# By these, mpirun would take the job around the launcher for its own.
_OUTER_JOB = ("SLURM_", "PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_", "OMPI_COMM_")
# Open MPI's settings, as defaults that the user's environment overrides.
_SETTINGS = {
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
}
# The variables that name mpirun's login program, and that add to that program's arguments.
_OPEN_MPI_4_LOGIN = "OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_rsh_args"
_OPEN_MPI_5_LOGIN = "PRTE_MCA_plm_ssh_agent", "PRTE_MCA_plm_ssh_args"
_HYDRA_LOGIN = "HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXTRA_ARGS"
# MPICH's mpirun sends its whole environment to every host, so it gets only what it and ssh need.
_HYDRA_NAMES = ("HOME", "LOGNAME", "TMPDIR", "USER", "SSH_AUTH_SOCK", *remote.EARLY_VARIABLES)
_HYDRA_PREFIXES = ("KRB5", "MPICH_", "FI_", "UCX_", *mpi_seat.PREFIXES)


def program() -> str | None:
    """The one beside Python first, since mpi4py prefers the library of its own environment."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    return shutil.which("mpirun", path=os.pathsep.join(folders))


@contextlib.contextmanager
def serving(
    places: Sequence[Place], remote_hosts: set[str], timeout_secs: float
) -> Iterator[list[dict[str, str]]]:
    """Yields each worker's environment variables."""
    is_hydra = _is_hydra()
    process = subprocess.Popen(
        _command(places, remote_hosts, is_hydra),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_environment(remote_hosts, is_hydra),
        start_new_session=True,  # Ctrl-C reaches the launcher alone.
    )
    try:
        yield _read_seats(process, len(places), timeout_secs)
    finally:
        try:
            process.communicate(timeout=_EXIT_SECS)  # Which closes its input.
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _is_hydra() -> bool:
    """Whether mpirun is MPICH's."""
    version = subprocess.run([str(program()), "--version"], capture_output=True, text=True)
    return "HYDRA" in version.stdout


def _environment(remote_hosts: set[str], is_hydra: bool) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OUTER_JOB)}
    if not remote_hosts:
        return _SETTINGS | _ON_ONE_HOST | inherited
    if is_hydra:
        needed = {
            name: value
            for name, value in inherited.items()
            if name in _HYDRA_NAMES or name.startswith(_HYDRA_PREFIXES)
        }
        return _with_ssh_options({"HYDRA_LAUNCHER": "ssh"} | needed, [_HYDRA_LOGIN])
    return _with_ssh_options(_SETTINGS | inherited, [_OPEN_MPI_4_LOGIN, _OPEN_MPI_5_LOGIN])


def _with_ssh_options(variables: dict[str, str], logins: list[tuple[str, str]]) -> dict[str, str]:
    """Keeps the user's own arguments, and adds none for a login program other than ssh."""
    if not all(re.search(r"\bssh\b", variables.get(agent, "ssh")) for agent, _ in logins):
        return variables
    users_own = [word for _, name in logins for word in variables.get(name, "").split()]
    return variables | {name: " ".join([*remote.SSH_OPTIONS, *users_own]) for _, name in logins}


def _command(places: Sequence[Place], remote_hosts: set[str], is_hydra: bool) -> list[str]:
    mpirun = str(program())
    seat = [sys.executable, "-I", "-S", mpi_seat.__file__]
    # MPICH's ranks would otherwise need a descriptor that only its own children have.
    command = [mpirun, *(["-pmi-port"] if is_hydra else ["--oversubscribe", "--bind-to", "none"])]
    if not remote_hosts:
        return [*command, "-n", str(len(places)), *seat]
    hosts = [
        (name, len(list(same))) for name, same in itertools.groupby(p.hostname for p in places)
    ]
    if is_hydra:
        listed = ",".join(f"{name}:{count}" for name, count in hosts)
        return [*command, "-hosts", listed, "-n", str(len(places)), *seat]
    for name, count in hosts:  # One part for each host, which keeps the ranks in this order.
        command += ["--host", f"{name}:{count}", "-n", str(count), *seat, ":"]
    return command[:-1]


def _read_seats(
    process: subprocess.Popen[bytes], count: int, timeout_secs: float
) -> list[dict[str, str]]:
    assert process.stdout is not None
    seats, said = [], b""
    timer = threading.Timer(timeout_secs, process.terminate)
    timer.start()
    try:
        for line in process.stdout:
            if mpi_seat.MARK in line:
                seats.append(mpi_seat.decode(line))
            else:
                said += line
            if len(seats) == count:
                return sorted(seats, key=mpi_seat.rank_of)
    finally:
        timer.cancel()
    cause = said.decode(errors="replace").strip() or "It said nothing."
    raise RunError(
        f"mpirun could not set up the workers, or took over worker_timeout_secs:\n{cause}"
    )
