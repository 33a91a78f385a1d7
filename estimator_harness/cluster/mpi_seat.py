"""What mpirun runs in place of a worker: it says what makes a process that rank, and waits.

It is run as a file, and imports nothing of the package.
"""

import base64
import json
import os
import signal
import sys
import threading
import time
import zlib

MARK = b"seat:"
PREFIXES = ("OMPI_", "ORTE_", "OPAL_", "PRTE_", "PMI_", "PMIX_", "MPI_", "MPIR_", "HYDRA_")


def decode(line: bytes) -> dict[str, str]:
    return json.loads(zlib.decompress(base64.b64decode(line.partition(MARK)[2])))


def rank_of(variables: dict[str, str]) -> int:
    return int(variables.get("PMIX_RANK") or variables["PMI_ID"])


def _end_with_input() -> None:
    """Rank 0 reads mpirun's input, which ends with the launcher. Its death ends the job."""
    sys.stdin.read()
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parent = os.getppid()
    variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIXES)}
    # Compressed, because mpirun may mix the output of its ranks after 4 KiB.
    os.write(1, MARK + base64.b64encode(zlib.compress(json.dumps(variables).encode())) + b"\n")
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # A scheduler's notice, for the workers.
        signal.signal(number, signal.SIG_IGN)
    if rank_of(variables) == 0:
        threading.Thread(target=_end_with_input, daemon=True).start()
    while os.getppid() == parent:
        time.sleep(0.5)


if __name__ == "__main__":
    main()
