"""A run in a bucket, on a real S3 server, against the same run on a disk."""

import json
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import s3_server
import tensorflow as tf
from models import FLEXIBLE, batches, trial_of
from search_models import BOWL
from support import TESTS, command, history, largest_difference, run_process, weights
from table_models import TABLES

import estimator_harness as eh
from estimator_harness.errors import StorageError
from estimator_harness.storage.bucket import client
from estimator_harness.trials.request import TrialRequest

CONFIG = {
    "hyperparameters": {"global_batch_size": 12, "dropout": 0.3, "export": True},
    "max_steps": 12,
    "validate_every": 6,
    "checkpoint_every": 4,
}


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    return eh.train(FLEXIBLE, CONFIG, run_dir=tmp_path_factory.mktemp("disk"))


@pytest.fixture
def assert_same(bucket, tmp_path_factory):
    def check(url, other):
        copy = eh.load_run(s3_server.download(bucket, url, tmp_path_factory.mktemp("copy")))
        assert largest_difference(copy, other) == 0
        assert history(copy) == history(other)
        assert (copy.state, copy.checkpoints) == ("completed", other.checkpoints)
        assert all(Path(each, "saved_model.pb").exists() for each in copy.exports.values())
        assert copy.exports.keys() == other.exports.keys()
        return copy

    return check


def files_of(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_every_command_takes_a_url(bucket, on_disk, assert_same, tmp_path, capsys):
    url = f"{bucket.url}/a run"
    run = eh.train(FLEXIBLE, CONFIG, run_dir=url)
    copy = assert_same(url, on_disk)
    assert (run.run_dir, run.checkpoint) == (url, f"{url}/checkpoints/12/model.ckpt")
    assert run.metrics == on_disk.metrics and run.exports["raw"].startswith(f"{url}/exports/raw/")
    assert tf.train.latest_checkpoint(copy.run_dir) == copy.checkpoint
    assert run.estimator().evaluate(batches) == on_disk.estimator().evaluate(batches)

    def shown(*arguments):
        capsys.readouterr()
        assert command(*arguments) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    assert "completed at step 12" in shown("status", f"{url}/")
    assert shown("evaluate", url, "--json") == shown("evaluate", on_disk.run_dir, "--json")
    assert shown("report", url) == f"{url}/report.html\n"
    assert b"<svg" in bucket.fs.cat_file(f"{url}/report.html")
    folder = shown("export", url, f"--output={bucket.url}/served").split()[1]
    assert bucket.fs.isfile(f"{folder}/saved_model.pb")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"x": [0.5, 1, 2, 3], "id": 3}) + "\n")
    shown("predict", url, f"--input={rows}", f"--output={bucket.url}/out.jsonl")
    expected = shown("predict", on_disk.run_dir, f"--input={rows}")
    assert bucket.fs.cat_file(f"{bucket.url}/out.jsonl").decode() == expected
    assert not any(s3_server.SECRET.encode() in each for each in files_of(copy.run_dir).values())


@pytest.mark.parametrize("every", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_request_changes_nothing(every, bucket, on_disk, assert_same):
    with s3_server.kill_points(bucket, f"{bucket.url}/run", every) as states:
        eh.train(FLEXIBLE, CONFIG, run_dir=f"{bucket.url}/run")
    assert len(states) > 3
    for number, state in enumerate(states):
        url = s3_server.upload(bucket, state, f"{bucket.url}/killed-{number}")
        eh.train(FLEXIBLE, CONFIG, run_dir=url)
        assert_same(url, on_disk)


def test_a_run_moves_between_a_disk_and_a_bucket(bucket, on_disk, tmp_path):
    eh.train(FLEXIBLE, {**CONFIG, "max_steps": 4}, run_dir=tmp_path / "first")
    url = s3_server.upload(bucket, files_of(tmp_path / "first"), f"{bucket.url}/run")
    eh.train(FLEXIBLE, {**CONFIG, "max_steps": 8}, run_dir=url)
    bucket.fs.pipe_file(f"{url}/checkpoints/12/model.ckpt.index", b"of a killed upload")
    assert 12 not in eh.load_run(url).checkpoints
    last = eh.train(FLEXIBLE, CONFIG, run_dir=s3_server.download(bucket, url, tmp_path / "last"))
    assert largest_difference(last, on_disk) == 0


def test_a_released_run_opens_in_a_bucket(bucket, tmp_path):
    folder = shutil.copytree(TESTS / "released/format-1", tmp_path / "run")
    run = eh.load_run(s3_server.upload(bucket, files_of(folder), f"{bucket.url}/run"))
    assert (run.step, run.metrics) == (eh.load_run(folder).step, eh.load_run(folder).metrics)


def test_a_damaged_checkpoint_is_set_aside(bucket, on_disk, assert_same, capsys):
    url = f"{bucket.url}/run"
    eh.train(FLEXIBLE, {**CONFIG, "max_steps": 8}, run_dir=url)
    bucket.fs.pipe_file(f"{url}/checkpoints/8/model.ckpt.index", b"rot")
    eh.train(FLEXIBLE, CONFIG, run_dir=url)
    assert "Falling back to the checkpoint of step 6" in capsys.readouterr().err
    assert bucket.fs.cat_file(f"{url}/damaged/8/model.ckpt.index") == b"rot"
    assert_same(url, on_disk)


def cut_at(bucket, part):
    def look(data):
        if data.startswith(b"PUT ") and part in data[:200]:
            bucket.line.is_cut, bucket.line.on_request = True, lambda data: None
            cut.set()

    bucket.line.on_request, cut = look, threading.Event()
    return cut


def test_a_short_outage_is_waited_out(bucket, on_disk, assert_same, capsys):
    def mend():
        cut.wait(120)
        time.sleep(2)
        bucket.line.is_cut = False

    cut = cut_at(bucket, b"/checkpoints/8/")
    threading.Thread(target=mend, daemon=True).start()
    eh.train(FLEXIBLE, CONFIG, run_dir=f"{bucket.url}/run")
    assert cut.is_set()
    assert_same(f"{bucket.url}/run", on_disk)


def test_a_long_outage_ends_the_run_and_loses_no_checkpoint(
    bucket, on_disk, assert_same, monkeypatch
):
    url = f"{bucket.url}/run"
    monkeypatch.setattr(client, "OUTAGE_SECS", 1)
    cut_at(bucket, b"/checkpoints/8/")
    with pytest.raises(eh.RunError, match=r"has stopped answering.*saved before is whole"):
        eh.train(FLEXIBLE, CONFIG, run_dir=url)
    bucket.line.is_cut = False
    assert eh.load_run(url).checkpoints == [4, 6]
    bucket.fs.rm(f"{url}/claims", recursive=True)  # Which would expire, as test_claims shows.
    eh.train(FLEXIBLE, CONFIG, run_dir=url)
    assert_same(url, on_disk)


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, ["--run_dir={url}/run"], "No access to s3://"),
        (
            {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
            ["--run_dir={url}/run"],
            "No access",
        ),
        ({}, ["--run_dir={url}-not/run"], "-not does not exist. Create it"),
        ({}, ["--run_dir={folder}", "--set=warm_start={url}-not/run"], "-not does not exist"),
        ({}, ["--run_dir=s3://key:wrong-secret@bucket/run"], "has credentials"),
        ({}, ["--run_dir={folder}", "--set=warm_start=s3://k:wrong-secret@b/r"], "has credentials"),
    ],
)
def test_a_wrong_setting_fails_before_tensorflow_starts(
    variables, arguments, message, bucket, run_dir, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    program = (
        "import sys; from estimator_harness.cli import main; "
        "print(main.exit_status(lambda: main.dispatch(sys.argv[1:])), 'tensorflow' in sys.modules)"
    )
    arguments = [each.format(url=bucket.url, folder=run_dir) for each in arguments]
    done = run_process(sys.executable, "-c", program, "train", FLEXIBLE, *arguments)
    assert (done.stdout, message in done.stderr) == ("2 False\n", True), done.stderr
    assert "wrong-secret" not in done.stderr and not run_dir.exists()


def test_a_worker_that_starts_in_an_outage_reports_the_store(bucket, monkeypatch):
    """A search counts any other error as its trial's."""
    monkeypatch.setattr(client, "OUTAGE_SECS", 0)
    sent = TrialRequest.resolve(FLEXIBLE, [CONFIG], f"{bucket.url}/run").to_json()
    monkeypatch.setattr(sys, "path", list(sys.path))
    bucket.line.is_cut = True
    with pytest.raises(StorageError, match="has stopped answering"):
        TrialRequest.from_json(sent).directory.find_record()


def test_a_fatal_error_reaches_the_log_in_the_bucket(bucket):
    def broken_input():
        raise KeyError("no such column")

    with pytest.raises(KeyError):
        eh.train(trial_of(train_input=broken_input), {"max_steps": 1}, run_dir=f"{bucket.url}/run")
    log = bucket.fs.cat_file(f"{bucket.url}/run/logs/worker-0.log").decode()
    assert log.count("KeyError: 'no such column'") == 1 and "in broken_input" in log


def test_a_run_in_cloud_storage_resumes_to_the_same_bits(gcs, on_disk, tmp_path):
    gcs.allowed_prefix = "a run/"
    eh.train(FLEXIBLE, {**CONFIG, "max_steps": 4}, run_dir=f"{gcs.url}/a run")
    run = eh.train(FLEXIBLE, CONFIG, run_dir=f"{gcs.url}/a run")
    assert (run.state, run.metrics) == ("completed", on_disk.metrics)
    for name, stored in gcs.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(stored.content)
    assert largest_difference(eh.load_run(tmp_path / "a run"), on_disk) == 0


def test_other_peoples_objects_are_left_alone(bucket):
    bucket.fs.pipe_file(f"{bucket.url}/data/rows.csv", b"1")
    with pytest.raises(eh.UsageError, match=rf"{bucket.url}/data is not empty"):
        eh.train(FLEXIBLE, CONFIG, run_dir=f"{bucket.url}/data")
    with pytest.raises(eh.UsageError, match=r"rows\.csv is a file"):
        eh.train(FLEXIBLE, CONFIG, run_dir=f"{bucket.url}/data/rows.csv")
    assert list(s3_server.contents(bucket, bucket.url)) == ["data/rows.csv"]


@pytest.mark.parametrize(
    ("key", "source"),
    [("warm_start", "run"), ("continue_from", "stock"), ("warm_start", "stock/model.ckpt-12")],
)
def test_a_run_starts_from_a_bucket(key, source, bucket, on_disk, tmp_path):
    s3_server.upload(bucket, files_of(on_disk.run_dir), f"{bucket.url}/run")
    saved = files_of(Path(on_disk.checkpoint).parent).items()
    stock = {name.replace("ckpt.", "ckpt-12."): data for name, data in saved if "ckpt." in name}
    stock["checkpoint"] = f'model_checkpoint_path: "{bucket.url}/stock/model.ckpt-12"'.encode()
    s3_server.upload(bucket, stock, f"{bucket.url}/stock")
    runs = [
        eh.train(FLEXIBLE, {**CONFIG, "max_steps": 13, key: start}, run_dir=tmp_path / name)
        for name, start in (("a", f"{bucket.url}/{source}"), ("b", on_disk.checkpoint))
    ]
    assert largest_difference(*runs) == 0


@pytest.mark.slow_unless_local
def test_workers_with_disks_of_their_own_resume_their_shards(two_workers, bucket, tmp_path):
    """Each process has its own working copy, and so shares no file with the other."""
    config = {"hyperparameters": {"global_batch_size": 12}, "max_steps": 9, "validate_every": 4}
    url = f"{bucket.url}/run"
    assert two_workers.train(TABLES, {**config, "max_steps": 4}, url, **bucket.variables).run.step
    resumed = two_workers.train(TABLES, config, url, **bucket.variables).run
    straight = two_workers.train(TABLES, config, tmp_path / "disk").run
    copy = s3_server.download(bucket, url, tmp_path / "copy")
    assert resumed.metrics == straight.metrics
    assert largest_difference(weights(eh.load_run(copy)), straight) == 0
    tables = [files_of(Path(each, "checkpoints/9/tables")) for each in (copy, straight.run_dir)]
    assert tables[0] == tables[1] != {}
    assert sorted(files_of(copy / "logs")) == ["worker-0.log", "worker-1.log"]


@pytest.mark.local
@pytest.mark.any_stack
@pytest.mark.slow
def test_launched_workers_restart_from_the_bucket(
    bucket, pool_of, assert_same, tmp_path, monkeypatch
):
    straight = pool_of("local", 2).train(FLEXIBLE, CONFIG, tmp_path / "disk").run
    monkeypatch.setenv("FAULT", "die_once:0:7")
    monkeypatch.setenv("FAULT_MARKER", str(tmp_path / "died"))
    eh.train(FLEXIBLE, {**CONFIG, "workers": 2}, run_dir=f"{bucket.url}/run")
    assert (tmp_path / "died").exists()
    assert_same(f"{bucket.url}/run", straight)


@pytest.mark.any_stack
def test_a_search_goes_on_in_a_bucket(bucket, tmp_path):
    ranges = {"x": {"type": "float", "min": 0, "max": 10}}
    config = {"hyperparameters": ranges, "max_steps": 4, "validate_every": 1}
    url = f"{bucket.url}/search"
    eh.search(BOWL, {**config, "search": {"max_trials": 2}}, run_dir=tmp_path / "first")
    s3_server.upload(bucket, files_of(tmp_path / "first"), url)
    search = eh.search(BOWL, {**config, "search": {"max_trials": 3}}, run_dir=url)
    copy = eh.load_run(s3_server.download(bucket, url, tmp_path / "copy"))
    assert [each["run_dir"] for each in search.trials] == [f"{url}/trials/{n}" for n in range(3)]
    assert (search.state, search.metrics) == ("completed", copy.metrics)
    assert eh.load_run(tmp_path / "copy/trials/2").state == "completed"
    assert (tmp_path / "copy/logs/trial-2.log").exists()
    assert command("report", url, f"--output={tmp_path}/page.html") == 0
