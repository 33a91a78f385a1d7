"""One writer at a time in a bucket, and what the client assumes of a store."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import threading

import pytest
import s3_server
from support import background

import estimator_harness as eh
from estimator_harness.errors import StorageError
from estimator_harness.loop.state import RunState
from estimator_harness.storage import stores
from estimator_harness.storage.bucket import leases
from estimator_harness.storage.bucket.leases import Leases
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.any_stack

# Writes a new line to the bucket for each that it reads.
HOLDER = """
import sys
from estimator_harness.storage.bucket import leases
from estimator_harness.storage.directory import RunDirectory

leases.RENEW_SECS, leases.TRUST_SECS = 0.2, 0.2
directory = RunDirectory(sys.argv[1])
with directory.locked():
    for line in sys.stdin:
        (directory.path / "logs").mkdir(exist_ok=True)
        directory.worker_log(0).write_text(line)
        directory.flush()
        print("written", flush=True)
"""


@pytest.fixture
def url(bucket, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_SECS", 4)
    monkeypatch.setattr(leases, "TRUST_SECS", 0.2)
    return f"{bucket.url}/run"


@contextlib.contextmanager
def holder(url):
    with background(sys.executable, "-c", HOLDER, url, stdin=-1) as process:
        print("first", file=process.stdin, flush=True)
        assert process.stdout.readline() == "written\n", process.stderr.read()
        yield process


def test_a_second_writer_is_refused(url):
    with holder(url) as process:
        assert RunDirectory(url).is_in_use()
        refusal = pytest.raises(eh.UsageError, match=f"{url} is in use by process {process.pid}")
        with refusal, RunDirectory(url).locked():
            pass
        assert process.communicate("second\n")[0] == "written\n"
    assert not RunDirectory(url).is_in_use()


def test_a_paused_writers_lease_expires_and_it_never_writes_again(url, bucket):
    with holder(url) as process:
        process.send_signal(signal.SIGSTOP)
        with RunDirectory(url).locked():
            pass
        process.send_signal(signal.SIGCONT)
        _, said = process.communicate("second\n")
    assert "has been taken over by another process" in said
    assert bucket.fs.cat_file(f"{url}/logs/worker-0.log") == b"first\n"


def test_a_dead_process_of_this_machine_is_not_waited_for(url, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_SECS", 10**6)
    with holder(url):
        pass
    assert not RunDirectory(url).is_in_use()
    with RunDirectory(url).locked():
        assert RunDirectory(url).is_in_use()


def test_of_many_at_once_one_gets_the_lease(url):
    store, start, end = stores.resolve(url)[0], threading.Barrier(6), threading.Barrier(6)

    def contend(_):
        start.wait()
        with contextlib.ExitStack() as stack:
            try:
                return stack.enter_context(Leases(store.client, "run").holding())
            except eh.UsageError:
                return None
            finally:
                end.wait()

    with pytest.MonkeyPatch.context() as patch, concurrent.futures.ThreadPoolExecutor(6) as pool:
        patch.setattr(leases, "RENEW_SECS", 0.2)
        assert sum(each is not None for each in pool.map(contend, range(6))) == 1


def test_a_write_without_a_lease_fails(url, bucket):
    files = {"checkpoints/4/manifest.json": b"{}", "checkpoints/4/model.ckpt.index": b"index"}
    directory = RunDirectory(url)
    with directory.locked():
        guard = directory.store.guard_of(directory.path)
        guard()
    s3_server.upload(bucket, files, url)
    before = s3_server.contents(bucket, url)
    directory.path.mkdir()
    writes = [
        guard,
        lambda: directory.store.guard_of(directory.path),
        lambda: directory.flush(),
        lambda: directory.checkpoints.remove([4]),
        lambda: directory.checkpoints.set_aside_after(0),
        lambda: directory.checkpoints.commit(8, {}, RunState()),
    ]
    for write in writes:
        with pytest.raises(StorageError, match=f"holds no claim on {url}"):
            write()
    assert s3_server.contents(bucket, url) == before


@pytest.mark.parametrize("removed", ["run/logs", "run", ""])
def test_a_removal_leases_the_run_that_it_touches(removed, url, bucket, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECS", 0.2)
    store, path = stores.resolve(f"{bucket.url}/{removed}")
    with Leases(store.client, "run").holding():
        s3_server.upload(bucket, {"run.json": b"{}", "logs/worker-0.log": b"line"}, url)
        with pytest.raises(eh.UsageError, match="is in use"):
            store.remove(path)
        assert bucket.fs.exists(f"{url}/logs/worker-0.log")
    store.remove(path)
    assert store.names_in(path) == set()


def test_other_peoples_claims_are_left_alone(bucket):
    theirs = {"claims/2023": b"rows", "claims/cars.csv": b"rows", "run.json": b"{}"}
    s3_server.upload(bucket, {**theirs, "old/file": b""}, bucket.url)
    store, path = stores.resolve(f"{bucket.url}/old")
    store.remove(path)
    assert s3_server.contents(bucket, bucket.url) == theirs


def test_a_listing_goes_past_its_first_page(bucket):
    names = {f"many/{number}": b"" for number in range(1005)}
    s3_server.upload(bucket, names, bucket.url)
    store, path = stores.resolve(f"{bucket.url}/many")
    assert len(store.names_in(path)) == len(store.mirror.listing(path)) == 1005


def test_a_file_of_several_parts_is_created_once(bucket, tmp_path):
    file = tmp_path / "large"
    file.write_bytes(os.urandom(2**20) * 101)
    client = stores.resolve(bucket.url)[0].client
    assert [client.create("large", file, lambda: None) for _ in range(2)] == [True, False]
    assert bucket.fs.info(f"{bucket.url}/large")["ETag"].endswith('-3"')
    assert client.download("large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("typed", ["S3://{}/a//b/", "s3:/{}/a/b", "s3://{}/a/b "])
def test_a_url_as_people_type_it(typed):
    assert RunDirectory(typed.format("my.bucket")).location == "s3://my.bucket/a/b"


@pytest.mark.parametrize("typed", ["s3://", "s3://bucket/../other", "s3://bucket/run?X-Amz=secret"])
def test_a_url_that_names_no_folder_is_refused(typed):
    with pytest.raises(eh.UsageError, match="s3://BUCKET/FOLDER") as refusal:
        RunDirectory(typed)
    assert "secret" not in str(refusal.value)
