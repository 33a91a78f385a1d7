"""Many workers give the answer of one, on the local engine and on real MPI and Horovod."""

import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from models import FLEXIBLE, batches
from support import (
    COMMAND,
    TESTS,
    background,
    cases,
    history,
    largest_difference,
    run_process,
    saved_steps,
    sets,
    wait_until,
    weights,
)

import estimator_harness as eh

BASE = {"max_steps": 30, "validate_every": 20}


def config_of(hyperparameters=None, **changes):
    return {
        **BASE,
        "hyperparameters": {"global_batch_size": 12, **(hyperparameters or {})},
        **changes,
    }


def assert_same_answer(many, one):
    assert largest_difference(many, one) < 1e-5
    assert many.metrics == pytest.approx(one.metrics, abs=1e-5)
    losses = [[row["metrics"]["loss"] for row in history(run, "train")] for run in (many, one)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


SAME_ANSWER = {
    "v1": {"stock_metrics": True},
    **{
        name: {"optimizer": name}
        for name in ("legacy", "current", "two", "own_gradients", "clipped")
    },
    "canned": {"canned": True},
    "unwrapped": {"unwrapped": True},
    "noisy": {"dropout": 0.3, "batch_norm": True, "optimizer": "two"},
    "empty_shard": {"validation_records": 1, "stock_metrics": True},
    "running_max": {"running_max": True, "stock_metrics": True},
}


@pytest.mark.parametrize(
    ("size", "case"),
    cases(
        [*((2, case) for case in SAME_ANSWER), (3, "v1"), (3, "canned"), (3, "empty_shard")],
        on_every_engine=[(2, "v1")],
        slow=[(2, "legacy"), (3, "canned"), (3, "empty_shard")],
    ),
)
def test_the_same_answer_as_one_worker(size, case, engine, pool_of, tmp_path):
    config = config_of(SAME_ANSWER[case])
    many = pool_of(engine, size).train(FLEXIBLE, config, tmp_path / "many")
    assert_same_answer(many.run, eh.train(FLEXIBLE, config, run_dir=tmp_path / "one"))
    assert case != "v1" or many.run.metrics["count"] == 203
    assert "Warning" not in many.said and "whole batch" not in many.said, many.said
    assert many.said.count("Every worker validates on the whole set") == (case == "running_max")


@pytest.mark.slow
@pytest.mark.horovod
def test_two_workers_have_the_same_bits_on_horovod(pool_of, tmp_path):
    """The canned model's summaries make the workers exchange its layers' outputs."""
    config = {"max_steps": 2, "validation_steps": 1, "seed": 0}
    local, horovod = (
        pool_of(engine, 2).train("wide_deep", config, tmp_path / engine).run
        for engine in ("local", "horovod")
    )
    assert largest_difference(local, horovod) == 0


@pytest.mark.parametrize("size", cases([2, 3], on_every_engine=[2]))
def test_the_collective_ops_against_numpy(size, engine, pool_of, run_dir):
    model = f"{TESTS}/collective_checks.py:Checked"
    outcome = pool_of(engine, size).train(model, config_of(max_steps=1), run_dir)
    assert outcome.run.step == 1 and outcome.said.count("hosts: 1") == size


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    return eh.train(FLEXIBLE, config_of(), run_dir=tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize("size", cases([2, 3], slow=[3]))
def test_accumulation_and_compression(size, one_worker, engine, pool_of, tmp_path):
    def train(name, **changes):
        return pool_of(engine, size).train(FLEXIBLE, config_of(**changes), tmp_path / name)

    accumulated = train("accumulated", accumulate_steps=2).run
    assert largest_difference(accumulated, one_worker) < 1e-5
    assert accumulated.metrics["auc"] == pytest.approx(one_worker.metrics["auc"], abs=1e-5)
    compressed = train("compressed", gradient_compression=True).run
    assert 1e-6 < largest_difference(compressed, one_worker) < 1e-2


@pytest.mark.slow_unless_local
def test_dropout_and_batch_norm_resume_exactly(two_workers, tmp_path):
    noisy = {"dropout": 0.3, "batch_norm": True, "stock_metrics": True}
    straight = two_workers.train(FLEXIBLE, config_of(noisy), tmp_path / "straight").run
    two_workers.train(FLEXIBLE, config_of(noisy, max_steps=13), tmp_path / "run")
    resumed = two_workers.train(FLEXIBLE, config_of(noisy), tmp_path / "run").run
    assert largest_difference(straight, resumed) == 0
    score = straight.estimator().evaluate(batches)["v1_auc"]
    assert score == pytest.approx(straight.metrics["v1_auc"], abs=1e-6)
    assert score == pytest.approx(straight.metrics["auc"], abs=1e-6)


@pytest.mark.slow_unless_local
def test_a_run_resumes_on_more_workers(two_workers, one_worker, run_dir):
    eh.train(FLEXIBLE, config_of(max_steps=11), run_dir=run_dir)
    grown = two_workers.train(FLEXIBLE, config_of(), run_dir)
    assert largest_difference(grown.run, one_worker) < 1e-5
    assert "with workers=1. Each worker's input starts anew and skips ahead 11 steps" in grown.said


@pytest.mark.slow_unless_local
def test_a_run_resumes_on_fewer_workers(two_workers, one_worker, run_dir):
    assert two_workers.train(FLEXIBLE, config_of(max_steps=11), run_dir).run.step == 11
    assert largest_difference(eh.train(FLEXIBLE, config_of(), run_dir=run_dir), one_worker) < 1e-5


@pytest.mark.parametrize(
    ("config", "fix"),
    [
        (config_of({"unsharded": True}), "wrap_dataset"),
        (config_of(max_steps=None), "Set steps or max_steps"),
    ],
)
@pytest.mark.slow_unless_local
def test_what_workers_need_is_asked_for(config, fix, two_workers, run_dir):
    assert all(fix in error for error in two_workers.train(FLEXIBLE, config, run_dir).errors)


def train_command(run_dir, config):
    return [*COMMAND, "train", FLEXIBLE, f"--run_dir={run_dir}", *sets({"workers": 2, **config})]


def workers_of(process, run_dir):
    wait_until(lambda: saved_steps(run_dir), process)
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(is_gone, processes)), seconds=30)


@pytest.mark.slow_unless_local
def test_digits_on_two_workers_exports_no_collective_op(engine, run_dir):
    done = run_process(
        *COMMAND,
        "train",
        "digits",
        "--set=workers=2",
        f"--set=engine={engine}",
        "--set=max_steps=500",
        f"--run_dir={run_dir}",
    )
    assert done.returncode == 0, done.stderr
    run = eh.load_run(run_dir)
    assert run.metrics["accuracy"] >= 0.95
    assert run.engine == engine
    graph = Path(run.exports["digits"], "saved_model.pb").read_bytes()
    assert b"orovod" not in graph and b"PyFunc" not in graph
    assert sorted(path.name for path in (run_dir / "logs").iterdir()) == [
        "worker-0.log",
        "worker-1.log",
    ]
    assert done.stderr.count("validation") == 1


@pytest.mark.slow_unless_local
def test_a_killed_worker_and_a_signal_leave_the_result_alone(
    engine, two_workers, tmp_path, monkeypatch
):
    config = config_of({"dropout": 0.3}, max_steps=10**6, checkpoint_every=10, engine=engine)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "die_once:1:15")
        patch.setenv("FAULT_MARKER", str(tmp_path / "died"))
        with background(*train_command(tmp_path / "run", config)) as process:
            wait_until(lambda: max(saved_steps(tmp_path / "run"), default=0) > 20, process)
            workers = workers_of(process, tmp_path / "run")
            listening = [
                each
                for worker in (psutil.Process(process.pid), *workers)
                if worker.name() != "mpirun"  # Open MPI's own listener can't be confined.
                for each in worker.net_connections()
                if each.status == psutil.CONN_LISTEN
            ]
            process.send_signal(signal.SIGTERM)
            _, said = process.communicate()
    assert process.returncode == 143
    assert "Worker 1 was killed by SIGKILL. Restarting from the last checkpoint (1 of 3)" in said
    assert {each.laddr.ip for each in listening} == (
        {"127.0.0.1"} if engine == "horovod" else set()
    )
    assert_gone(workers)

    stopped = eh.load_run(tmp_path / "run")
    assert stopped.state == "interrupted"
    straight = two_workers.train(
        FLEXIBLE, {**config, "max_steps": stopped.step}, tmp_path / "straight"
    ).run
    assert largest_difference(straight, stopped) == 0


@pytest.mark.any_stack
@pytest.mark.slow_unless_local
def test_a_stop_on_one_worker_stops_all(two_workers, run_dir):
    run = two_workers.train(FLEXIBLE, config_of(), run_dir, FAULT="stop:1:7").run
    assert (run.state, run.checkpoints, weights(run)["global_step"]) == ("completed", [7], 7)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        (
            "raise:1:7",
            {},
            r"^Error: Worker 1 failed\.\nTraceback(.|\n)*in fault_raise\n.*\n.*the user's own bug",
        ),
        pytest.param(
            "die:0:7",
            {"max_restarts": 0},
            "Worker 0 was killed by SIGKILL.*max_restarts=0",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "hang:0:7",
            {"worker_timeout_secs": 12},
            "Worker 0 is frozen",
            marks=pytest.mark.slow_unless_local,
        ),
        pytest.param(
            "1", {"worker_timeout_secs": 12}, "Worker 1 is frozen", marks=pytest.mark.slow
        ),
        pytest.param(
            "freeze:1:7", {"worker_timeout_secs": 12}, "Worker 1 is frozen", marks=pytest.mark.slow
        ),
    ],
)
def test_a_fault_ends_the_job_with_its_cause(fault, changes, message, engine, run_dir, monkeypatch):
    monkeypatch.setenv("FAULT" if ":" in fault else "STUCK_INPUT", fault)
    config = config_of(checkpoint_every=5, metric="auc", engine=engine, **changes)
    with background(*train_command(run_dir, config)) as process:
        workers = workers_of(process, run_dir)
        _, said = process.communicate(timeout=60)
    assert process.returncode == 1
    assert re.search(message, said, re.MULTILINE), said
    assert "Horovod" not in said and "mpirun" not in said
    assert_gone(workers)
    saved = [5, 7] if fault.startswith("raise") else [5]
    assert (eh.load_run(run_dir).state, saved_steps(run_dir)) == ("failed", saved)


@pytest.mark.slow_unless_local
def test_workers_that_drift_apart_save_no_more(two_workers, run_dir):
    config = config_of(checkpoint_every=5)
    errors = two_workers.train(FLEXIBLE, config, run_dir, FAULT="drift:1:7").errors
    assert all("drifted apart: at step 10, 'hidden'" in each for each in errors), errors
    assert (eh.load_run(run_dir).state, saved_steps(run_dir)) == ("failed", [5])


@pytest.mark.any_stack
@pytest.mark.slow_unless_local
def test_workers_end_when_the_launcher_is_killed(engine, run_dir):
    with background(
        *train_command(run_dir, config_of(max_steps=10**6, checkpoint_every=5, engine=engine))
    ) as process:
        workers = workers_of(process, run_dir)
        process.kill()
    assert_gone(workers)
    assert eh.load_run(run_dir).state == "interrupted"


@pytest.mark.any_stack
@pytest.mark.local
def test_a_binarys_flags_reach_every_worker(tmp_path):
    done = run_process(
        sys.executable,
        TESTS / "flagged_binary.py",
        "--shift=2.5",
        "--tag=a",
        "--tag=b",
        "--set=workers=2",
        f"--run_dir={tmp_path}/run",
    )
    assert done.returncode == 0, done.stderr
    assert eh.load_run(tmp_path / "run").metrics["shifts"] == [2.5, 2.5]
    assert eh.load_run(tmp_path / "run").metrics["tags"] == [2, 2]
