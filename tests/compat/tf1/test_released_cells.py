"""0.1.0 saved recurrent Keras layers under TensorFlow 2's names, also in TensorFlow 1 mode."""

import shutil

import pytest
from support import COMMAND, TESTS, history, run_process

pytestmark = pytest.mark.any_stack

SAVED = TESTS / "released/recurrent-1"
# The validation's loss that 0.1.0 gave at the saved step 2, and after two more steps.
AT_STEP_2, AT_STEP_4 = 0.02679368, 0.09186183


def losses(run_dir, *settings):
    arguments = [f"--run_dir={run_dir}", *(f"--set={each}" for each in settings)]
    done = run_process(*COMMAND, "train", TESTS / "released/recurrent_trial.py", *arguments)
    assert done.returncode == 0, done.stderr
    return [row["metrics"]["loss"] for row in history(run_dir, "validation")]


def test_the_run_resumes(run_dir):
    record = shutil.copytree(SAVED, run_dir) / "run.json"
    record.write_text(record.read_text().replace("TESTS", str(TESTS)))
    assert losses(run_dir, "max_steps=4") == pytest.approx([AT_STEP_2, AT_STEP_4], rel=1e-4)


@pytest.mark.parametrize(("key", "steps"), [("continue_from", 4), ("warm_start", 2)])
def test_a_new_run_starts_from_its_checkpoint(key, steps, run_dir):
    settings = f"{key}={SAVED}/checkpoints/2/model.ckpt", f"max_steps={steps}"
    assert losses(run_dir, *settings) == pytest.approx([AT_STEP_4], rel=1e-4)
