"""Real Slurm, sshd and S3 on two hosts that share no run folder: `make test-clusters`."""

import json
import re
import sys
import time

import mpi_builds
import nodes as hosts
import pytest
import s3_server
from models import FLEXIBLE
from support import ROOT, largest_difference, missing_tool, run_process, sets, wait_until

import estimator_harness as eh

pytestmark = pytest.mark.real_cluster

S3 = s3_server.variables(f"http://{hosts.ADDRESSES['node1']}:9000")
# A lone worker on a host would take all its cores, and so round otherwise.
SMALL = {
    "hyperparameters": {"global_batch_size": 12, "dropout": 0.3},
    "checkpoint_every": 100,
    "threads": 1,
}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    if run_process("sh", "-c", "PATH=$PATH:/usr/sbin; which slurmd && which sshd ip").returncode:
        missing_tool("It needs: apt install iproute2 libpmix-dev munge openssh-server slurm-wlm")
    with hosts.connected(tmp_path_factory.mktemp("nodes"), 2) as both:
        for node in both:
            node.variables |= S3
        server = [s3_server.program(), "server", "--address=:9000", both[0].folder / "s3"]
        both[0].start(*server, **s3_server.SETTINGS)
        wait_until(lambda: not s3(both[1], "mkdir('runs')").returncode, seconds=60)
        hosts.start_sshd(both)
        hosts.start_slurm(both)
        yield both


def s3(node, call):
    return node.run("python", "-c", f"import s3fs; s3fs.S3FileSystem().{call}")


def status(node, url):
    done = node.run("estimator-harness", "status", url, "--json")
    time.sleep(1)
    return json.loads(done.stdout) if done.stdout else {"checkpoints": [], "state": None}


def copy_of(node, url, folder):
    assert not s3(node, f"get('{url}', '{folder}', recursive=True)").returncode
    return eh.load_run(folder)


def assert_same_as_on_one_host(run, model, config, folder):
    config = {**config, "workers": 2, "max_steps": run.step, "engine": "local"}
    assert largest_difference(run, eh.train(model, config, run_dir=folder)) == 0


@pytest.mark.mpi
@pytest.mark.horovod
def test_srun_trains_the_flights_into_a_bucket_and_resumes_after_a_kill(engine, nodes, tmp_path):
    url, config = (
        f"s3://runs/flights-{engine}",
        {"checkpoint_every": 100, "threads": 1, "max_steps": 700},
    )
    srun = ["srun", "--nodes=2", "--kill-on-bad-exit", *["--mpi=pmix"] * (engine == "mpi")]
    train = ["estimator-harness", "train", "wide_deep", f"--run_dir={url}", "--set=workers=auto"]
    job = nodes[0].start(*srun, *train, *sets(config))
    wait_until(lambda: status(nodes[1], url)["checkpoints"], job, seconds=400)
    for task in [each for node in nodes for each in node.processes("bin/estimator-harness train")]:
        task.kill()
    assert job.wait(120) != 0
    killed = status(nodes[1], url)
    for node in nodes:
        node.sh("rm -rf /run/tmp/*")

    done = nodes[0].run(*srun, *train, *sets(config))
    assert done.returncode == 0, done.stderr
    assert f"Resuming from step {killed['checkpoints'][-1]}" in done.stderr
    run = copy_of(nodes[1], url, tmp_path / "copy")
    assert (run.state, run.engine) == ("completed", engine) and killed["checkpoints"][-1] < run.step
    assert_same_as_on_one_host(run, "wide_deep", config, tmp_path / "local")


@pytest.mark.mpi
def test_a_requeued_job_saves_and_resumes(nodes, tmp_path):
    url, first = "s3://runs/requeued", nodes[0]
    config = {**SMALL, "max_steps": 10**7, "checkpoint_every": 1009}
    script = ROOT / "examples/clusters/train.sbatch"
    submitted = first.run(
        "sbatch", "--parsable", script, FLEXIBLE, f"--run_dir={url}", *sets(config)
    )
    job = submitted.stdout.strip()
    output = first.folder / f"slurm-{job}.out"
    wait_until(lambda: status(first, url)["checkpoints"])
    first.sh(f"scontrol requeue {job}")
    wait_until(lambda: output.exists() and "Resuming" in output.read_text(), seconds=300)
    stopped, resumed = re.findall(r"(?:Stopped. Step|Resuming from step) (\d+)", output.read_text())
    assert stopped == resumed
    wait_until(lambda: status(first, url)["checkpoints"][-1] > int(stopped))
    first.sh(f"scancel --signal=USR1 {job}")
    wait_until(lambda: not first.sh("squeue -h"))
    run = copy_of(first, url, tmp_path / "copy")
    assert run.state == "interrupted"
    assert_same_as_on_one_host(run, FLEXIBLE, config, tmp_path / "local")


def test_tasks_train_apart_only_when_told_to(nodes):
    train = ["estimator-harness", "train", FLEXIBLE, *sets({**SMALL, "max_steps": 2})]
    done = nodes[0].run("srun", "--nodes=2", *train, "--run_dir=/run/own")
    assert done.returncode == 2 and done.stderr.count("Set workers=auto") == 2, done.stderr
    done = nodes[0].run("srun", "--nodes=2", *train, "--run_dir=/run/own", "--set=workers=1")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("one of the 2 tasks of srun") == done.stdout.count("completed") == 2


@pytest.mark.mpi
@pytest.mark.horovod
def test_hosts_through_sshd(engine, nodes, tmp_path):
    url, config = f"s3://runs/ssh-{engine}", {**SMALL, "max_steps": 10**7, "engine": engine}
    train = ["estimator-harness", "train", FLEXIBLE, f"--run_dir={url}", *sets(config)]
    launcher = nodes[0].start(*train, "--set=hosts=node2:1,node1:1")
    wait_until(lambda: status(nodes[0], url)["checkpoints"], launcher)
    (remote,) = [p for p in nodes[1].processes("worker_main") if p.cmdline()[1] == "-m"]
    remote.kill()
    step = status(nodes[0], url)["checkpoints"][-1]
    wait_until(lambda: status(nodes[0], url)["checkpoints"][-1] > step + 100, launcher)
    launcher.kill()
    parts = ("worker_main", "mpi_rank", "orted")
    wait_until(lambda: not any(n.processes(part) for n in nodes for part in parts), seconds=30)
    assert_same_as_on_one_host(
        copy_of(nodes[0], url, tmp_path / "copy"), FLEXIBLE, config, tmp_path / "local"
    )


@pytest.mark.mpi
@pytest.mark.horovod
def test_an_unknown_or_changed_host_key_is_refused(engine, nodes):
    known = nodes[0].folder / "known"
    trusted, other_key = known.read_text(), (nodes[0].folder / "user-key.pub").read_text()
    config = {**SMALL, "max_steps": 1, "engine": engine, "hosts": "node1:1,node2:1"}
    train = ["estimator-harness", "train", FLEXIBLE, "--run_dir=/run/refused", *sets(config)]
    try:
        for keys, fix in (("", "`ssh node2` once"), (f"node2 {other_key}", "ssh-keygen -R node2")):
            known.write_text(keys)
            done = nodes[0].run(*train)
            assert (done.returncode, fix in done.stderr) == (2, True), done.stderr
            assert known.read_text() == keys
    finally:
        known.write_text(trusted)


@pytest.mark.horovod
def test_tf_config_across_hosts(nodes, tmp_path):
    url, config = "s3://runs/tf-config", {**SMALL, "max_steps": 30}
    cluster = {"worker": ["node1:2222", "node2:2222"]}
    tasks = [
        node.start(
            *("estimator-harness", "train", FLEXIBLE, f"--run_dir={url}"),
            *sets(config),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index, node in enumerate(nodes)
    ]
    assert [each.wait(240) for each in tasks] == [0, 0]
    run = copy_of(nodes[0], url, tmp_path / "copy")
    assert_same_as_on_one_host(run, FLEXIBLE, config, tmp_path / "local")


CHECKS_TRANSPORT = """
import sys
from estimator_harness.cluster.launch import restarts
from estimator_harness.config.schema import Config
from estimator_harness.signals import StopSignal

config = Config().replace(workers=3, hosts="node2:2,node1:1", worker_timeout_secs=60)
restarts.run_job("transport_checks", sys.argv[1:], config, "mpi", StopSignal(), logs="logs")
"""


@pytest.mark.parametrize("package", ["openmpi", "mpich", "impi_rt"])
def test_other_mpis_through_sshd(package, nodes):
    variables = mpi_builds.variables_for(package) | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}"}
    checks = "sums", "joins", "any_order", "a_worker_that_breaks_off"
    done = nodes[0].run(sys.executable, "-c", CHECKS_TRANSPORT, *checks, **variables)
    assert done.returncode == 0 and done.stderr.count("is done") == 3, done.stderr


COUNTS_HOSTS = """
import models

class Trial(models.Flexible):
    def build_estimator(self):
        place = self.context.distributed
        print(place.allgather((place.local_rank, place.get_num_agents())), flush=True)
        return super().build_estimator()
"""


@pytest.mark.mpi
@pytest.mark.horovod
def test_hosts_with_uneven_slots_are_counted(engine, nodes):
    (nodes[0].folder / "counts.py").write_text(COUNTS_HOSTS)
    config = {**SMALL, "max_steps": 1, "engine": engine, "hosts": "node1:2,node2:1"}
    train = ["train", "counts.py:Trial", f"--run_dir=s3://runs/uneven-{engine}", *sets(config)]
    done = nodes[0].run("estimator-harness", *train, PYTHONPATH=f"{ROOT}/tests")
    assert done.returncode == 0, done.stderr
    assert "[(0, 2), (1, 2), (0, 2)]" in done.stderr
