"""A managed script on two workers, against stock Estimator on one."""

import os
import signal

import pytest
import script_runs
import support

import estimator_harness as eh

EXEC = [*support.COMMAND, "exec", "--managed", "--set=workers=2"]
# On many workers, an error in `train` ends the job.
FLOWS = [each for each in script_runs.ALL if each != "catches_an_error"]
EXPORTING = ["epochs", "train_and_evaluate"]


@pytest.fixture(scope="module")
def flows(engine, request):
    """Those whose tests have been selected on this engine."""
    selected = [getattr(item, "callspec", None) for item in request.session.items]
    wanted = [each.params for each in selected if each]
    chosen = [flow for flow in FLOWS if {"engine": engine, "flow": flow} in wanted]
    return sorted({*chosen, *EXPORTING}, key=FLOWS.index)


@pytest.fixture(scope="module")
def job(engine, flows, tmp_path_factory):
    out = tmp_path_factory.mktemp("workers")
    script = [f"--set=engine={engine}", script_runs.FLOWS, "every_flow", *flows]
    return out, support.run_process(*EXEC, *script, env={**os.environ, "OUT": str(out)})


@pytest.mark.parametrize("flow", support.cases(FLOWS))
def test_two_workers_end_as_stock_does(flow, job, stock_dir_of):
    out, process = job
    assert (out / flow / "results.json").exists(), process.stderr
    stock = script_runs.Left.at(stock_dir_of(flow))
    managed = script_runs.Left.at(out / flow)
    managed.assert_is_close_to(stock)
    assert managed.checkpoints == stock.checkpoints


@pytest.mark.slow_unless_local
def test_the_scripts_own_effects_happen_once(job, flows):
    out, process = job
    assert (process.returncode, process.stdout) == (3, "done\n"), process.stderr
    assert "Horovod background loop" not in process.stderr
    assert (out / "log.txt").read_text().split() == flows
    assert len(os.listdir(out / "epochs" / "export")) == 1
    assert len(os.listdir(out / "train_and_evaluate" / "export" / "final")) == 1
    assert eh.load_run(out / "epochs").error == "SystemExit: 3"
    assert len(list(out.glob("*/harness/journal"))) == 1  # It has failed, and so can be resumed.


@pytest.mark.slow_unless_local
def test_a_killed_worker_and_a_signal_change_nothing(engine, tmp_path):
    def start(name):
        variables = {**os.environ, "OUT": str(tmp_path / name)}
        return support.background(
            *EXEC,
            f"--set=engine={engine}",
            "--set=seed=0",
            script_runs.FLOWS,
            "slow_epochs",
            "random",
            env=variables,
        )

    def has_saved(step):
        return lambda: max(support.saved_steps(tmp_path / "disturbed"), default=0) >= step

    with start("disturbed") as process:
        support.wait_until(has_saved(12), process)
        support.launched_workers(process)[1].kill()
        support.wait_until(has_saved(24), process)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
        assert "Restarting from the last checkpoint" in process.stderr.read()
    assert eh.load_run(tmp_path / "disturbed").state == "interrupted"
    for name in ("disturbed", "calm"):
        with start(name) as process:
            errors = process.communicate(timeout=240)[1]
            assert process.returncode == 0, errors
    left = [script_runs.Left.at(tmp_path / name) for name in ("disturbed", "calm")]
    left[0].assert_is_close_to(left[1], 0)


@pytest.mark.slow
@pytest.mark.mpi
def test_a_stopped_script_keeps_its_engine(tmp_path):
    script, variables = [script_runs.FLOWS, "slow_epochs"], {**os.environ, "OUT": str(tmp_path)}
    with support.background(*EXEC, "--set=engine=mpi", *script, env=variables) as process:
        support.wait_until(lambda: any(support.saved_steps(tmp_path)), process)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    assert support.run_process(*EXEC, *script, env=variables).returncode == 0
    run = eh.load_run(tmp_path)
    assert (run.state, run.engine) == ("completed", "mpi")
