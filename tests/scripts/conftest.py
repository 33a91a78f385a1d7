import random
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
