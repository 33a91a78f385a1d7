"""A Keras run of an earlier release resumes. tests/released/README.md describes the runs."""

import json
import shutil

import pytest
from support import TESTS, largest_difference

import estimator_harness as eh

MODEL = f"{TESTS}/released/keras_trial.py:Curve"


def released(optimizer, run_dir):
    """Copies the run, and returns a config that takes it further."""
    record = shutil.copytree(TESTS / f"released/keras-{optimizer}-1", run_dir) / "run.json"
    record.write_text(record.read_text().replace("TESTS", str(TESTS)))
    return {"max_steps": 10, "hyperparameters": {"global_batch_size": 12, "optimizer": optimizer}}


@pytest.mark.parametrize("optimizer", ["current", "legacy"])
def test_it_goes_on_as_a_straight_run_does(optimizer, run_dir, tmp_path, capsys):
    config = released(optimizer, run_dir)
    resumed = eh.train(MODEL, config, run_dir=run_dir)
    straight = eh.train(MODEL, config, run_dir=tmp_path / "straight")
    assert "Resuming from step 6." in capsys.readouterr().err
    assert largest_difference(resumed, straight) < 1e-6


@pytest.mark.any_stack
def test_it_is_still_refused_if_the_model_has_lost_a_variable(run_dir):
    config = released("current", run_dir)
    record = json.loads((run_dir / "run.json").read_text())
    record["variables"]["out/scale"] = "float32[1]"
    (run_dir / "run.json").write_text(json.dumps(record, indent=2))
    with pytest.raises(eh.UsageError, match=r"variables differ .*\n +out/scale.*\nUndo"):
        eh.train(MODEL, config, run_dir=run_dir)
