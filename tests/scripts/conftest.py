import fcntl
import os
import random
import shutil
import sys

import forking
import numpy as np
import pytest
from jobs import Job
from ticking import Forks


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    """A script that runs in the test's process takes over its arguments and generators."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    python_state, numpy_state = random.getstate(), np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@pytest.fixture(scope="session")
def forks():
    with forking.Server(for_scripts=True) as server:
        yield Forks(server)


@pytest.fixture
def job_of(forks, tmp_path):
    return lambda body, name="job": Job(forks, tmp_path / name, body)


@pytest.fixture(scope="session")
def stock_dir_of(tmp_path_factory):
    """Returns the model_dir that a flow leaves under stock. All of xdist's processes share it."""
    import script_runs  # It loads TensorFlow, which xdist's own process does not need.

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def get(flow):
        out = shared / f"stock-{flow}"
        with out.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (out / "results.json").exists():
                shutil.rmtree(out, ignore_errors=True)
                script_runs.run(out, flow, flags=())
        return out

    return get
