"""A resume notices that the code around the model has changed."""

import json
import sys

import pytest

import estimator_harness as eh

MODEL = """
import early_part, models

class Trial(models.trial_of()):
    def build_train_spec(self):
        def input_fn():
            import late_part
            return models.batches()
        return models.tf.estimator.TrainSpec(input_fn)
"""


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model_def.py").write_text(MODEL)
    for name in ("early_part", "late_part"):
        (folder / f"{name}.py").write_text("RATE = 1")
    yield folder
    for name in ("early_part", "late_part"):
        sys.modules.pop(name, None)


def test_edited_modules_and_another_tensorflow_are_causes(model, run_dir):
    eh.train(model, {"max_steps": 1}, run_dir=run_dir)
    assert eh.train(model, {"max_steps": 2}, run_dir=run_dir).exact_resume

    record = json.loads((run_dir / "run.json").read_text())
    assert not [name for name in record["sources"] if "tensorflow/" in name or "autograph" in name]
    record["versions"]["tensorflow"] = "2.0.0"
    (run_dir / "run.json").write_text(json.dumps(record))
    for name in ("early_part", "late_part"):
        (model / f"{name}.py").write_text("RATE = 20")
    del sys.modules["late_part"]  # As in a new process, where the input_fn has yet to import it.
    version, early, late = eh.train(model, {"max_steps": 3}, run_dir=run_dir).inexact_resume_causes
    assert "TensorFlow has changed from 2.0.0" in version
    assert "early_part.py has been edited" in early and "late_part.py has been edited" in late
