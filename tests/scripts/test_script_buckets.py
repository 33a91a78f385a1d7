"""A managed script whose model_dir is in a bucket, against the same script on a disk."""

import fnmatch
import os
import sys
from unittest import mock

import pytest
import s3_server
import script_runs
import support
import tensorflow as tf

import estimator_harness as eh
from estimator_harness.objects.state import ObjectState
from estimator_harness.storage import stores
from estimator_harness.storage.bucket import mirror
from estimator_harness.storage.scripts.portable_paths import movable_folder

FLAGS = ("--managed", "--set=seed=0", "--set=checkpoint_every=3")


def run(bucket, url, folder, *arguments):
    with mock.patch.dict(os.environ, OUT=url):
        assert support.command("exec", *FLAGS, script_runs.FLOWS, *arguments) == 0
    return script_runs.Left.at(s3_server.download(bucket, url, folder))


@pytest.mark.parametrize(
    ("flow", "every"),
    [
        ("reads_the_model_dir", 61),
        *(pytest.param(flow, 7, marks=pytest.mark.slow) for flow in script_runs.ALL[:-1]),
    ],
)
def test_a_kill_at_any_request_changes_nothing(flow, every, bucket, tmp_path):
    on_disk = script_runs.run(tmp_path / "disk", flow, "random", flags=FLAGS)
    url = f"{bucket.url}/out"
    with s3_server.kill_points(bucket, url, every) as states:
        left = run(bucket, url, tmp_path / "copy", flow, "random")
    left.assert_is_close_to(on_disk, 0)
    assert left.checkpoints == on_disk.checkpoints
    assert eh.load_run(url).state == "completed"
    assert not bucket.fs.find(f"{url}/harness/journal")
    # Without its command, the script has finished, and a second start trains on.
    unfinished = [each for each in states if "harness/journal/command.json" in each]
    assert unfinished
    for number, state in enumerate(unfinished):
        url = s3_server.upload(bucket, state, f"{bucket.url}/killed-{number}")
        run(bucket, url, tmp_path / str(number), flow, "random").assert_is_close_to(on_disk, 0)


def test_a_kill_before_the_pointer_moves_leaves_the_old_checkpoint_ours(bucket, tmp_path):
    """This flow keeps one checkpoint, so each save drops the one that the pointer names."""
    url = f"{bucket.url}/out"
    with s3_server.kill_points(bucket, url, request=rb"PUT \S*/out/checkpoint ") as states:
        straight = run(bucket, url, tmp_path / "straight", "reads_the_model_dir", "random")
    state = next(each for each in states if "model.ckpt-9.index" in each)
    assert b"model.ckpt-6" in state["checkpoint"]
    killed = s3_server.upload(bucket, state, f"{bucket.url}/killed")
    resumed = run(bucket, killed, tmp_path / "resumed", "reads_the_model_dir", "random")
    resumed.assert_is_close_to(straight, 0)


def test_a_kill_while_a_step_is_saved_again_loses_nothing(bucket, tmp_path):
    """This flow's listener changes the variables, and only one checkpoint is kept."""
    url = f"{bucket.url}/out"
    arguments = "--set=keep_latest=1", script_runs.FLOWS, "train_and_evaluate", "random"
    points = s3_server.kill_points(bucket, url, request=rb"PUT \S*/checkpoints/8/manifest.json")
    with points as states, mock.patch.dict(os.environ, OUT=url):
        assert support.command("exec", "--managed", *arguments) == 0
    whole = script_runs.Left.at(s3_server.download(bucket, url, tmp_path / "whole"))
    state = next(each for each in states if any(".former/" in name for name in each))
    assert [name for name in state if name.endswith("manifest.json") and "former" not in name] == []
    with mock.patch.dict(os.environ, OUT=s3_server.upload(bucket, state, f"{bucket.url}/killed")):
        assert support.command("exec", "--managed", *arguments) == 0
    copy = s3_server.download(bucket, f"{bucket.url}/killed", tmp_path / "killed")
    script_runs.Left.at(copy).assert_is_close_to(whole, 0)
    assert not list(copy.glob("harness/checkpoints/*.former"))


OWN_FILES = """
import contextlib, sys
import flows
import tensorflow as tf

gfile, out, data = tf.io.gfile, *sys.argv[1:]
if gfile.exists(out):
    gfile.rmtree(out)
gfile.makedirs(out)
gfile.copy(f"{data}/0.txt", f"{out}/copied")
with contextlib.suppress(tf.errors.OpError):
    gfile.remove(data)  # Which is no file.
with tf.io.TFRecordWriter(f"{out}/rows.tfrecord") as writer:
    for name in gfile.glob(f"{data}/*.txt"):
        writer.write(gfile.GFile(name).read().encode())

def input_fn():
    numbers = tf.data.TFRecordDataset(f"{out}/rows.tfrecord").map(tf.strings.to_number)
    return numbers.map(lambda n: ({"x": [n, n, n]}, [n])).batch(2)

model = tf.estimator.Estimator(flows.model_fn, out).train(input_fn)
model.export_saved_model(f"{out}/export", flows.serving_input)
step = tf.train.load_variable(out, "global_step")
print(step, len(gfile.listdir(data)), gfile.exists(f"{data}/no"))
sys.left_open = gfile.GFile(f"{out}/left_open", "w")
sys.left_open.write("text")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", "")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(support.TESTS / "scripts"), *sys.path]))
    monkeypatch.syspath_prepend(support.TESTS / "scripts")
    monkeypatch.syspath_prepend(tmp_path)  # The script's own folder replaces the first entry.
    return tmp_path / "script.py"


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.local)])
def test_a_scripts_own_use_of_the_bucket(workers, bucket, script, capfd):
    objects = {**{f"data/{n}.txt": b"0.5" for n in range(6)}, "data/other": b"", "out/old": b""}
    s3_server.upload(bucket, objects, bucket.url)
    script.write_text(OWN_FILES)
    urls = [f"{bucket.url}/{name}" for name in ("out", "data")]
    assert support.command("exec", "--managed", f"--set=workers={workers}", script, *urls) == 0
    assert capfd.readouterr().out == "3 7 False\n"
    left = s3_server.contents(bucket, urls[0])
    assert left.keys() >= {"rows.tfrecord", "model.ckpt-3.index"} and "old" not in left
    assert (left["copied"], left["left_open"]) == (b"0.5", b"text")
    assert len(fnmatch.filter(left, "export/*/saved_model.pb")) == 1
    assert ("harness/logs/worker-1.log" in left) == (workers == 2)
    assert len(s3_server.contents(bucket, urls[1])) == 7


STARTS_AFRESH = """
import shutil, sys
import flows
import tensorflow as tf

model = tf.estimator.Estimator(flows.model_fn, sys.argv[1])
shutil.rmtree(model.model_dir, ignore_errors=True)
model.train(flows.for_ever, steps=5)
shutil.rmtree(model.model_dir)
model.train(flows.for_ever, steps=2)
"""


def test_a_script_removes_its_working_copy(bucket, script):
    script.write_text(STARTS_AFRESH)
    for _ in range(2):
        assert support.command("exec", "--managed", script, f"{bucket.url}/out") == 0
        assert eh.load_run(f"{bucket.url}/out").checkpoints == [0, 2]
        assert not bucket.fs.glob(f"{bucket.url}/out/model.ckpt-5*")


WATCHES = """
import sys
import flows, s3fs
import tensorflow as tf

model = tf.estimator.Estimator(flows.model_fn, sys.argv[1])
steps = [model.evaluate(flows.once)["global_step"]]
fs = s3fs.S3FileSystem(skip_instance_cache=True)
fs.pipe_file(f"{sys.argv[1]}/checkpoint", b'model_checkpoint_path: "model.ckpt-0"')
print([*map(int, steps)], tf.train.latest_checkpoint(sys.argv[1]).rpartition("-")[2])
"""


def test_a_script_that_only_evaluates_sees_another_jobs_checkpoints(bucket, script, capsys):
    script.write_text(STARTS_AFRESH)
    assert support.command("exec", "--managed", script, f"{bucket.url}/out") == 0
    script.write_text(WATCHES)
    assert support.command("exec", "--managed", script, f"{bucket.url}/out") == 0
    assert capsys.readouterr().out == "[2] 0\n"


def test_a_hooks_paths_follow_the_working_copy(bucket, monkeypatch, tmp_path):
    folder, old_root = stores.local_path(f"{bucket.url}/out"), mirror.copies_root()
    first, second = Notes(), Notes()
    before = ObjectState([first], movable_folder=movable_folder())
    first.paths = [f"{folder}/a", folder / "b", bytes(folder / "c"), f"{bucket.url}/d"]
    changes = before.changes()
    monkeypatch.setattr(mirror, "copies_root", lambda: tmp_path)
    ObjectState([second], movable_folder=movable_folder()).apply(changes)
    assert repr(second.paths) == repr(first.paths).replace(str(old_root), str(tmp_path))


class Notes(tf.compat.v1.train.SessionRunHook):
    def __init__(self):
        self.paths = []


@pytest.mark.local
@pytest.mark.slow
@pytest.mark.parametrize("flow", ["reads_the_model_dir", "train_and_evaluate", "epochs"])
def test_workers_follow_a_script_through_the_bucket(flow, bucket, tmp_path):
    url = f"{bucket.url}/out"
    arguments = ["exec", "--managed", "--set=workers=2", script_runs.FLOWS, flow]
    done = support.run_process(*support.COMMAND, *arguments, env={**os.environ, "OUT": url})
    assert done.returncode == 0, done.stderr
    left = script_runs.Left.at(s3_server.download(bucket, url, tmp_path / "copy"))
    left.assert_is_close_to(script_runs.run(tmp_path / "stock", flow, flags=()))
