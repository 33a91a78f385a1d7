import contextlib
import gc
import os
import types
import uuid

import forking
import hypothesis
import pytest
from early_failures import EarlyFailures
from quickening import fork_server, fresh_processes, frozen_leftovers  # noqa: F401
from repeatable import drawn_seeds, seed_zero  # noqa: F401
from worker_pool import WorkerPool

import estimator_harness  # noqa: F401  (makes tf.estimator work in every test)
from estimator_harness.cluster import engines
from estimator_harness.compat.restore import import_redirects

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

# Their tests start right after those of the engines, so that neither process ends on a long one.
LONG_FOLDERS = ("outside", "scripts", "storage", "tuning")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if os.environ.get("CI") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(EarlyFailures(config))


def pytest_generate_tests(metafunc):
    """A test that takes `engine` runs on each, unless it has the mark of one."""
    if "engine" in metafunc.fixturenames:
        names = engines_of(metafunc.definition) or engines.FASTEST_FIRST
        cases = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in names]
        metafunc.parametrize("engine", cases, scope="module")


def engines_of(item):
    return [name for name in engines.FASTEST_FIRST if item.get_closest_marker(name)]


def group_of(item):
    """One process runs a whole group, so each pool starts once and each fixture is made once."""
    return next(iter(engines_of(item)), item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_local = engines_of(item)[:1] in ([], [engines.LOCAL])
        if item.get_closest_marker("slow_unless_local") and not is_local:
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: (not engines_of(item), item.path.parent.name not in LONG_FOLDERS))


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk all that TensorFlow's import has made.
    forking.tune_process()


def pytest_runtest_setup(item):
    for name in engines_of(item):
        if not os.environ.get("CI") and (problem := engines.problem(name)):  # In CI it fails.
            pytest.skip(problem)


@pytest.fixture
def installed_keras(monkeypatch):
    """A script that has run in this process has left `import keras` to give Keras 2."""
    monkeypatch.setitem(import_redirects._choosers, "keras", lambda importer: None)


@pytest.fixture(scope="session")
def pool_of(tmp_path_factory):
    pools = {}
    with contextlib.ExitStack() as stack:

        def get(engine, size):
            if (engine, size) not in pools:
                pool = WorkerPool(engine, size, tmp_path_factory.mktemp("pool"))
                pools[engine, size] = stack.enter_context(pool)
            return pools[engine, size]

        yield get


@pytest.fixture
def two_workers(pool_of, engine):
    return pool_of(engine, 2)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    import s3_server

    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.variables("http://127.0.0.1:1").items():
            patch.setenv(name, value)
        with s3_server.running(tmp_path_factory.mktemp("s3")) as port:
            yield port


@pytest.fixture
def gcs(monkeypatch):
    """A mock of Cloud Storage with one empty bucket, which the environment's variables lead to."""
    import fsspec
    import gcs_server

    with gcs_server.Store() as store:
        for name, value in gcs_server.variables(store.endpoint).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})  # Read at its import.
        yield store


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """A new bucket, which the environment's variables lead to."""
    import s3_server

    with s3_server.Line(s3_port) as line:
        variables = s3_server.variables(line.endpoint)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        name, fs = f"bucket-{uuid.uuid4().hex}", s3_server.client(s3_port)
        fs.mkdir(name)
        yield types.SimpleNamespace(url=f"s3://{name}", fs=fs, line=line, variables=variables)
