"""What makes a run quick must leave its result, and its process, as they were."""

import json
import os
import threading
from pathlib import Path

import pytest
import tensorflow as tf
from models import records, trial_of
from search_models import BOWL
from support import COMMAND, largest_difference, run_process, sets

import estimator_harness as eh
from estimator_harness.estimator.input import iterator_state


def test_a_large_input_state_is_taken_seldom_and_the_resume_stays_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(iterator_state, "_STATE_SHARE_OF_TIME", 1e-9)  # However slow the machine.
    trial = trial_of(train_input=lambda: records().repeat().shuffle(2000).batch(16))
    config = {"max_steps": 40, "checkpoint_every": 10}
    straight = eh.train(trial, config, run_dir=tmp_path / "straight")
    half = eh.train(trial, {**config, "max_steps": 30}, run_dir=tmp_path / "resumed")
    position = json.loads(
        Path(half.checkpoint).with_name("state").joinpath("0/input.json").read_text()
    )
    assert (position["state_at_batch"], position["batches"]) == (10, 30)
    resumed = eh.train(trial, config, run_dir=tmp_path / "resumed")
    assert largest_difference(resumed, straight) == 0


def test_threads_keep_their_cores_and_their_scheduling(run_dir):
    before = os.sched_getscheduler(0), os.sched_getaffinity(0)
    eh.train(trial_of(), {"max_steps": 4, "validate_every": 2}, run_dir=run_dir)
    threads = [thread.native_id for thread in threading.enumerate()]
    assert all((os.sched_getscheduler(t), os.sched_getaffinity(t)) == before for t in threads)


@pytest.mark.any_stack
@pytest.mark.usefixtures("fresh_processes")
def test_threads_holds_in_a_new_process_and_warns_in_a_used_one(tmp_path, capsys):
    config = {"max_steps": 1, "threads": 3, "hyperparameters": {"x": 1}}
    done = run_process(*COMMAND, "train", BOWL, f"--run_dir={tmp_path / 'new'}", *sets(config))
    assert "threads=3" in done.stdout and "no effect" not in done.stderr
    tf.zeros([9]).numpy()
    eh.train(BOWL, config, run_dir=tmp_path / "used")
    assert "threads=3 has no effect" in capsys.readouterr().err
    assert "TF_NUM_INTRAOP_THREADS" not in os.environ
