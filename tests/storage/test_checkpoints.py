import resource
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
from models import (
    FLEXIBLE,
    AtStep,
    batches,
    dropout_model_fn,
    logits_of,
    model_fn,
    spec_of,
    trial_of,
    v1,
)
from support import (
    COMMAND,
    background,
    history,
    largest_difference,
    saved_steps,
    sets,
    wait_until,
    weights,
)

import estimator_harness as eh

EVERY_TEN = {"max_steps": 30, "checkpoint_every": 10}


def test_retention_and_a_nan_is_never_best(run_dir):
    def metrics(labels, probability):
        scores = tf.constant([0, 5, np.nan, 9, 1, 7, np.nan, 2, 3], tf.float32)
        return {"score": (scores[v1.train.get_global_step()], tf.no_op())}

    trial = trial_of(
        lambda features, labels, mode: spec_of(logits_of(features), labels, mode, metrics=metrics)
    )
    config = {
        "validate_every": 1,
        "checkpoint_every": 1,
        "keep_latest": 2,
        "keep_best": 2,
        "metric": "score",
        "mode": "max",
    }
    eh.train(trial, {**config, "max_steps": 4}, run_dir=run_dir)
    run = eh.train(trial, {**config, "max_steps": 8}, run_dir=run_dir)
    assert (run.best_step, run.checkpoints) == (3, [3, 5, 7, 8])
    assert history(run, "validation")[1]["metrics"]["score"] is None
    assert tf.train.latest_checkpoint(str(run_dir)) == run.checkpoint


def test_checkpoints_are_taken_by_the_clock(run_dir):
    config = {"max_steps": 4, "checkpoint_every_secs": 1e-9, "keep_latest": 9}
    assert eh.train(trial_of(), config, run_dir=run_dir).checkpoints == [1, 2, 3, 4]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.ckpt.data-00000-of-00001", flip_a_bit),
        ("state/0/iterator.bin", lambda path: path.unlink()),
        ("manifest.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_falls_back_loudly(name, damage, run_dir, capsys):
    trial = trial_of(dropout_model_fn)
    whole = eh.train(trial, EVERY_TEN, run_dir=run_dir)
    expected = weights(whole), history(whole)
    damage(run_dir / "checkpoints/30" / name)
    run = eh.train(trial, EVERY_TEN, run_dir=run_dir)
    assert f"step 30 is damaged: {name}" in capsys.readouterr().err
    assert largest_difference(run, expected[0]) == 0
    assert history(run) == expected[1]


def test_with_no_whole_checkpoint_the_run_does_not_start_over(run_dir):
    eh.train(trial_of(), EVERY_TEN, run_dir=run_dir)
    for index in run_dir.glob("checkpoints/*/*.index"):
        flip_a_bit(index)
    with pytest.raises(eh.RunError, match=r"No checkpoint .* is whole"):
        eh.train(trial_of(), EVERY_TEN, run_dir=run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    with pytest.raises(eh.RunError, match="they are gone"):
        eh.train(trial_of(), EVERY_TEN, run_dir=run_dir)


def test_a_moved_run_goes_on(tmp_path):
    trial = trial_of(dropout_model_fn)
    straight = eh.train(trial, {"max_steps": 9}, run_dir=tmp_path / "straight")
    eh.train(trial, {"max_steps": 4}, run_dir=tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / 'néw "place"')
    assert largest_difference(straight, eh.train(trial, {"max_steps": 9}, run_dir=moved)) == 0


def test_other_folders_and_urls_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(eh.UsageError, match=r"holds notes\.txt"):
        eh.train(trial_of(), run_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(eh.UsageError, match="an s3:// or gs:// URL"):
        eh.train(trial_of(), run_dir="hdfs://host/run")
    with pytest.raises(eh.UsageError, match="wildcard"):
        eh.train(trial_of(), run_dir=tmp_path / "run[1]")


def test_a_full_disk_leaves_earlier_checkpoints_whole(run_dir):
    def model(features, labels, mode):
        v1.get_variable("ballast", [2**21], trainable=False)
        return model_fn(features, labels, mode)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = AtStep(15, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1])))
    try:
        with pytest.raises(eh.RunError, match="disk is full"):
            eh.train(trial_of(model, hooks=[fill]), EVERY_TEN, run_dir=run_dir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert eh.load_run(run_dir).checkpoints == [10]
    assert eh.train(trial_of(model), EVERY_TEN, run_dir=run_dir).step == 30


def test_killed_and_stopped_processes_resume_exactly(tmp_path):
    config = {
        "hyperparameters": {"global_batch_size": 16, "dropout": 0.3},
        "max_steps": 10**6,
        "checkpoint_every": 7,
        "validate_every": 50,
    }
    run_dir = tmp_path / "run"
    train = [*COMMAND, "train", FLEXIBLE, f"--run_dir={run_dir}", *sets(config)]
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        goal = max(saved_steps(run_dir), default=0) + 60
        with background(*train) as process:
            wait_until(lambda goal=goal: max(saved_steps(run_dir), default=0) > goal, process)
            assert eh.load_run(run_dir).state == "running"
            with pytest.raises(eh.UsageError, match=f"in use by process {process.pid}"):
                eh.train(FLEXIBLE, config, run_dir=run_dir)
            process.send_signal(number)
            _, said = process.communicate()
        assert process.returncode == status
        assert eh.load_run(run_dir).state == "interrupted"
        assert number == signal.SIGKILL or f"Step {eh.load_run(run_dir).step} is saved" in said

    config["max_steps"] = eh.load_run(run_dir).step + 20
    resumed = eh.train(FLEXIBLE, config, run_dir=run_dir)
    straight = eh.train(
        FLEXIBLE, {**config, "checkpoint_every": None}, run_dir=tmp_path / "straight"
    )
    assert largest_difference(straight, resumed) == 0
    assert history(straight) == history(resumed)


def test_a_second_signal_exits_at_once(run_dir, tmp_path, monkeypatch):
    marker = tmp_path / "hangs"
    monkeypatch.setenv("FAULT", "hang:0:6")
    monkeypatch.setenv("FAULT_MARKER", str(marker))
    config = {"hyperparameters": {"global_batch_size": 16}, "max_steps": 9, "checkpoint_every": 5}
    with background(*COMMAND, "train", FLEXIBLE, f"--run_dir={run_dir}", *sets(config)) as process:
        wait_until(marker.exists, process)  # Before the hang, one signal would stop the run.
        wait_until(
            lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, seconds=20
        )
    assert process.returncode == 130


class TestWarmStart:
    @pytest.fixture
    def stock(self, tmp_path):
        estimator = tf.estimator.Estimator(model_fn, str(tmp_path / "stock"))
        return estimator.train(batches, steps=9)

    @staticmethod
    def first_weights(run_dir, config, **parts):
        seen = {}

        class Look(v1.train.SessionRunHook):
            def after_create_session(self, session, coord):
                seen.update(session.run({each.op.name: each for each in v1.global_variables()}))

        run = eh.train(trial_of(hooks=[Look()], **parts), config, run_dir=run_dir)
        assert weights(run)["global_step"] == run.step == config["max_steps"]
        return seen

    def test_it_loads_what_matches_and_says_what_did_not(self, stock, run_dir, capsys):
        def wider(features, labels, mode):
            return spec_of(logits_of(features) + v1.get_variable("bias", []), labels, mode)

        config = {"max_steps": 2, "warm_start": stock.model_dir}
        seen = self.first_weights(run_dir, config, model_fn=wider)
        source = {**weights(stock.latest_checkpoint()), "global_step": 0}
        assert "table/Adam" in source
        assert largest_difference({name: seen[name] for name in source}, source) == 0
        assert "did not load 3: bias, bias/Adam, bias/Adam_1" in capsys.readouterr().err

    def test_it_takes_a_run_and_a_resume_wins(self, tmp_path):
        source = eh.train(trial_of(), {"max_steps": 9}, run_dir=tmp_path / "source")
        config = {"max_steps": 2, "warm_start": source.run_dir}
        seen = self.first_weights(tmp_path / "run", config)
        assert (seen["hidden"] == weights(source)["hidden"]).all()
        saved = weights(eh.load_run(tmp_path / "run"))
        shutil.rmtree(source.run_dir)
        assert (
            largest_difference(
                self.first_weights(tmp_path / "run", {**config, "max_steps": 3}), saved
            )
            == 0
        )

    def test_the_estimators_own_settings_keep_their_meaning(self, stock, run_dir, capsys):
        settings = tf.estimator.WarmStartSettings(stock.model_dir, "hidden")
        seen = self.first_weights(
            run_dir,
            {"max_steps": 2},
            estimator=lambda: tf.estimator.Estimator(model_fn, warm_start_from=settings),
        )
        assert (seen["hidden"] == stock.get_variable_value("hidden")).all()
        assert (seen["out"] != stock.get_variable_value("out")).all()
        assert "loaded 1 variables: hidden." in capsys.readouterr().err

    def test_a_source_with_nothing_to_load_is_an_error(self, stock, tmp_path):
        def renamed(features, labels, mode):
            with v1.variable_scope("new"):
                return model_fn(features, labels, mode)

        with pytest.raises(eh.UsageError, match="No variable of the model matches"):
            eh.train(trial_of(renamed), {"warm_start": stock.model_dir}, run_dir=tmp_path / "a")
        with pytest.raises(eh.UsageError, match="there is no checkpoint"):
            eh.train(trial_of(), {"warm_start": str(tmp_path / "typo")}, run_dir=tmp_path / "b")
