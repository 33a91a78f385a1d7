"""What the client makes of each store's failures, rights and listings."""

import json
import os
import stat

import botocore.session
import fsspec
import pytest
from gcs_server import Refusal

import estimator_harness as eh
from estimator_harness import scratch
from estimator_harness.errors import StorageError
from estimator_harness.storage import stores
from estimator_harness.storage.bucket.client import AccessDenied, unguarded
from estimator_harness.storage.directory import RunDirectory


def client_of(store):
    return stores.resolve(store.url)[0].client


def sparse_file(folder, mebibytes):
    with (folder / "large").open("wb") as file:
        file.truncate(mebibytes * 2**20)
    return folder / "large"


def once(is_due, error):
    """A hook of the mock, which fails the first request that is due."""
    failed = []

    def hook(request):
        if is_due(request) and not failed:
            failed.append(request)
            raise error

    hook.failed = failed
    return hook


def is_part(request):
    return request.method == "POST" and "upload_id" in request.query


@pytest.mark.any_stack
@pytest.mark.parametrize(("status", "code"), [(404, "NoSuchUpload"), (403, "AccessDenied")])
def test_an_upload_in_parts_outlives_its_lost_last_answer(status, code, bucket, tmp_path):
    lost = []

    def refuse_abort(data):
        """Amazon does so once the upload is complete, or without that right. MinIO does not."""
        if data.startswith(b"DELETE ") and b"uploadId=" in data[:300]:
            body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>"
            head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}"
            return f"{head}\r\n\r\n{body}".encode()

    def loses_answer(data):
        if data.startswith(b"POST ") and b"uploadId=" in data[:300] and not lost:
            lost.append(data)
            return True
        return False

    bucket.line.loses_answer, bucket.line.own_answer = loses_answer, refuse_abort
    client_of(bucket).write("large", sparse_file(tmp_path, 101), unguarded)
    assert lost and bucket.fs.size(f"{bucket.url}/large") == 101 * 2**20


@pytest.mark.parametrize(
    ("moment", "error"),
    [("after", ConnectionError()), ("before", Refusal(404)), ("before", Refusal(410))],
)
def test_a_resumable_upload_is_begun_again(moment, error, gcs, tmp_path):
    setattr(gcs, moment, hook := once(is_part, error))
    client_of(gcs).write("large", sparse_file(tmp_path, 6), unguarded)
    assert hook.failed and len(gcs.objects["large"].content) == 6 * 2**20


@pytest.mark.parametrize("mebibytes", [0, 6])
def test_cloud_storage_creates_an_object_once(mebibytes, gcs, tmp_path):
    file, store = sparse_file(tmp_path, mebibytes), client_of(gcs)
    assert [store.create("new", file, unguarded) for _ in range(2)] == [True, False]
    store.copy("new", "copy", unguarded)
    assert store.download("copy", tmp_path / "back") and not store.download("none", tmp_path / "no")
    assert (tmp_path / "back").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("status", [401, 429, 503])
@pytest.mark.parametrize("change", ["write", "delete"])
def test_cloud_storage_gets_no_retry_past_the_guard(change, status, gcs):
    gcs.put("run.json", b"the new job's")
    gcs.before = once(lambda request: request.method != "GET", Refusal(status))

    def guard():
        if gcs.before.failed:
            raise StorageError("taken over")

    content = [b"the old job's"] if change == "write" else []
    with pytest.raises(StorageError, match="taken over"):
        getattr(client_of(gcs), change)("run.json", *content, guard)
    assert gcs.objects["run.json"].content == b"the new job's"


def test_a_missing_bucket_or_file_is_no_outage(gcs, tmp_path):
    with pytest.raises(eh.UsageError, match="-not does not exist"):
        RunDirectory(f"{gcs.url}-not/run").check_is_ours_or_empty()
    with pytest.raises(FileNotFoundError):
        client_of(gcs).write("key", tmp_path / "gone", unguarded)


def test_a_removal_spares_names_that_begin_alike(gcs, monkeypatch):
    siblings = {"trials/10/run.json", "trials/1.txt"}
    for name in (*siblings, "trials/1/run.json"):
        gcs.put(name, b"{}")
    store, path = stores.resolve(f"{gcs.url}/trials/1")
    store.remove(path)
    assert gcs.objects.keys() == siblings

    from gcsfs.core import GCSFileSystem

    from estimator_harness.compat.private.gcs_filesystem import FileSystem

    def find_as_in_2024_12(fs, path, **options):
        folder, _, name = path.rpartition("/")
        return GCSFileSystem(token="anon").find(folder, prefix=name, **options)

    monkeypatch.setattr(client_of(gcs)._connect(), "find", find_as_in_2024_12.__get__(FileSystem))
    store.remove(path)
    assert gcs.objects.keys() == siblings


def assert_has_rights_to_run_alone(url):
    directory = RunDirectory(f"{url}/team/run")
    with directory.locked():
        directory.work_as(0)
        directory.open_log("worker-0").close()
    assert directory.store.names_in(directory.path) == {"claims", "logs"}
    directory.store.remove(directory.path / "logs")
    assert directory.store.names_in(directory.path) == {"claims"}
    for other in ("team", "team/other", "team/run-2"):
        with pytest.raises(AccessDenied, match=f"No access to {url}/{other}"):
            directory.store.fetch(stores.local_path(f"{url}/{other}"))


def test_rights_to_one_prefix_are_enough_in_cloud_storage(gcs):
    gcs.allowed_prefix = "team/run/"
    assert_has_rights_to_run_alone(gcs.url)


@pytest.mark.any_stack
def test_rights_to_one_prefix_are_enough_in_s3(bucket, monkeypatch):
    arn = f"arn:aws:s3:::{bucket.url.removeprefix('s3://')}"
    below = {"StringLike": {"s3:prefix": "team/run/*"}}
    statements = [
        {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": arn, "Condition": below},
        {"Effect": "Allow", "Action": "s3:*", "Resource": f"{arn}/team/run/*"},
    ]
    sts = botocore.session.Session().create_client("sts", endpoint_url=bucket.line.endpoint)
    role = sts.assume_role(
        RoleArn="arn:aws:iam::000000000000:role/run",
        RoleSessionName="run",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", role["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", role["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", role["SessionToken"])
    assert_has_rights_to_run_alone(bucket.url)


def test_one_forbidden_object_is_not_taken_for_a_missing_one(gcs):
    def forbid(request):
        if request.path.endswith("seed.yaml") or request.query.get("prefix") == "run/seed.yaml":
            raise Refusal(403)

    gcs.put("run/seed.yaml", b"seed: 1")
    gcs.before = forbid
    with pytest.raises(AccessDenied):
        client_of(gcs).has("run/seed.yaml")


@pytest.mark.any_stack
def test_a_runs_files_are_private_here_and_there(bucket, monkeypatch):
    settings = {"s3_additional_kwargs": {"ACL": "public-read"}}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    sent = []
    bucket.line.on_request = sent.append
    client_of(bucket).write("seed.yaml", b"seed: 1", unguarded)
    assert b"x-amz-acl" not in b"".join(sent).lower()

    file = stores.fetched(f"{bucket.url}/seed.yaml")
    assert file.read_bytes() == b"seed: 1" and file.is_relative_to(scratch.folder().resolve())
    assert stat.S_IMODE(os.stat(scratch.folder()).st_mode) == 0o700
