"""The launcher and the transports, on shared memory and on each MPI, without TensorFlow."""

import os
import sys

import mpi_builds
import psutil
import pytest
from support import TESTS, wait_until

import estimator_harness as eh
from estimator_harness.cluster.launch import restarts
from estimator_harness.config.schema import Config
from estimator_harness.signals import StopSignal

pytestmark = pytest.mark.any_stack

CHECKS = """sums joins messages_of_several_rounds any_order different_sizes
    a_worker_that_breaks_off a_worker_that_leaves"""


@pytest.fixture(
    params=[
        "local",
        pytest.param("installed MPI", marks=pytest.mark.mpi),
        pytest.param("mpich", marks=pytest.mark.mpi),
        pytest.param("openmpi", marks=[pytest.mark.mpi, pytest.mark.slow]),
        pytest.param("impi_rt", marks=[pytest.mark.mpi, pytest.mark.slow]),
    ]
)
def run_checks(request, monkeypatch):
    engine = "local" if request.param == "local" else "mpi"
    if request.param not in ("local", "installed MPI"):
        for name, value in mpi_builds.variables_for(request.param).items():
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS), *sys.path]))

    def run(checks, **changes):
        config = Config().replace(**{"workers": 3, "max_restarts": 0, **changes})
        arguments = "transport_checks", checks.split(), config, engine, StopSignal()
        restarts.run_job(*arguments, logs="logs", shares_stdout=True)

    run.engine = engine
    return run


def test_arrays_against_numpy_in_any_order_and_after_failures(run_checks, capfd):
    run_checks(f"no_listener {CHECKS}" if run_checks.engine == "local" else CHECKS)
    out, err = capfd.readouterr()
    assert out == "worker 0 is done\n"
    assert sorted(err.splitlines()) == ["worker 1 is done", "worker 2 is done"]


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("die", {}, "Worker 1 was killed by SIGKILL"),
        pytest.param(
            "hang", {"worker_timeout_secs": 8}, "Worker 1 is frozen", marks=pytest.mark.slow
        ),
    ],
)
def test_a_lost_worker_is_named_and_no_process_stays(fault, changes, message, run_checks):
    mark = {"CHECKS_OF": str(os.getpid())}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(eh.RunError, match=message):
        patch.setenv(*next(iter(mark.items())))
        run_checks(fault, workers=2, **changes)

    def marked():
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if mark.items() <= (p.info["environ"] or {}).items()]

    wait_until(lambda: not marked(), seconds=30)


@pytest.mark.mpi
def test_an_mpirun_of_another_mpi_is_refused(monkeypatch, run_dir):
    monkeypatch.setenv("PATH", mpi_builds.variables_for("mpich")["PATH"])
    with pytest.raises(eh.UsageError, match="has 2 processes, but MPI finds 1"):
        eh.train("digits", {"workers": 2, "engine": "mpi"}, run_dir=run_dir)


@pytest.mark.mpi
def test_what_mpirun_says_of_its_failure_is_shown(monkeypatch, tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'no such host' >&2\nexit 1\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(eh.RunError, match=r"(?s)mpirun could not start.*no such host"):
        restarts.run_job("module", {}, Config().replace(workers=2), "mpi", StopSignal(), logs="")
