import os

import hypothesis
import pytest

import estimator_harness  # noqa: F401  (makes tf.estimator work in every test)
from estimator_harness.distributed import install

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    # In CI the test runs, and fails.
    if item.get_closest_marker("horovod") and not os.environ.get("CI") and install.problem():
        pytest.skip(install.missing_build_tool() or install.problem())


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"
