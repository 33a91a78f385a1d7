"""A managed script whose model_dir is in a bucket, against the same script on a disk."""

import os
from unittest import mock

import pytest
import s3_server
import script_runs
import support

import estimator_harness as eh

FLAGS = ("--managed", "--set=checkpoint_every=3")


def run(bucket, url, folder, *arguments):
    with mock.patch.dict(os.environ, OUT=url):
        assert support.command("exec", *FLAGS, script_runs.FLOWS, *arguments) == 0
    return script_runs.Left.at(s3_server.download(bucket, url, folder))


@pytest.mark.parametrize(
    ("flow", "every"),
    [
        ("epochs", 47),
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
    assert not bucket.fs.find(f"{url}/harness/calls")
    # Without its command, the script has finished, and a second start trains on.
    unfinished = [each for each in states if "harness/calls/command.json" in each]
    assert unfinished
    for number, state in enumerate(unfinished):
        url = s3_server.upload(bucket, state, f"{bucket.url}/killed-{number}")
        run(bucket, url, tmp_path / str(number), flow, "random").assert_is_close_to(on_disk, 0)


SCRIPT = """
import sys
import flows
import tensorflow as tf

gfile, out, data = tf.io.gfile, *sys.argv[1:]
if gfile.exists(out):
    gfile.rmtree(out)
gfile.makedirs(out)
with tf.io.TFRecordWriter(f"{out}/rows.tfrecord") as writer:
    for name in gfile.glob(f"{data}/*.txt"):
        writer.write(gfile.GFile(name).read().encode())

def input_fn():
    numbers = tf.data.TFRecordDataset(f"{out}/rows.tfrecord").map(tf.strings.to_number)
    return numbers.map(lambda n: ({"x": [n, n, n]}, [n])).batch(2)

model = tf.estimator.Estimator(flows.model_fn, out).train(input_fn)
print(tf.train.load_variable(out, "global_step"), gfile.isdir(data), gfile.exists(f"{data}/no"))
"""


def test_a_scripts_own_use_of_the_bucket(bucket, tmp_path, monkeypatch, capsys):
    objects = {**{f"data/{n}.txt": b"0.5" for n in range(6)}, "data/other": b"", "out/old": b""}
    s3_server.upload(bucket, objects, bucket.url)
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("OUT", "")
    monkeypatch.syspath_prepend(support.TESTS / "scripts")
    monkeypatch.syspath_prepend(tmp_path)
    urls = [f"{bucket.url}/{name}" for name in ("out", "data")]
    assert support.command("exec", "--managed", tmp_path / "script.py", *urls) == 0
    assert capsys.readouterr().out == "3 True False\n"
    left = s3_server.contents(bucket, urls[0])
    assert left.keys() >= {"rows.tfrecord", "model.ckpt-3.index"} and "old" not in left


@pytest.mark.mpi
@pytest.mark.any_stack
def test_workers_follow_a_script_through_the_bucket(bucket, tmp_path):
    url, flow = f"{bucket.url}/out", "reads_the_model_dir"
    arguments = ["exec", "--managed", "--set=workers=2", script_runs.FLOWS, flow]
    done = support.run_process(*support.COMMAND, *arguments, env={**os.environ, "OUT": url})
    assert done.returncode == 0, done.stderr
    left = script_runs.Left.at(s3_server.download(bucket, url, tmp_path / "copy"))
    left.assert_is_close_to(script_runs.run(tmp_path / "stock", flow, flags=()))
    assert (tmp_path / "copy/harness/logs/worker-1.log").exists()
