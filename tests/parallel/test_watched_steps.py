"""Hooks, summaries, kept batch sizes and resumes see one worker's step."""

from pathlib import Path

import numpy as np
import pytest
import watched_models
from support import largest_difference
from watched_models import DecayedByTheChief, KeepingItsSize, Summing, Watched, v1

import estimator_harness as eh
from estimator_harness.parallel import rules


def config_of(**changes):
    hyperparameters = {"global_batch_size": 12, "validation_records": 30}
    return {"max_steps": 5, "hyperparameters": hyperparameters, **changes}


def named(trial):
    return f"{watched_models.__file__}:{trial.__name__}"


def spreads(run):
    files = sorted(Path(run.run_dir).glob("**/events.out*"))
    events = (event for file in files for event in v1.train.summary_iterator(str(file)))
    return [x.simple_value for event in events for x in event.summary.value if x.tag == "spread"]


@pytest.mark.parametrize("changes", [{}, {"auto_wrap": True}, {"accumulate_steps": 2}], ids=str)
@pytest.mark.slow_unless_local
def test_hooks_and_summaries_get_whole_values(changes, two_workers, tmp_path, monkeypatch):
    for name in ("alone", "together"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("SEEN", str(tmp_path / "alone"))
    one = eh.train(Watched, config_of(), run_dir=tmp_path / "one")
    outcome = two_workers.train(
        named(Watched), config_of(**changes), tmp_path / "two", SEEN=str(tmp_path / "together")
    )
    assert largest_difference(one, outcome.run) < 1e-5 and "whole batch" not in outcome.said
    for name, like in [("all_0", "all_0"), ("all_1", "all_0"), ("chief", "chief")]:
        seen, expected = np.load(tmp_path / f"together/{name}.npy"), tmp_path / f"alone/{like}.npy"
        np.testing.assert_allclose(seen, np.load(expected), atol=1e-5)
    assert spreads(one) and spreads(outcome.run) == pytest.approx(spreads(one), abs=1e-5)


@pytest.mark.slow_unless_local
def test_what_a_chief_hook_writes_reaches_all_workers(two_workers, tmp_path):
    one = eh.train(DecayedByTheChief, config_of(), run_dir=tmp_path / "one")
    two = two_workers.train(named(DecayedByTheChief), config_of(), tmp_path / "two").run
    assert largest_difference(one, two) < 1e-5


@pytest.mark.slow_unless_local
def test_a_kept_per_slot_size_is_the_global_one_in_the_model(two_workers, tmp_path):
    one = eh.train(KeepingItsSize, config_of(), run_dir=tmp_path / "one")
    two = two_workers.train(named(KeepingItsSize), config_of(), tmp_path / "two").run
    assert largest_difference(one, two) < 1e-5
    assert two.metrics == pytest.approx(one.metrics, abs=1e-5)


def test_a_resume_keeps_to_the_plain_graph_once_a_check_has_failed(tmp_path, monkeypatch, capsys):
    config = config_of(accumulate_steps=2)
    with monkeypatch.context() as patch:
        patch.setitem(rules.RULES, "Cumsum", rules.RULES["Softmax"])
        straight = eh.train(Summing, config, run_dir=tmp_path / "straight")
        eh.train(Summing, {**config, "max_steps": 2}, run_dir=tmp_path / "run")
    capsys.readouterr()
    resumed = eh.train(Summing, config, run_dir=tmp_path / "run")
    assert "slices gave another result" in capsys.readouterr().err
    assert largest_difference(straight, resumed) == 0
