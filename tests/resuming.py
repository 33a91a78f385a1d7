"""Interrupts a run, and compares it with one that was left alone."""

import pytest
from models import AtStep, dropout_model_fn, records, trial_of
from support import history, interrupt_self, largest_difference

import estimator_harness as eh

CONFIG = {"max_steps": 40, "validate_every": 15}


def shuffled():
    return records().shuffle(50).batch(16)


def interrupted_at(step, run_dir, config, hooks=(), **parts):
    hooks = [*hooks, AtStep(step, lambda _: interrupt_self())]
    with pytest.raises(KeyboardInterrupt):
        eh.train(trial_of(hooks=hooks, **parts), config, run_dir=run_dir)
    run = eh.load_run(run_dir)
    assert (run.state, run.step) == ("interrupted", step)
    return run


def assert_resumes_exactly(folder, stops=(7, 15, 26), config=CONFIG, **parts):
    parts = {"model_fn": dropout_model_fn, "train_input": shuffled, **parts}
    straight = eh.train(trial_of(**parts), config, run_dir=folder / "straight")
    for step in stops:
        interrupted_at(step, folder / "resumed", config, **parts)
    resumed = eh.train(trial_of(**parts), config, run_dir=folder / "resumed")
    assert largest_difference(straight, resumed) == 0
    assert history(straight) == history(resumed)
    assert resumed.exact_resume
    return resumed
