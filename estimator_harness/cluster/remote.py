"""The ssh command that runs a worker on another host."""

import os
import shlex
from collections.abc import Sequence

# Those of horovodrun: no prompt can be answered from a job.
SSH_OPTIONS = ("-o", "PasswordAuthentication=no", "-o", "StrictHostKeyChecking=no")
# Read before Python starts, so they can't be sent with the rest.
_EARLY_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED")
_KUBEFLOW_AGENT = "/etc/mpi/kubexec.sh"


def command_on(host: str, command: Sequence[str]) -> list[str]:
    early = [f"{name}={os.environ[name]}" for name in _EARLY_VARIABLES if name in os.environ]
    line = f"cd {shlex.quote(os.getcwd())}; {shlex.join(['exec', 'env', *early, *command])}"
    if os.environ.get("OMPI_MCA_plm_rsh_agent") == _KUBEFLOW_AGENT:  # noqa: SIM112
        return [_KUBEFLOW_AGENT, host, line]  # An MPIJob's pods may have no sshd.
    return ["ssh", *SSH_OPTIONS, host, line]
