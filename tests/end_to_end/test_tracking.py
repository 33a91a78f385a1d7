"""The docs' MLflow hook, against the real library."""

import re
import shutil

import pytest
from models import AtStep, logits_of, spec_of, trial_of, v1
from support import ROOT, interrupt_self

import estimator_harness as eh

pytestmark = pytest.mark.any_stack

CONFIG = {"max_steps": 40, "validate_every": 10, "keep_best": 0}


def ranking_model_fn(features, labels, mode):
    def metrics(labels, probability):
        return {"ndcg@10": v1.metrics.mean(probability)}

    return spec_of(logits_of(features), labels, mode, metrics=metrics)


def test_no_row_is_missing_or_doubled(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    page, names = (ROOT / "docs/tracking.md").read_text(), {}
    exec(re.search(r"(?s)```python\n(# mlflow_hook.py.*?)```", page)[1], names)
    heard = []

    class Killer(eh.RunHook):
        """Copies the run as a kill would leave it: MLflow has step 30, and no checkpoint has."""

        def on_validation(self, step, metrics):
            heard.append(step)
            if step == 30 and not (tmp_path / "killed").exists():
                shutil.copytree(tmp_path / "run", tmp_path / "killed", symlinks=True)
                interrupt_self()

    def train(name, *hooks):
        trial = trial_of(ranking_model_fn, hooks=[names["MlflowHook"]("test"), Killer(), *hooks])
        return eh.train(trial, CONFIG, run_dir=tmp_path / name)

    for hooks in ([AtStep(15, lambda _: interrupt_self())], []):
        with pytest.raises(KeyboardInterrupt):
            train("run", *hooks)
    assert eh.load_run("killed").checkpoints[-1] == 20
    client = mlflow.MlflowClient()
    assert client.search_runs(["0"])[0].info.status == "KILLED"
    with pytest.raises(ZeroDivisionError):
        train("killed", AtStep(21, lambda _: 1 / 0))
    assert client.search_runs(["0"])[0].info.status == "FAILED"
    run = train("killed")
    assert heard == [10, 20, 30, 30, 40]

    (tracked,) = client.search_runs(["0"])
    assert tracked.info.status == "FINISHED" and "ndcg@10" in run.metrics
    for name in run.metrics:
        logged = client.get_metric_history(tracked.info.run_id, name.replace("@", "_at_"))
        rows = sorted((row.step, row.value) for row in logged)
        assert rows == [(row["step"], row[name]) for row in run.history("validation")]
