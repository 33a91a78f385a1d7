"""Valid settings that get a warning."""

import pytest
from support import command

from estimator_harness.trials.request import TrialRequest


def notes(model, config=None):
    return "\n".join(TrialRequest.resolve(model, [config], "unused").notes)


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ({"mode": "min"}, "the lowest accuracy counts as the best"),
        ({"metric": "average_loss", "mode": "max"}, "the highest average_loss counts as the best"),
        ({"metric": "recall@5", "mode": "min"}, "set mode=max"),
        ({"hyperparameters": {"learning_rat": 1}}, "no effect. Did you mean 'learning_rate'?"),
        ({"hyperparameters": {"lr": {"type": "log", "min": 1, "max": 2}}}, "hyperparameter 'lr'"),
    ],
)
def test_a_likely_mistake_is_named(config, note):
    assert note in notes("digits", config)


def test_what_may_be_meant_is_left_alone(tmp_path):
    (tmp_path / "model_def.py").write_text("width = hparams.get('width', 8)")
    assert notes(tmp_path, {"hyperparameters": {"depth": 1}}) == ""
    (tmp_path / "config.yaml").write_text("hyperparameters: {rate: 1}")
    given = {"rate": 2, "width": 4, "global_batch_size": 8}
    assert notes(tmp_path, {"hyperparameters": given, "metric": "accuracy_gap"}) == ""


def test_an_unread_experiment_is_named(tmp_path):
    for name in ("model_def.py", "const.yaml"):
        (tmp_path / name).touch()
    assert "const.yaml is not read" in notes(tmp_path)


def test_train_shows_them(run_dir, capsys):
    assert command("train", "digits", f"--run_dir={run_dir}", "--set=mode=min", "--rate=1") == 2
    said = capsys.readouterr().err
    assert "set mode=max" in said and "--set=hyperparameters.NAME=VALUE" in said
