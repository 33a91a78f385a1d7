"""Jobs that were written for a TF_CONFIG cluster run as they are, and resume exactly."""

import concurrent.futures
import contextlib
import functools
import json
import os
import socket

import distributed_models as models
import numpy as np
import pytest
import s3_server
import task_script
import tensorflow as tf
from support import COMMAND, TESTS, background, largest_difference, sets, steps, weights

import estimator_harness as eh
from estimator_harness.cluster import jobs, parameter_servers
from estimator_harness.estimator import distribution

v1 = tf.compat.v1
SCRIPT = ["exec", "--managed", "--set=worker_timeout_secs=120", task_script.__file__]


def addresses_for(kinds):
    addresses = {}
    for kind in kinds:
        if kind != "evaluator":
            addresses.setdefault(kind, []).append(f"127.0.0.1:{s3_server.free_port()}")
    return addresses


def run_tasks(kinds, *arguments, is_killed=False, by_flags=False, awaited=None, secs=240):
    """Returns what each task has written to stderr. If the chief is killed, so are the others.

    Only the first `awaited` tasks have to end by themselves, since a stock ps task never does.
    """
    cluster = addresses_for(kinds)
    with contextlib.ExitStack() as stack:
        tasks = []
        for number, kind in enumerate(kinds):
            index = kinds[:number].count(kind)
            layout = {"cluster": cluster, "task": {"type": kind, "index": index}}
            variables, flags = {"TF_CONFIG": json.dumps(layout)}, []
            if by_flags:
                variables, flags = {}, [f"--job_name={kind}", f"--task_index={index}"]
                flags.append(f"--cluster={json.dumps(cluster)}")
            task = background(*COMMAND, *arguments, *flags, env=os.environ | variables)
            tasks.append(stack.enter_context(task))
        with concurrent.futures.ThreadPoolExecutor(len(tasks)) as pool:
            endings = [pool.submit(task.communicate, timeout=secs) for task in tasks]
            endings[0].result()
            if awaited and not tasks[0].returncode:
                concurrent.futures.wait(endings[:awaited])
            if is_killed or awaited or tasks[0].returncode:
                for task in tasks:
                    task.kill()
            said = [ending.result()[1] for ending in endings]
    statuses = [task.returncode for task in tasks[:awaited]]
    print(*(text[-2000:] for text in said), sep="\n\n")
    assert statuses[0] == -9 if is_killed else not any(statuses), statuses
    return said


def latest(folder):
    return weights(tf.train.latest_checkpoint(str(folder)))


def shards(tasks):
    return [functools.partial(task_script.shard, tasks, rank) for rank in range(tasks)]


def averaged_sgd(tasks):
    """What stock's accumulators give: the mean of the tasks' gradients, and by row if sparse."""
    dense, table = np.zeros(3), np.zeros(7)
    rows = [np.arange(rank, task_script.ROWS, tasks) for rank in range(tasks)]
    for step in range(task_script.ROWS):
        sizes = task_script.SIZES
        parts = [own[step * size :][:size] for own, size in zip(rows, sizes, strict=False)]
        if not (parts := [part for part in parts if len(part)]):
            return {"weights": dense, "table": table, "global_step": np.int64(step)}
        errors = [models.X[p] @ dense + table[models.IDS[p]] - models.Y[p] for p in parts]
        pairs = list(zip(parts, errors, strict=True))
        sums = sum(np.bincount(models.IDS[part], error, 7) for part, error in pairs)
        counts = sum(np.bincount(models.IDS[part], minlength=7) > 0 for part in parts)
        table = table - 0.05 * sums / np.maximum(counts, 1)
        dense = dense - 0.05 * np.mean([error @ models.X[part] for part, error in pairs], 0)


def test_the_reference_averages_rows_as_tensorflows_accumulator_does():
    with tf.Graph().as_default(), v1.Session() as session:
        accumulator = v1.SparseConditionalAccumulator(tf.float32, shape=())
        session.run(accumulator.apply_grad([0, 1], [[2.0], [6.0]], [3, 1]))
        session.run(accumulator.apply_grad([1], [[4.0]], [3, 1]))
        assert session.run(accumulator.take_grad(2)).values.tolist() == [[2], [5]]


@pytest.mark.horovod
@pytest.mark.parametrize(
    "killed", ["servers", pytest.param("sync_replicas", marks=pytest.mark.slow)]
)
def test_a_job_for_parameter_servers(killed, tmp_path):
    kinds = ["chief", "worker", "worker", "ps"]
    arguments = *SCRIPT, tmp_path, "sync_replicas", "servers", f"{killed}-killed"
    said = run_tasks(kinds, *arguments, is_killed=True)
    assert said[0].count("The 3 tasks train synchronously") == 1
    run_tasks([*kinds, "evaluator"], *arguments)

    stock = models.estimator(tmp_path / "stock", params={"slices": 1})
    stock.train(models.joined(shards(3)))
    ours = latest(tmp_path / "servers")
    assert largest_difference(ours, stock.latest_checkpoint()) < 1e-5
    assert np.count_nonzero(ours["trace"]) == task_script.ROWS and ours["global_step"] == 12
    assert b"table/part_1" in (tmp_path / "servers/graph.pbtxt").read_bytes()
    assert list((tmp_path / "servers/eval").glob("events.*"))
    assert largest_difference(latest(tmp_path / "sync_replicas"), averaged_sgd(3)) < 1e-5

    resumed = eh.load_run(tmp_path / f"{killed}-killed")
    assert largest_difference(latest(tmp_path / f"{killed}-killed"), latest(tmp_path / killed)) == 0
    assert resumed.exact_resume, resumed.inexact_resume_causes


@pytest.mark.horovod
@pytest.mark.parametrize(
    "killed", ["uneven_mirrored", pytest.param("own_shards", marks=pytest.mark.slow)]
)
def test_a_job_for_workers_alone(killed, tmp_path):
    parts = (
        "one_input",
        "own_shards",
        "one_empty_shard",
        "mirrored",
        "uneven_mirrored",
        f"{killed}-killed",
    )
    run_tasks(["worker", "worker"], *SCRIPT, tmp_path, *parts, is_killed=True)
    run_tasks(["worker", "worker"], *SCRIPT, tmp_path, *parts)

    def stock(name, strategy, input_fn, calls=1, **limit):
        params = {"gather": strategy is not None}
        model = models.estimator(tmp_path / f"stock-{name}", strategy, params=params)
        for _ in range(calls):
            model.train(input_fn, **limit)
        return largest_difference(latest(tmp_path / name), model.latest_checkpoint())

    def in_turns():
        first, second = (models.batches(2, rank, rows=48) for rank in range(2))
        return tf.data.Dataset.choose_from_datasets(
            [first, second], tf.data.Dataset.range(2).repeat()
        )

    assert stock("one_input", None, models.batches, max_steps=5) < 1e-5
    assert stock("own_shards", None, models.joined(shards(2)), calls=2) < 1e-5
    assert np.flatnonzero(latest(tmp_path / "one_empty_shard")["trace"]).tolist() == [*range(8)]
    assert stock("mirrored", v1.distribute.MirroredStrategy(models.cpus(2)), in_turns) < 1e-5
    assert np.flatnonzero(latest(tmp_path / "uneven_mirrored")["trace"]).tolist() == [*range(41)]
    assert largest_difference(latest(tmp_path / f"{killed}-killed"), latest(tmp_path / killed)) == 0
    assert eh.load_run(tmp_path / f"{killed}-killed").exact_resume


@pytest.mark.horovod
@pytest.mark.slow
def test_tasks_that_set_tf_config_and_all_else_by_themselves(tmp_path):
    run_tasks(["chief", "worker", "ps"], *SCRIPT, tmp_path, "all_its_own", by_flags=True)
    ours = latest(tmp_path / "all_its_own")
    firsts = sorted(4 * np.random.RandomState(seed).randint(12) for seed in (0, 2))
    assert np.flatnonzero(ours["trace"])[::4].tolist() == firsts and ours["global_step"] == 6


@pytest.mark.slow
@pytest.mark.horovod
def test_the_flights_reach_the_auc_of_stock_parameter_servers(tmp_path):
    from estimator_harness_models.wide_deep.model_def import CATEGORIES, load_flights

    parts = dict(zip(["train", "test"], load_flights(), strict=True))
    known = {name: np.unique(parts["train"][name]) for name in CATEGORIES}
    for part, rows in parts.items():
        ids = {name: np.searchsorted(known[name], rows[name]) for name in CATEGORIES}
        np.savez(tmp_path / part, late=rows["late"], **ids)
    kinds = ["chief", "worker", "worker", "evaluator", "ps"]
    script = TESTS / "cluster/flights_script.py"
    managed = "exec", "--managed", "--set=seed=0", script
    run_job = functools.partial(run_tasks, kinds, secs=900)
    run_job("exec", script, tmp_path / "stock", awaited=4)
    run_job(*managed, tmp_path / "ours")
    run_job(*managed, tmp_path / "ours-killed", is_killed=True)
    run_job(*managed, tmp_path / "ours-killed")

    def auc(name):
        assert len(list((tmp_path / name / "export/final").iterdir())) == 1
        from tensorflow_estimator.python.estimator import early_stopping

        found = early_stopping.read_eval_metrics(str(tmp_path / name / "eval"))
        return found[max(found)]["auc"]

    print(f"AUC: {auc('ours'):.4f}, and {auc('stock'):.4f} on stock parameter servers")
    assert largest_difference(latest(tmp_path / "ours-killed"), latest(tmp_path / "ours")) == 0
    assert auc("ours-killed") == auc("ours") == pytest.approx(auc("stock"), abs=0.01)


class OnServers(eh.EstimatorTrial):
    def build_estimator(self):
        return models.estimator(None)

    def build_train_spec(self):
        def rows(config):
            return models.batches(config.num_worker_replicas, config.global_id_in_cluster, size=5)

        return tf.estimator.TrainSpec(rows)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(models.batches, steps=None)


@pytest.mark.horovod
def test_a_trial_for_parameter_servers(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    )
    for last in (4, 12):
        config = sets({"seed": 3, "max_steps": last, "validate_every": 5})
        train = "train", f"{__file__}:OnServers", f"--run_dir={tmp_path}/run", *config
        run_tasks(["chief", "worker", "ps", "evaluator"], *train)
    run = eh.load_run(tmp_path / "run")
    stock = models.estimator(tmp_path / "stock", params={"slices": 1})
    stock.train(models.joined([functools.partial(models.batches, 2, r, size=5) for r in range(2)]))
    assert largest_difference(run, stock.latest_checkpoint()) < 1e-5
    assert run.metrics["loss"] == pytest.approx(stock.evaluate(models.batches)["loss"], 1e-5)
    assert (run.step, steps(run, "validation"), run.exact_resume) == (12, [4, 6, 10, 12], True)


@pytest.mark.parametrize(
    ("ending", "problem"),
    [(None, None), (SystemExit(0), None), (SystemExit(3), "stopped"), (ValueError(), "stopped")],
)
def test_a_ps_task_ends_as_the_job_does(ending, problem):
    address = "127.0.0.1", s3_server.free_port()
    cluster = jobs.Cluster(
        task_type="ps", own_address=address, is_first=False, servers=(address,), name="job"
    )
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(parameter_servers.wait_for_the_job, cluster, 60)
        with contextlib.suppress(SystemExit, ValueError), parameter_servers.kept_waiting(cluster):
            while True:  # A stranger's words count for nothing.
                with contextlib.suppress(ConnectionRefusedError):
                    with socket.create_connection(address) as stranger:
                        stranger.sendall(b"done\n")
                        assert stranger.recv(1) == b""
                    break
            assert not waiting.done()
            if ending:
                raise ending
        with pytest.raises(eh.RunError, match=problem) if problem else contextlib.nullcontext():
            waiting.result()


def test_a_restarted_ps_task_is_greeted_again():
    with socket.create_server(("127.0.0.1", 0)) as first:
        address = first.getsockname()
        cluster = jobs.Cluster(
            task_type="ps", own_address=address, is_first=False, servers=(address,), name="job"
        )
        with parameter_servers.kept_waiting(cluster):
            first.settimeout(60)
            first.accept()[0].close()
            second, _ = first.accept()
        with second, second.makefile("rb") as lines:
            assert lines.readlines() == [b"estimator-harness job\n", b"done\n"]


def test_a_ps_task_does_not_wait_for_ever():
    address = "127.0.0.1", s3_server.free_port()
    cluster = jobs.Cluster(task_type="ps", own_address=address, is_first=False, servers=(), name="")
    with pytest.raises(eh.RunError, match="Worker 0 has not reached this ps task"):
        parameter_servers.wait_for_the_job(cluster, 0.01)


def test_a_model_too_large_for_one_worker_is_refused():
    with tf.Graph().as_default():
        table = v1.get_variable("table", [2**36, 64], initializer=v1.zeros_initializer())
        with pytest.raises(eh.UsageError, match=r"16384\.0 GiB.*sharded tables"):
            distribution.check_fits_one_worker([table])
