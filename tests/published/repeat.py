"""`make test-published`: kills and resumes published programs, and compares their weights.

Its arguments are the folder that has the packages, and the names of programs if not all are wanted.
"""

import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import tensorflow as tf
from programs import PROGRAMS
from support import COMMAND, background, largest_difference, run_process, saved_steps, wait_until

import estimator_harness as eh

EXEC = [*COMMAND, "exec", "--managed", "--set=seed=0", "--set=checkpoint_every=3"]


def finish(program, folder, *, kill):
    folder.mkdir()
    command, out = [*EXEC, *program(folder)], folder / "out"
    if kill:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with background(*command, cwd=folder, **quiet) as process:
            wait_until(lambda: any(saved_steps(out)), process)
        assert eh.load_run(out).state == "interrupted", "it ended before the kill"
    done = run_process(*command, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    assert ("Resuming from step" in done.stdout + done.stderr) == kill
    return tf.train.latest_checkpoint(str(out))


def passes(name):
    try:
        with tempfile.TemporaryDirectory() as folder:
            undisturbed = finish(PROGRAMS[name], Path(folder, "undisturbed"), kill=False)
            resumed = finish(PROGRAMS[name], Path(folder, "killed"), kill=True)
            difference = largest_difference(undisturbed, resumed)
            assert difference == 0, f"the weights differ by {difference}"
    except (AssertionError, subprocess.TimeoutExpired):
        print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
        return False
    print(f"{name}: resumed exactly", flush=True)
    return True


if __name__ == "__main__":
    packages, *names = sys.argv[1:]
    paths = [packages, *os.environ["PYTHONPATH"].split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    sys.exit(not all([*map(passes, names or sorted(PROGRAMS))]))
