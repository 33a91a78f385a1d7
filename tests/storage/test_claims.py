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
from estimator_harness.storage.bucket import claims, mirror
from estimator_harness.storage.directory import RunDirectory

pytestmark = pytest.mark.any_stack

# Writes a new line to the bucket for each that it reads.
HOLDER = """
import sys
from estimator_harness.storage.bucket import claims, writer
from estimator_harness.storage.directory import RunDirectory

claims.RENEW_SECS, claims.TRUST_SECS = 0.2, 0.2
directory = RunDirectory(sys.argv[1])
with directory.claim():
    for line in sys.stdin:
        (directory.path / "logs").mkdir(exist_ok=True)
        directory.worker_log(0).write_text(line)
        writer.upload_changes(directory.path)
        print("written", flush=True)
"""


@pytest.fixture
def url(bucket, monkeypatch):
    monkeypatch.setattr(claims, "EXPIRY_SECS", 4)
    monkeypatch.setattr(claims, "TRUST_SECS", 0.2)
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
        with refusal, RunDirectory(url).claim():
            pass
        assert process.communicate("second\n")[0] == "written\n"
    assert not RunDirectory(url).is_in_use()


def test_a_paused_writers_claim_expires_and_it_never_writes_again(url, bucket):
    with holder(url) as process:
        process.send_signal(signal.SIGSTOP)
        with RunDirectory(url).claim():
            pass
        process.send_signal(signal.SIGCONT)
        _, said = process.communicate("second\n")
    assert "has been taken over by another process" in said
    assert bucket.fs.cat_file(f"{url}/logs/worker-0.log") == b"first\n"


def test_a_dead_process_of_this_machine_is_not_waited_for(url, monkeypatch):
    monkeypatch.setattr(claims, "EXPIRY_SECS", 10**6)
    with holder(url):
        pass
    assert not RunDirectory(url).is_in_use()
    with RunDirectory(url).claim():
        assert RunDirectory(url).is_in_use()


def test_of_many_at_once_one_gets_the_claim(url):
    path, start, end = mirror.local_path(url), threading.Barrier(6), threading.Barrier(6)
    store = mirror.mirror_of(path)

    def contend(_):
        start.wait()
        with contextlib.ExitStack() as stack:
            try:
                return stack.enter_context(claims.Claims(store.client, "run").holding())
            except eh.UsageError:
                return None
            finally:
                end.wait()

    with pytest.MonkeyPatch.context() as patch, concurrent.futures.ThreadPoolExecutor(6) as pool:
        patch.setattr(claims, "RENEW_SECS", 0.2)
        assert sum(each is not None for each in pool.map(contend, range(6))) == 1


def test_a_listing_goes_past_its_first_page(bucket):
    names = {f"many/{number}": b"" for number in range(1005)}
    s3_server.upload(bucket, names, bucket.url)
    path = mirror.local_path(f"{bucket.url}/many")
    assert len(mirror.names_in(path)) == len(mirror.mirror_of(path).listing(path)) == 1005


def test_a_file_of_several_parts_is_created_once(bucket, tmp_path):
    file = tmp_path / "large"
    file.write_bytes(os.urandom(2**20) * 101)
    client = mirror.mirror_of(mirror.local_path(bucket.url)).client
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
