"""Only the job's own tasks get a rank, and only their messages are unpickled."""

import concurrent.futures
import http.client
import os
import stat
from unittest import mock

import pytest
import s3_server
from support import wait_until

import estimator_harness as eh
from estimator_harness.cluster import jobs, rendezvous, signing
from estimator_harness.cluster.engines import gloo
from estimator_harness.cluster.launch import placement
from estimator_harness.scripts.request import ScriptRequest
from estimator_harness.scripts.script import Script
from estimator_harness.storage import job_secret
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.any_stack


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(job_secret, "SHARING_SECS", 0.2)


def store_with(secret):
    with mock.patch.dict(os.environ, {job_secret.VARIABLE: secret * 16}):
        return job_secret.SecretFiles([], "")


def message_of(secret, rank, value):
    """The first that such a worker sends."""
    sent = []
    signing.SignedObjects(secret, rank, lambda data: sent.append(data) or []).all_gather(value)
    return sent[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda _: message_of(b"another job's", 1, "theirs"),
        lambda _: message_of(b"ours", 0, "theirs"),
        lambda message: message[:-2] + b"x.",
        lambda message: message[32:],
        lambda _: b"",
    ],
    ids=["another secret", "another rank", "changed", "unsigned", "empty"],
)
def test_a_message_that_is_not_signed_is_not_unpickled(change):
    def first_worker(theirs):
        return signing.SignedObjects(b"ours", 0, lambda own: [own, theirs])

    genuine = message_of(b"ours", 1, "theirs")
    assert first_worker(genuine).all_gather("own") == ["own", "theirs"]
    with mock.patch("pickle.loads") as loads, pytest.raises(eh.RunError, match="worker 1 is not"):
        first_worker(change(genuine)).all_gather("own")
    assert loads.call_count == 1  # Its own.


def test_a_message_counts_only_once():
    genuine = message_of(b"ours", 1, "theirs")
    worker = signing.SignedObjects(b"ours", 0, lambda own: [own, genuine])
    worker.all_gather(None)
    with pytest.raises(eh.RunError, match="not signed"):
        worker.all_gather(None)


def test_a_task_without_the_secret_gets_no_rank(run_dir):
    chief = "127.0.0.1", s3_server.free_port()

    def join(rank, store, report, timeout_secs=60):
        job = jobs.Job(launcher=jobs.TF_CONFIG, rank=rank, size=2, chief=chief, name="job")
        return rendezvous.join(job, store, report, lambda reports, _: reports, timeout_secs)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(join, 0, RunDirectory(run_dir).secret_store(), "first")
        (file,) = wait_until(lambda: list(run_dir.glob(".*")))
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        RunDirectory(run_dir).check_is_ours_or_empty()  # As after a kill at this point.
        with pytest.raises(eh.RunError, match="has not accepted this task"):
            join(1, store_with("x"), "with another secret", timeout_secs=2)
        with pytest.raises(eh.UsageError, match="does not see the files of worker 0"):
            join(1, RunDirectory(run_dir.parent / "other").secret_store(), "with another folder")
        second = join(1, RunDirectory(run_dir).secret_store(), "second")
        assert first.result() == second == ["first", "second"]
    assert not run_dir.exists()


@pytest.mark.horovod
def test_horovods_server_answers_only_the_workers():
    with gloo.serving(placement.places(["a", "a"]), "127.0.0.1", 60) as (variables, _):
        address, _, token = variables["HOROVOD_GLOO_RENDEZVOUS_ADDR"].partition("/")

        def status(method, path):
            connection = http.client.HTTPConnection(address)
            connection.request(method, path, headers={"Content-Length": "0"})
            return connection.getresponse().status

        assert status("PUT", f"/{token}/global/1") == status("GET", f"/{token}/global/1") == 200
        for method in ("GET", "HEAD", "PUT", "DELETE"):
            assert status(method, "/global/1") == status(method, "/other/global/1") == 403


def test_the_secret_goes_through_a_bucket(bucket):
    ours, theirs = (RunDirectory(f"{bucket.url}/run").secret_store() for _ in range(2))
    name = signing.new_name()
    with ours.offering(name) as secret:
        assert theirs.find(name) == secret and theirs.find(f"{name}/../{name}") is None
    assert theirs.find(name) is None and not s3_server.contents(bucket, bucket.url)


def test_a_scripts_tasks_share_its_output_folder_or_their_own(tmp_path, monkeypatch):
    def store_on(host, *arguments):
        (tmp_path / host).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / host)
        monkeypatch.setenv("HOME", str(tmp_path / host))
        request = ScriptRequest.resolve(Script("train.py", arguments), False, [], [])
        return request.secret_store()

    name = signing.new_name()
    with store_on("a", f"--output_dir={tmp_path}/out", "--data_dir=data").offering(name) as secret:
        assert store_on("a").find(name) == secret
        assert store_on("b", "--job-dir", f"{tmp_path}/out").find(name) == secret
        assert store_on("b").find(name) is None
        assert job_secret.VARIABLE in str(store_on("b").not_shared(1))
        (tmp_path / "a").chmod(0o777)  # Anyone could have put it there.
        assert store_on("a").find(name) is None
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "b"]


def test_a_short_secret_is_refused(monkeypatch, run_dir):
    monkeypatch.setenv(job_secret.VARIABLE, "1234")
    with pytest.raises(eh.UsageError, match="too short"):
        RunDirectory(run_dir).secret_store()
