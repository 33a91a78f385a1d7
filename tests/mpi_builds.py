"""The variables that make a process use one of the MPIs on conda-forge."""

import os
from pathlib import Path

from support import ROOT, missing_tool, run_process


def variables_for(package):
    found = run_process(ROOT / "tests/find_mpi", package, timeout=900)
    if found.returncode:
        missing_tool(found.stderr)
    prefix = Path(found.stdout.strip())
    variables = {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "MPI4PY_LIBMPI": str(min((prefix / "lib").glob("libmpi.so.*"))),
    }
    return variables | ({"I_MPI_ROOT": str(prefix)} if package == "impi_rt" else {})
