"""Fixtures that spare the tests the costs of TensorFlow's import."""

import gc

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


@pytest.fixture(scope="module", autouse=True)
def frozen_leftovers():
    """Keeps the garbage collector off what a file's tests have imported, cached or unfrozen."""
    yield
    gc.collect()
    gc.freeze()
