"""Kills a run 50 times at seeded random moments, and compares it with one that was left alone.

The model shuffles, drops out, and trains an embedding with Adam. Half of the kills wait for a
save to begin. Run it with `make soak`.
"""

import glob
import random
import sys
import tempfile
import time
from pathlib import Path

from support import (
    COMMAND,
    TESTS,
    background,
    history,
    largest_difference,
    run_process,
    saved_steps,
    sets,
    wait_until,
)

import estimator_harness as eh

KILLS = 50
MODEL = f"{TESTS}/models.py:Flexible"
# 203 records in batches of 16: the cadences fall in mid-epoch.
CONFIG = {
    "hyperparameters": {"global_batch_size": 16, "dropout": 0.3},
    "checkpoint_every": 7,
    "validate_every": 45,
}


def train(run_dir, max_steps):
    config = {**CONFIG, "max_steps": max_steps}
    return [*COMMAND, "train", MODEL, f"--run_dir={run_dir}", *sets(config)]


def is_saving(run_dir):
    # Unlike Path.glob, this doesn't fail when the run removes the folder in the meantime.
    return bool(glob.glob("staging/*/state", root_dir=run_dir))


def soak(folder):
    draws, run_dir = random.Random(0), folder / "killed"
    saved = in_save = 0
    for kill in range(KILLS):
        with background(*train(run_dir, 10**6)) as process:
            wait_until(lambda saved=saved: max(saved_steps(run_dir), default=0) > saved, process)
            time.sleep(draws.uniform(0, 0.2))
            while kill % 2 and not is_saving(run_dir) and process.poll() is None:
                pass
            seen = max(saved_steps(run_dir))
            process.kill()
            _, said = process.communicate()
        in_save += is_saving(run_dir)
        run = eh.load_run(run_dir)
        assert "damaged" not in said and process.returncode == -9, said
        assert run.state == "interrupted" and run.step >= seen, "a checkpoint was lost"
        saved = run.step
        print(f"kill {kill + 1}: step {saved} is saved", file=sys.stderr)

    for each in (run_dir, folder / "straight"):
        done = run_process(*train(each, saved + 100))
        assert done.returncode == 0, done.stderr
    killed, straight = eh.load_run(run_dir), eh.load_run(folder / "straight")
    difference = largest_difference(killed, straight)
    print(f"{KILLS} kills, {in_save} of them in a save, over {killed.step} steps.")
    print(f"Largest weight difference: {difference}")
    assert difference == 0 and history(killed) == history(straight)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        soak(Path(name))
