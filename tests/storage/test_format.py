"""A run directory of each released format still opens, whole, and goes on.

tests/released/README.md says what they are.
"""

import json
import shutil

import pytest
import s3_server
import yaml
from support import TESTS, command, history, largest_difference
from table_models import TABLES

import estimator_harness as eh
from estimator_harness.trials.request import TrialRequest


def causes(run):
    """The fixtures are from one version of TensorFlow, and the suite may run on another."""
    return [each for each in run.inexact_resume_causes if "TensorFlow has changed" not in each]


@pytest.mark.parametrize(
    "saved", sorted((TESTS / "released").glob("format-*")), ids=lambda p: p.name
)
def test_a_saved_run_opens_and_goes_on(saved, tmp_path, run_dir):
    shutil.copytree(saved, run_dir)
    run = eh.load_run(run_dir, TABLES)
    assert (run.state, run.step, run.checkpoints) == ("completed", 7, [7])
    assert run.metrics == history(run, "validation")[-1]["metrics"]
    assert len(eh.embedding.read_table(run, "users")[0]) == 14

    config = {"max_steps": 20, "hyperparameters": {"global_batch_size": 12, "kind": "words"}}
    record = run_dir / "run.json"
    record.write_text(record.read_text().replace("TESTS", str(TESTS)))
    resumed = eh.train(TABLES, config, run_dir=run_dir)
    straight = eh.train(TABLES, config, run_dir=tmp_path / "straight")
    assert largest_difference(resumed, straight) < 1e-5


@pytest.mark.any_stack
def test_an_interrupted_run_goes_on_with_the_same_batches_and_dropout(tmp_path, run_dir):
    saved = TESTS / "released/interrupted-1"
    assert eh.load_run(shutil.copytree(saved, run_dir)).state == "interrupted"
    resumed = eh.train("digits", saved / "config.yaml", run_dir=run_dir)
    straight = eh.train("digits", saved / "config.yaml", run_dir=tmp_path / "straight")
    assert causes(resumed) == [] and largest_difference(resumed, straight) < 1e-5


@pytest.mark.any_stack
@pytest.mark.mpi
def test_a_run_of_two_workers_goes_on(tmp_path, run_dir):
    saved = shutil.copytree(TESTS / "released/workers-1", run_dir)
    assert eh.load_run(saved).checkpoints == [20]
    resumed = eh.train("digits", saved / "config.yaml", run_dir=run_dir)
    # One worker finds its place in the input by skipping, and not from the workers' saved states.
    alone = shutil.copytree(TESTS / "released/workers-1", tmp_path / "alone")
    config = {**yaml.safe_load((alone / "config.yaml").read_text()), "workers": 1}
    assert causes(resumed) == [] and resumed.step > 20
    assert largest_difference(resumed, eh.train("digits", config, run_dir=alone)) < 1e-5


@pytest.mark.any_stack
def test_a_run_in_a_bucket_goes_on(bucket, tmp_path):
    saved, url = TESTS / "released/bucket-1", f"{bucket.url}/run"
    objects = {str(f.relative_to(saved)): f.read_bytes() for f in saved.rglob("*") if f.is_file()}
    assert eh.load_run(s3_server.upload(bucket, objects, url)).checkpoints == [10]
    assert causes(eh.train("digits", saved / "config.yaml", run_dir=url)) == []
    resumed = eh.load_run(s3_server.download(bucket, url, tmp_path / "resumed"))
    straight = eh.train("digits", saved / "config.yaml", run_dir=tmp_path / "straight")
    assert largest_difference(resumed, straight) < 1e-5


def test_only_a_new_run_sees_its_cluster(tmp_path, run_dir, monkeypatch):
    cluster = {"cluster": {"chief": ["127.0.0.1:1"]}, "task": {"type": "chief", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    saved = shutil.copytree(TESTS / "released/interrupted-1", run_dir)
    assert TrialRequest.resolve("digits", [saved / "config.yaml"], run_dir).cluster is None
    assert TrialRequest.resolve("digits", [], tmp_path / "new").cluster.task_type == "chief"


def test_this_release_writes_a_format_that_the_last_one_refuses(run_dir):
    eh.train("digits", {"max_steps": 1}, run_dir=run_dir)
    assert json.loads((run_dir / "run.json").read_text())["format_version"] == 2


def test_a_newer_format_is_refused(run_dir):
    shutil.copytree(TESTS / "released/format-1", run_dir)
    record = run_dir / "run.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(eh.UsageError, match=r"format version 99.*Upgrade"):
        eh.load_run(run_dir)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "saved", sorted((TESTS / "released").glob("search-*")), ids=lambda p: p.name
)
def test_a_saved_search_opens_and_goes_on(saved, run_dir):
    shutil.copytree(saved, run_dir)
    for record in run_dir.rglob("*.json"):
        record.write_text(record.read_text().replace("TESTS", str(TESTS)))
    search = eh.load_run(run_dir)
    assert {trial["state"] for trial in search.trials} == {"completed", "pruned", "failed"}
    best = search.trials[search.best_trial]
    assert search.best_metrics["loss"] == best["score"]
    assert search.estimator().get_variable_value("global_step") == best["step"]

    more = f"--set=search.max_trials={len(search.trials) + 1}"
    arguments = f"--run_dir={run_dir}", f"--config={run_dir / 'config.yaml'}", more
    assert command("search", search.model, *arguments) == 0
    assert eh.load_run(run_dir).trials[:-1] == search.trials
