"""Other people's patterns on two workers: they work, or are refused with their true cause."""

import pytest
from support import cases, history, largest_difference, weights
from unusual_models import (
    AccumulatingByHand,
    Alternating,
    BadRecord,
    Noisy,
    OwnState,
    StatefulRnn,
    TrainedByAHook,
    named,
)

import estimator_harness as eh


def config_of(options=None, **changes):
    hyperparameters = {"global_batch_size": 12, "validation_records": 24, **(options or {})}
    return {"max_steps": 9, "hyperparameters": hyperparameters, **changes}


@pytest.mark.parametrize(
    ("trial", "options", "changes"),
    [
        *((each, {}, {}) for each in (Alternating, TrainedByAHook, AccumulatingByHand)),
        (Alternating, {"by_loss": True}, {}),
        (TrainedByAHook, {}, {"accumulate_steps": 2}),
        (StatefulRnn, {}, {"accumulate_steps": 2}),
    ],
)
@pytest.mark.slow_unless_local
def test_two_workers_give_one_workers_weights(trial, options, changes, two_workers, tmp_path):
    many = two_workers.train(named(trial), config_of(options, **changes), tmp_path / "many").run
    one = eh.train(trial, config_of(options), run_dir=tmp_path / "one")
    assert largest_difference(many, one) < 1e-5


@pytest.mark.parametrize(
    ("trial", "options", "changes", "cause"),
    [
        (Alternating, {}, {"accumulate_steps": 2}, "takes gradients, inside a tf.cond"),
        (Alternating, {}, {"precision": "float16"}, "taken inside a tf.cond"),
        (TrainedByAHook, {}, {"precision": "float16"}, "only hooks run optimizers"),
    ],
)
@pytest.mark.slow_unless_local
def test_a_refusal_names_the_true_cause(trial, options, changes, cause, two_workers, run_dir):
    for error in two_workers.train(named(trial), config_of(options, **changes), run_dir).errors:
        assert cause in error and "Wrap each" not in error


@pytest.mark.parametrize(
    "trial",
    cases(
        [OwnState, StatefulRnn, AccumulatingByHand, TrainedByAHook],
        slow=[AccumulatingByHand, TrainedByAHook],
    ),
)
def test_each_worker_gets_its_own_state_back(trial, two_workers, tmp_path):
    straight = two_workers.train(named(trial), config_of(), tmp_path / "straight").run
    two_workers.train(named(trial), config_of(max_steps=4), tmp_path / "run")
    resumed = two_workers.train(named(trial), config_of(), tmp_path / "run").run
    assert largest_difference(straight, resumed) == 0 and resumed.exact_resume


@pytest.mark.slow_unless_local
def test_the_workers_inputs_draw_alike_before_the_shard_alone(two_workers, tmp_path):
    outcome = two_workers.train(
        named(Noisy), config_of(max_steps=1), tmp_path / "run", DRAWS=str(tmp_path)
    )
    assert outcome.run.step == 1
    seen = (tmp_path / "0").read_text()
    assert seen == (tmp_path / "1").read_text()  # The model is that of the global batch.
    draws = {name: values for name, *values in map(str.split, seen.splitlines())}
    alike = [name for name, values in draws.items() if values[::2] == values[1::2]]
    assert len(draws) == 7 and alike == ["before"]


FAULTS = [
    ({"BAD_INPUT": "training", "BAD_RECORD": "75"}, 6, "failed at step 7"),
    ({"BAD_INPUT": "validation", "BAD_RECORD": "51"}, 9, "n/a"),
    ({"FAULT": "raise:1:7"}, 7, "the user's own bug"),
]
NOISY = config_of({"batch_norm": True, "dropout": 0.2})


@pytest.fixture(scope="module")
def faultless(pool_of, engine, tmp_path_factory):
    return pool_of(engine, 2).train(named(BadRecord), NOISY, tmp_path_factory.mktemp("run")).run


@pytest.mark.parametrize(
    ("fault", "saved_step", "cause"),
    cases(FAULTS, on_every_engine=FAULTS[:1]),
)
def test_a_failure_on_one_worker_costs_no_step(
    fault, saved_step, cause, faultless, two_workers, run_dir
):
    failed = two_workers.train(named(BadRecord), NOISY, run_dir, **fault)
    assert all(cause in error for error in failed.errors), failed.errors
    run = eh.load_run(failed.run_dir)
    assert (run.state, run.step, weights(run)["global_step"]) == ("failed", saved_step, saved_step)
    resumed = two_workers.train(named(BadRecord), NOISY, run_dir).run
    assert largest_difference(resumed, faultless) == 0
    assert history(resumed) == history(faultless)
