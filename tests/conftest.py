import gc
import os

import hypothesis
import pytest
from worker_pool import WorkerPool

import estimator_harness  # noqa: F401  (makes tf.estimator work in every test)
from estimator_harness.cluster import horovod_build

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("horovod"):  # One job at a time, and one start of each pool.
            item.add_marker(pytest.mark.xdist_group("horovod"))


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk all that TensorFlow's import has made.


def pytest_runtest_setup(item):
    # In CI the test runs, and fails.
    if item.get_closest_marker("horovod") and not os.environ.get("CI") and horovod_build.problem():
        pytest.skip(horovod_build.missing_build_tool() or horovod_build.problem())


@pytest.fixture(scope="session")
def two_workers(tmp_path_factory):
    with WorkerPool(2, tmp_path_factory.mktemp("pool")) as pool:
        yield pool


@pytest.fixture(scope="session")
def three_workers(tmp_path_factory):
    with WorkerPool(3, tmp_path_factory.mktemp("pool")) as pool:
        yield pool


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
