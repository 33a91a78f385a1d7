"""Fixtures that spare the tests the import of TensorFlow in each process that they start."""

import forking
import pytest


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    with forking.Server() as server, forking.using(server):
        yield


@pytest.fixture
def fresh_processes():
    """For a test of what happens before TensorFlow's import or during it."""
    with forking.fresh():
        yield
