"""`seed: null` draws a seed once, and everything in the run keeps to it."""

import json
import re
from pathlib import Path

import pytest
import yaml
from models import dropout_model_fn, trial_of
from search_models import BOWL, Bowl
from support import largest_difference

import estimator_harness as eh
from estimator_harness.runs.request import Request

pytestmark = pytest.mark.any_stack


class ShowsItsSeed(Bowl):
    def build_estimator(self):
        print(f"my seed: {self.context.get_trial_seed()}", flush=True)
        return super().build_estimator()


def seed_of(run_dir):
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text())["seed"]


def test_a_drawn_seed_is_recorded_and_resumes_exactly(tmp_path, run_dir):
    contexts = []
    trial = trial_of(dropout_model_fn, contexts=contexts)
    eh.train(trial, {"seed": None, "max_steps": 2}, run_dir=run_dir)
    seed = seed_of(run_dir)
    eh.train(trial, {"seed": seed, "max_steps": 3}, run_dir=run_dir)
    resumed = eh.train(trial, {"seed": None, "max_steps": 4}, run_dir=run_dir)
    fixed = eh.train(trial, {"seed": seed, "max_steps": 4}, run_dir=tmp_path / "fixed")
    assert largest_difference(resumed, fixed) == 0
    assert [each.get_trial_seed() for each in contexts] == [seed] * 4

    with pytest.raises(eh.UsageError, match=f"another config:\n  seed: {seed} -> None"):
        eh.train(trial, {"seed": None, "max_steps": 5}, run_dir=fixed.run_dir)
    with pytest.raises(eh.UsageError, match=f"seed: {seed} -> 0"):
        eh.train(trial, {"max_steps": 5}, run_dir=run_dir)


def test_check_draws_once_and_anew_each_time():
    contexts = []
    trial = trial_of(dropout_model_fn, contexts=contexts)
    assert eh.testing.check_trial(trial, {"seed": None}).exact_resume
    assert len({each.get_trial_seed() for each in contexts}) == 1
    draws = {Request.resolve(trial, [{"seed": None}], None).config.seed for _ in range(3)}
    assert len(draws) > 1


def test_a_search_draws_once(run_dir):
    config = {
        "seed": None,
        "max_steps": 1,
        "hyperparameters": {"x": {"type": "float", "min": 0, "max": 9}},
    }
    for count in (1, 2):
        eh.search(BOWL, {**config, "search": {"max_trials": count}}, run_dir=run_dir)
    drawn = json.loads((run_dir / "search.json").read_text())["drawn_seed"]
    assert [seed_of(run_dir / each) for each in (".", "trials/0", "trials/1")] == [drawn] * 3


def test_the_ranks_of_a_joined_job_share_the_draw(two_workers, tmp_path):
    config = {"seed": None, "hyperparameters": {"x": 1}, "threads": 1}
    jobs = [("drawn", {**config, "max_steps": steps}) for steps in (1, 2)]
    said = two_workers.train_all(f"{__file__}:ShowsItsSeed", jobs, tmp_path)
    assert re.findall(r"my seed: (\d+)", said) == [str(seed_of(tmp_path / "drawn"))] * 4
