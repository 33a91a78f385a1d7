"""A run's files: errors while writing them, damage, leftovers, and readers of a running run."""

import errno
import os
import shutil
import signal
import sys
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from models import batches, model_fn, raw_receiver, trial_of
from support import COMMAND, TESTS, command, largest_difference, run_process, weights

import estimator_harness as eh
from estimator_harness import scratch
from estimator_harness.commands import evaluate, export
from estimator_harness.compat.private.errors import determinism_refusal
from estimator_harness.errors import DiskFull
from estimator_harness.loop.state import RunState
from estimator_harness.storage import checkpoints, files, outputs
from estimator_harness.storage.directory import RunDirectory
from estimator_harness.storage.search import SearchDirectory
from estimator_harness.storage.status import pinned_checkpoint


def raised_by(function):
    with pytest.raises(Exception) as raised, files.explaining_full_disk("here"):
        function()
    return raised.value


@pytest.mark.parametrize("kind", [ValueError, OSError, MemoryError, NotImplementedError])
def test_the_users_errors_are_not_classified_by_their_text(kind):
    def fail():
        raise kind("x; File too large; No space left on device, and determinism is enabled")

    def rows():
        yield fail()

    for function in (
        fail,
        lambda: tf.function(lambda: tf.numpy_function(fail, [], tf.int32), autograph=False)(),
        lambda: list(tf.data.Dataset.from_generator(rows, tf.int32)),
    ):
        error = raised_by(function)
        assert not isinstance(error, DiskFull) and "File too large" in str(error)
        assert determinism_refusal(error) is None


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_known_from_python_and_from_tensorflow():
    def write():
        with open("/dev/full", "w") as file:
            file.write("x")

    for function in (write, lambda: tf.io.write_file("/dev/full", "x")):
        assert "disk is full: writing to here failed (No space" in str(raised_by(function))


def test_a_kernel_that_refuses_determinism_names_the_key(run_dir):
    def model(features, labels, mode):
        with tf.control_dependencies([tf.timestamp()]):
            return model_fn(features, tf.identity(labels), mode)

    with pytest.raises(eh.RunError, match=r"Timestamp cannot.*\n.*`deterministic`"):
        eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    ("saved", "kind"), [("format-1", RunDirectory), ("search-1", SearchDirectory)]
)
def test_a_config_or_record_that_is_cut_short_is_an_error(saved, kind, run_dir):
    directory = kind(shutil.copytree(TESTS / "released" / saved, run_dir))
    config, record = run_dir / "config.yaml", run_dir / directory.record_name
    whole = config.read_text()
    assert directory.read_config().max_steps in (3, 7)
    for text in (
        " \n",
        "# nothing\n",
        "\0" * 99,
        *(whole[:n] for n in range(0, len(whole) - 5, 3)),
    ):
        config.write_text(text)
        with pytest.raises(eh.RunError, match=r"(?s)config.yaml is damaged.*Restore it"):
            directory.read_config()
    whole = record.read_text()
    for text, cause in [
        ("", "empty"),
        ("\0" * 99, "empty"),
        *((whole[:n], "cut short") for n in (1, 20, -3)),
    ]:
        record.write_text(text)
        for read in (lambda: eh.load_run(run_dir), directory.check_is_ours_or_empty):
            with pytest.raises(eh.RunError, match=rf"json is damaged \(it is {cause}\). Restore"):
                read()
    record.write_text('{"another": "program"}')
    assert directory.find_record() is None


KILLED_IN_EXPORT = """
import os, pathlib, signal, tempfile
import tensorflow as tf
import estimator_harness as eh

def data():
    def double(x):
        return {"x": x}, x * 2
    return tf.data.Dataset.from_tensors([[1.0]]).map(double)

def receiver():
    if not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        tf.compat.v1.gfile.Rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return tf.estimator.export.build_raw_serving_input_receiver_fn({"x": tf.zeros([1, 1])})()

class Killed(eh.EstimatorTrial):
    def build_estimator(self):
        pathlib.Path(tempfile.gettempdir(), "the user's").touch()
        x = tf.keras.Input([1], name="x")
        model = tf.keras.Model(x, tf.keras.layers.Dense(1)(x))
        model.compile(tf.keras.optimizers.legacy.SGD(), "mse")
        return tf.keras.estimator.model_to_estimator(model)
    def build_train_spec(self):
        return tf.estimator.TrainSpec(data, 2)
    def build_validation_spec(self):
        return tf.estimator.EvalSpec(data)
    def build_serving_input_receiver_fns(self):
        return {"raw": receiver}
"""


def test_a_resume_removes_what_a_kill_has_left(tmp_path, run_dir, monkeypatch):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    (tmp_path / "killed.py").write_text(KILLED_IN_EXPORT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    arguments = "train", "killed.py", f"--run_dir={run_dir}"
    done = run_process(*COMMAND, *arguments, env={**os.environ, "TMPDIR": str(temporary)})
    assert done.returncode == -signal.SIGKILL, done.stderr
    for left in ("__autograph_generated_file*.py", "tmp*/keras"):
        assert list(temporary.glob(f"estimator-harness-*/{left}"))
    assert list(run_dir.glob("exports/raw/temp-*"))
    (run_dir / "checkpoints/2/.manifest.json.partial").touch()

    alive = scratch.folder()
    scratch.remove_abandoned()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert command(*arguments) == 0
    assert os.listdir(temporary) == ["the user's"] and alive.is_dir()
    assert [*run_dir.rglob("temp-*"), *run_dir.rglob("*.partial")] == []


@pytest.mark.any_stack
def test_the_users_output_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with outputs.text_file(path) as file:
        print("new", file=file, flush=True)
        assert list(tmp_path.glob("[!.]*")) == [path]
        assert path.read_text() == "old"
    assert (os.listdir(tmp_path), path.read_text()) == (["out.csv"], "new\n")


def rotate(directory):
    """What the run does when it saves its next step."""
    store = directory.checkpoints
    step = store.steps()[-1] + 1
    (store.stage(step) / "step").write_text(str(step))
    store.commit(step, store.flush_and_checksum(step, rank=0), RunState(step=step))
    store.keep_only({step})


@pytest.mark.any_stack
@pytest.mark.parametrize("can_link", [True, False])
def test_a_pin_chooses_again_and_then_outlasts_pruning(can_link, run_dir, monkeypatch):
    directory = RunDirectory(shutil.copytree(TESTS / "released/format-1", run_dir))
    stock_link = os.link

    def link(source, target):
        if directory.checkpoints.steps() == [7]:
            rotate(directory)
        if not can_link:
            raise OSError(errno.EXDEV, "another file system")
        stock_link(source, target)

    monkeypatch.setattr(os, "link", link)
    with pinned_checkpoint(directory, "latest") as pinned:
        rotate(directory)
        assert (pinned.step, (pinned.folder / "step").read_text()) == (8, "8")
    assert not pinned.folder.exists()


@pytest.mark.any_stack
def test_status_follows_a_run_that_prunes_while_it_reads(run_dir, monkeypatch):
    directory = RunDirectory(shutil.copytree(TESTS / "released/format-1", run_dir))
    stock = checkpoints.CheckpointStore.state

    def state(store, step):
        if step == 7:
            rotate(directory)
        return stock(store, step)

    monkeypatch.setattr(checkpoints.CheckpointStore, "state", state)
    run = eh.load_run(run_dir)
    assert (run.step, run.checkpoints) == (8, [8])


@pytest.mark.parametrize("reader", ["evaluate", "export", "estimator", "warm_start"])
def test_a_reader_keeps_its_checkpoint_when_the_run_prunes_it(reader, tmp_path, run_dir):
    directory, armed = RunDirectory(run_dir), []

    def model(features, labels, mode):
        if armed:
            rotate(directory)
        return model_fn(features, labels, mode)

    trial = trial_of(model, serving={"raw": raw_receiver} if reader == "export" else {})
    run = eh.train(trial, {"max_steps": 2}, run_dir=run_dir)
    expected = weights(run)
    armed.append(True)
    if reader == "evaluate":
        assert evaluate.evaluate(directory, trial, "latest").metrics == run.metrics
    elif reader == "export":
        unfinished = tmp_path / "out/raw/temp-1700000000"
        unfinished.mkdir(parents=True)
        folder = export.export(directory, trial, "best", tmp_path / "out")["raw"]
        assert np.array_equal(weights(folder / "variables/variables")["out"], expected["out"])
        assert not unfinished.exists()
    elif reader == "estimator":
        assert run.estimator().evaluate(batches)["accuracy"] == run.metrics["accuracy"]
    else:
        config = {"max_steps": 1, "warm_start": str(run_dir)}
        armed.clear()
        calm = eh.train(trial, config, run_dir=tmp_path / "calm")
        armed.append(True)
        assert largest_difference(calm, eh.train(trial, config, run_dir=tmp_path / "warm")) == 0
    assert 2 not in directory.checkpoints.steps()
