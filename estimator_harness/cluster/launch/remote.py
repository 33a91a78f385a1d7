"""Logs in to other hosts with ssh, as the user's ssh config says."""

import concurrent.futures
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence

from estimator_harness.errors import RunError, UsageError

# No prompt can be answered from a job. All else, such as which host keys to trust, is the user's.
SSH_OPTIONS = ("-o", "BatchMode=yes")
# Read before Python starts, so they can't be sent with the rest.
EARLY_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED")
_KUBEFLOW_AGENT = "/etc/mpi/kubexec.sh"
_PARALLEL_LOGINS = 16


def command_on(host: str, command: Sequence[str]) -> list[str]:
    early = [f"{name}={os.environ[name]}" for name in EARLY_VARIABLES if name in os.environ]
    line = f"cd {shlex.quote(os.getcwd())}; {shlex.join(['exec', 'env', *early, *command])}"
    return [*_login(host), line]


def _login(host: str) -> list[str]:
    if os.environ.get("OMPI_MCA_plm_rsh_agent") == _KUBEFLOW_AGENT:  # noqa: SIM112
        return [_KUBEFLOW_AGENT, host]  # An MPIJob's pods may have no sshd.
    return ["ssh", *SSH_OPTIONS, host]


def check_logins(hosts: Iterable[str], timeout_secs: float) -> None:
    """Tries the logins first, since a failed one would be retried like a killed worker."""
    with concurrent.futures.ThreadPoolExecutor(_PARALLEL_LOGINS) as pool:
        list(pool.map(lambda host: _check_login(host, timeout_secs), sorted(hosts)))


def _check_login(host: str, timeout_secs: float) -> None:
    command = [*_login(host), "true"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            timeout=timeout_secs,
            start_new_session=True,  # Ctrl-C reaches the launcher alone.
        )
    except FileNotFoundError:
        raise UsageError(f"Reaching {host} needs '{command[0]}', which was not found.") from None
    except subprocess.TimeoutExpired:
        raise RunError(
            f"Logging in to {host} has taken more than {timeout_secs:g} s. Check that "
            f"`{shlex.join(command)}` works, or raise worker_timeout_secs."
        ) from None
    if done.returncode:
        raise _explained(host, command, done.stderr)


def _explained(host: str, command: list[str], output: str) -> Exception:
    if "HOST IDENTIFICATION HAS CHANGED" in output:
        return UsageError(
            f"The host key of {host} differs from the one that ssh knows. If the host has been "
            f"reinstalled, run `ssh-keygen -R {host}`, and then `ssh {host}` to check and accept "
            "its new key."
        )
    if "Host key verification failed" in output:
        return UsageError(
            f"ssh does not know the host key of {host}. Run `ssh {host}` once to check and accept "
            "it, or set `StrictHostKeyChecking accept-new` for that host in ~/.ssh/config."
        )
    cause = output.strip().rpartition("\n")[2].rstrip(".") or "it gave no cause"
    if "Permission denied" in cause:
        return UsageError(
            f"Can't log in to {host}: {cause}. A job can't ask for a password or a passphrase. "
            f"Run `ssh-copy-id {host}`, and load a key that has a passphrase with `ssh-add`."
        )
    return RunError(f"Can't log in to {host}: {cause}. Check that `{shlex.join(command)}` works.")
