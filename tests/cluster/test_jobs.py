"""Which job a process is in, which engine it takes, and tasks that another launcher starts."""

import contextlib
import json
import os
import shutil
import zipfile
from unittest import mock

import mpi_builds
import pytest
import s3_server
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from models import FLEXIBLE
from support import (
    COMMAND,
    TESTS,
    background,
    command,
    largest_difference,
    run_process,
    saved_steps,
    sets,
)
from worker_pool import LAUNCHERS

import estimator_harness as eh
from estimator_harness.cluster import engines, jobs
from estimator_harness.cluster.engines import choice, horovod_build
from estimator_harness.cluster.launch import placement
from estimator_harness.compat import versions
from estimator_harness.config.schema import Config
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.trials.request import TrialRequest

pytestmark = pytest.mark.any_stack

CONFIG = {"max_steps": 9, "hyperparameters": {"global_batch_size": 12, "dropout": 0.3}}
STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "3",
    "SLURM_PROCID": "2",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "rack[2-3]gpu[07,12],cpu1",
}


def tf_config(kind, index=0, *, key="cluster", **cluster):
    return {"TF_CONFIG": json.dumps({key: cluster, "task": {"type": kind, "index": index}})}


def sparse_worker(index, **cluster):
    own = {str(index): f"job-worker-{index}.team.svc:2222"}
    return tf_config("worker", index, key="sparseCluster", **{"worker": own, "ps": None, **cluster})


def resolved(variables, **values):
    with mock.patch.dict(os.environ, variables):
        return TrialRequest.resolve(FLEXIBLE, [{**CONFIG, **values}], "run")


@pytest.mark.parametrize(
    ("variables", "rank", "size", "chief"),
    [
        (STEP, 2, 3, "rack2gpu07"),
        (tf_config("worker", 1, worker=["a:1", "b:1"], chief=["c:1"]), 2, 3, "c"),
        (tf_config("master", master=["m:1"], worker=["a:1"], ps=["p:1"]), 0, 2, "m"),
        (tf_config("worker", "1", worker=["a:1", "b:1"]), 1, 2, "a"),
        (STEP | {"PMI_SIZE": "3", "PMI_RANK": "2"}, 2, 3, "rack2gpu07"),
        (STEP | {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1"}, 1, 4, None),
    ],
)
def test_auto_takes_the_tasks_of_the_innermost_launcher(variables, rank, size, chief):
    request = resolved(variables, workers="auto")
    assert (request.job.rank, request.config.workers) == (rank, size)
    assert (request.job.chief or [None])[0] == chief


def test_auto_alone_is_one_worker_or_all_the_hosts():
    assert resolved({}, workers="Auto").config.workers == 1
    assert resolved({}, workers="auto", hosts="a:2,b:1").config.workers == 3
    in_batch_script = resolved({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, workers="auto")
    assert in_batch_script.job is None and "put `srun` before" in in_batch_script.notes[0]


@pytest.mark.parametrize(
    ("variables", "values", "rank", "size", "chief"),
    [
        (tf_config("worker", chief=["c:1"], worker=["a:1"]), {}, 1, 2, "c"),
        (tf_config("worker", chief=["c:1"], worker=["a:1"]), {"workers": 2}, 1, 2, "c"),
        (sparse_worker(0, chief=["c:1"]), {}, 1, 2, "c"),
        (sparse_worker(2), {"workers": 4}, 2, 4, "job-worker-0.team.svc"),
        (sparse_worker(0), {"workers": 4}, 0, 4, "job-worker-0.team.svc"),
        (sparse_worker(2, chief=["c:1"]), {"workers": 4}, 3, 4, "c"),
        (
            sparse_worker(2, worker={n: f"w{n}:1" for n in sorted(map(str, range(12)))}),
            {},
            2,
            12,
            "w0",
        ),
    ],
)
def test_a_task_of_tf_config_joins_its_cluster(variables, values, rank, size, chief):
    request = resolved(variables, **values)
    assert (request.job.rank, request.job.size, request.config.workers) == (rank, size, size)
    assert request.job.chief[0] == chief


@pytest.mark.parametrize(
    ("variables", "values", "message"),
    [
        (STEP, {}, "one of the 3 tasks of srun.*workers=auto.*workers=1"),
        (STEP, {"hosts": "a:2"}, "workers=auto.*workers=1"),
        (tf_config("chief", chief=["a:1"], worker=["b:1"]), {"workers": 3}, "one of the 2 tasks"),
        (sparse_worker(0), {}, "set `workers` to the number of tasks"),
        (sparse_worker(2), {"workers": "auto"}, "set `workers` to the number of tasks"),
        (sparse_worker(2), {"workers": 2}, "set `workers` to the number of tasks"),
        (sparse_worker(1, worker={"1": "b:1"}), {"workers": 2}, "not tell the address of worker 0"),
    ],
)
def test_a_task_whose_part_is_unclear_is_refused(variables, values, message):
    with pytest.raises(eh.UsageError, match=message):
        resolved(variables, **values)


@pytest.mark.parametrize("variables", [STEP, tf_config("chief", chief=["a:1"], worker=["b:1"])])
def test_a_task_that_trains_alone_names_the_setting(variables, run_dir, capsys):
    config = {**CONFIG, "workers": 1}
    with mock.patch.dict(os.environ, variables):
        assert eh.train(FLEXIBLE, config, run_dir=run_dir).state == "completed"
        assert "To train one model on all of them, set workers=auto" in capsys.readouterr().err
        with RunDirectory(run_dir).locked(), pytest.raises(eh.UsageError, match="workers=auto"):
            eh.train(FLEXIBLE, config, run_dir=run_dir)


@pytest.mark.parametrize("more", [{}, {"trial": "7", "cloud": "a1"}])
def test_tf_config_keeps_all_but_the_place_in_the_cluster(more, monkeypatch):
    rest = {"environment": "cloud", "job": {"job_dir": "out"}}
    cluster = {"cluster": {"chief": ["a:1"], "worker": ["b:1"]}, "session_master": "grpc://b:1"}
    whole = json.dumps({**cluster, "task": {"type": "chief", "index": 0, **more}, **rest})
    monkeypatch.setenv("TF_CONFIG", whole)
    with jobs.without_cluster():
        assert json.loads(os.environ["TF_CONFIG"]) == ({**rest, "task": more} if more else rest)
        config = tf.estimator.RunConfig()
    assert (config.is_chief, config.master, config.num_worker_replicas) == (True, "", 1)
    assert os.environ["TF_CONFIG"] == whole


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (tf_config("reader", chief=["a:1"], reader=["b:1"]), "so remove such tasks"),
        (
            tf_config("worker", 2, worker=["a:1", "b:1"]),
            "worker 2, which its cluster does not list",
        ),
        (tf_config("worker", worker="a:1"), "no list of addresses"),
        ({"TF_CONFIG": "{'cluster': {}}"}, "is not JSON"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, "needs a `cluster`"),
    ],
)
def test_a_task_that_cant_be_a_rank_is_refused(variables, message, run_dir, capsys):
    with mock.patch.dict(os.environ, variables):
        assert command("train", FLEXIBLE, f"--run_dir={run_dir}", "--set=workers=auto") == 2
        assert command("exec", "--managed", TESTS / "scripts/flows.py") == 2
    assert capsys.readouterr().err.count(message) == 2 and not run_dir.exists()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
@pytest.mark.horovod
def test_ranks_are_placed_as_horovodrun_places_them(slots):
    from horovod.runner.common.util import hosts

    theirs = hosts.get_host_assignments(
        [hosts.HostInfo(f"h{i}", n) for i, n in enumerate(slots)], 1
    )
    ours = placement.places([each.hostname for each in theirs])
    assert list(map(vars, ours)) == list(map(vars, theirs))


@pytest.mark.mpi
@pytest.mark.horovod
def test_the_choice_of_an_engine(monkeypatch):
    def choose(job=None, *, engine="auto", hosts=None, **known):
        return engines.choose(Config().replace(workers=2, engine=engine, hosts=hosts), job, **known)

    with mock.patch.dict(os.environ, STEP):
        step = jobs.find()
    monkeypatch.setattr(placement, "remote_hosts", lambda config: {"far"})
    monkeypatch.setattr(choice, "_gpu_count", lambda: 0)
    assert choose() == choose(hosts="localhost:2,far:1") == "local"
    assert choose(hosts="far:2") == choose(hosts="far:2", recorded="local") == "mpi"
    assert choose(engine="mpi", recorded="horovod") == choose(recorded="mpi") == "mpi"
    assert choose(called=["mpi"]) == "mpi"
    assert choose(recorded="horovod") == choose(called=["horovod"]) == choose(step) == "horovod"
    with pytest.raises(eh.UsageError, match=r"(?s)srun --mpi=pmix.*set engine=horovod"):
        choose(step, recorded="mpi")
    with pytest.raises(eh.UsageError, match="It is for one machine"):
        choose(engine="local", hosts="far:2")
    with mock.patch.dict(os.environ, PATH=""):
        assert choose(recorded="mpi") == "local"
        with pytest.raises(eh.UsageError, match="no mpirun"):
            choose(engine="mpi")


@pytest.mark.horovod
@pytest.mark.parametrize(
    ("built", "visible", "expected"),
    [("gloo, nccl", "0,1", "horovod"), ("gloo, nccl", "1", "local"), ("gloo", "0,1", "local")],
)
def test_auto_takes_nccl_if_each_worker_has_a_gpu(built, visible, expected, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: A'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(choice, "_HOROVOD_FACTS", f"print({built!r})")
    assert engines.choose(Config().replace(workers=2), None) == expected


def test_a_released_run_of_several_workers_is_horovods(run_dir):
    shutil.copytree(TESTS / "released/interrupted-1", run_dir)
    assert RunDirectory(run_dir).recorded_engine() is None
    config = run_dir / "config.yaml"
    config.write_text(config.read_text().replace("workers: 1", "workers: 2"))
    assert RunDirectory(run_dir).recorded_engine() == eh.load_run(run_dir).engine == "horovod"


@pytest.mark.local
@pytest.mark.horovod
@pytest.mark.usefixtures("fresh_processes")
def test_tf_config_on_horovod_gives_the_bits_of_the_local_engine(pool_of, tmp_path):
    cluster = {"chief": [f"localhost:{s3_server.free_port()}"], "worker": ["localhost:1"]}
    train = [*COMMAND, "train", FLEXIBLE, f"--run_dir={tmp_path}/run", *sets(CONFIG)]
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(background(*train, env=os.environ | tf_config(kind, **cluster)))
            for kind in ("worker", "chief")
        ]
        shown = [each.communicate(timeout=240) for each in tasks]
    assert [each.returncode for each in tasks] == [0, 0], shown
    assert ["completed at step 9" in out for out, _ in shown] == [False, True]
    run = eh.load_run(tmp_path / "run")
    local = pool_of("local", 2).train(FLEXIBLE, CONFIG, tmp_path / "local").run
    assert (run.engine, local.engine, largest_difference(run, local)) == ("horovod", "local", 0)


@pytest.mark.slow
@pytest.mark.mpi
@pytest.mark.horovod
def test_a_script_joins_mpirun(engine, tmp_path):
    script = ["exec", "--managed", f"--set=engine={engine}", TESTS / "scripts/flows.py", "epochs"]
    variables = os.environ | {"OUT": str(tmp_path)}
    done = run_process(*LAUNCHERS["mpi"], "-np", 2, *COMMAND, *script, env=variables)
    assert done.returncode == 0 and "mpirun" not in done.stderr, done.stderr
    assert (eh.load_run(tmp_path).state, eh.load_run(tmp_path).engine) == ("completed", engine)


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.parametrize("package", ["mpich", "impi_rt", "openmpi"])
def test_the_mpirun_of_each_mpi_gives_the_bits_of_the_local_engine(package, pool_of, tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe"] if package == "openmpi" else []
    train = ["train", FLEXIBLE, f"--run_dir={tmp_path}/run", *sets({**CONFIG, "threads": 1})]
    variables = os.environ | mpi_builds.variables_for(package)
    done = run_process("mpirun", *options, "-n", 2, *COMMAND, *train, env=variables)
    assert done.returncode == 0, done.stderr
    local = pool_of("local", 2).train(FLEXIBLE, CONFIG, tmp_path / "local").run
    assert largest_difference(eh.load_run(tmp_path / "run"), local) == 0


@pytest.mark.mpi
@pytest.mark.slow
def test_a_frozen_task_ends_the_job_of_mpirun(run_dir, monkeypatch):
    monkeypatch.setenv("FAULT", "hang:1:7")
    config = {**CONFIG, "checkpoint_every": 5, "worker_timeout_secs": 12}
    train = ["train", FLEXIBLE, f"--run_dir={run_dir}", *sets(config)]
    done = run_process(*LAUNCHERS["mpi"], "-np", 2, *COMMAND, *train)
    assert done.returncode == 1 and "Worker 1 is frozen or dead" in done.stderr, done.stderr
    assert (eh.load_run(run_dir).state, saved_steps(run_dir)) == ("failed", [5])


@pytest.mark.mpi
def test_tasks_with_folders_of_their_own_cant_train_together(pool_of, tmp_path):
    errors = pool_of("mpi", 2).train(FLEXIBLE, CONFIG, tmp_path / "{rank}").errors
    assert all("Worker 1 does not see the files of worker 0" in each for each in errors), errors
    assert not list(tmp_path.iterdir())


@pytest.mark.local
def test_tasks_with_another_config_are_refused(two_workers, run_dir):
    for rank in range(2):
        values = {**CONFIG, "seed": 41 + rank, "data": {"scale": rank}, "max_restarts": rank}
        (run_dir.parent / f"{rank}.yaml").write_text(json.dumps(values))
    for error in two_workers.train(FLEXIBLE, f"{run_dir.parent}/{{rank}}.yaml", run_dir).errors:
        assert "another config than worker 0:\n  data.scale: 0 -> 1\n  seed: differs\nGive" in error
    assert not run_dir.exists()


@pytest.mark.local
@pytest.mark.parametrize("stale", ["the model's file", "at_import.py", "in_model.py"])
def test_tasks_with_other_code_are_refused(stale, two_workers, tmp_path):
    model = """import at_import, models
class Trial(models.Flexible):
    def build_estimator(self):
        import in_model
        return super().build_estimator()
"""
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        for name, text in {
            "the model's file": model,
            "at_import.py": "",
            "in_model.py": "",
        }.items():
            file = folder / (name if name.endswith(".py") else "model.py")
            file.write_text(f"{text}VERSION = {rank if name == stale else 0}\n")
    outcome = two_workers.train(tmp_path / "{rank}/model.py:Trial", CONFIG, tmp_path / "run")
    assert all(f"other code than worker 0:\n  {stale}: " in error for error in outcome.errors)
    assert not saved_steps(tmp_path / "run")


@pytest.mark.horovod
def test_a_task_that_never_comes_is_named(run_dir):
    variables = tf_config("worker", worker=[f"127.0.0.1:{s3_server.free_port()}", "127.0.0.1:1"])
    config = {**CONFIG, "worker_timeout_secs": 0.5}
    with (
        mock.patch.dict(os.environ, variables),
        pytest.raises(eh.RunError, match="Worker 1 has not"),
    ):
        eh.train(FLEXIBLE, config, run_dir=run_dir)


def test_a_post_release_of_tensorflow_is_the_same_build():
    assert versions.is_same_build("2.15.0", "2.15.0.post1")
    assert versions.is_same_build("2.23.0-dev20261201", "2.23.0.dev20261201")
    assert not versions.is_same_build("2.15.0", "2.15.1")


@pytest.mark.horovod
def test_a_build_that_does_not_load_replaces_nothing(tmp_path, monkeypatch):
    files = {
        "horovod/__init__.py": "",
        "horovod/tensorflow.py": "raise ImportError('undefined symbol')",
        "horovod-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: horovod\nVersion: 0",
        "horovod-0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
        "horovod-0.dist-info/RECORD": "",
    }
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = horovod_build.cache_folder(versions.installed_tensorflow(), mpi=False, nccl=True)
    cache.mkdir(parents=True)
    with zipfile.ZipFile(cache / "horovod-0-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    with pytest.raises(eh.RunError, match=r"(?s)undefined symbol.*Nothing has been installed"):
        horovod_build.install(nccl=True)
    assert horovod_build.problem() is None and not list(cache.glob("*.whl"))
