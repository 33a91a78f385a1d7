"""An interruption can't be seen in the result."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from models import (
    IDS,
    TRAIN,
    AtStep,
    X,
    Y,
    batches,
    dropout_model_fn,
    logits_of,
    records,
    spec_of,
    trial_of,
    v1,
)
from resuming import CONFIG, assert_resumes_exactly, interrupted_at, shuffled
from support import event_steps, history, largest_difference, steps

import estimator_harness as eh
from estimator_harness.estimator.input import iterator_state


def position(run):
    return json.loads((Path(run.checkpoint).parent / "state/0/input.json").read_text())


@pytest.mark.parametrize(("mode", "state_at"), [("auto", 40), ("state", 40), ("replay", None)])
def test_shuffle_dropout_and_adam(mode, state_at, tmp_path):
    run = assert_resumes_exactly(tmp_path, config={**CONFIG, "input_resume": mode})
    assert position(run)["state_at_batch"] == state_at
    assert event_steps(tmp_path / "resumed/eval", "auc") == [15, 30, 40]


def generated():
    def rows():
        for index in np.random.permutation(len(X)):
            yield {"x": X[index], "id": IDS[index]}, Y[index]

    signature = records().element_spec
    return tf.data.Dataset.from_generator(rows, output_signature=signature).batch(16)


def augmented():
    def jitter(features, labels):
        return {**features, "x": features["x"] + tf.random.normal([4])}, labels

    return records().shuffle(50).map(jitter, num_parallel_calls=2).batch(16).prefetch(2)


def one_shot():
    features, labels = v1.data.make_one_shot_iterator(shuffled().repeat()).get_next()
    return {**features, "x": features["x"] + tf.random.normal([4])}, labels


@pytest.mark.parametrize("train_input", [generated, augmented, one_shot])
def test_an_input_that_cannot_be_saved_is_skipped_ahead(train_input, tmp_path):
    assert_resumes_exactly(tmp_path, [17], train_input=train_input)
    with pytest.raises(eh.UsageError, match="input_resume is 'state'"):
        config = {"max_steps": 10**9, "input_resume": "state"}
        eh.train(trial_of(train_input=train_input), config, run_dir=tmp_path / "forced")


def test_a_large_state_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(iterator_state, "MAX_STATE_BYTES", 5000)
    assert position(assert_resumes_exactly(tmp_path, [7]))["state_at_batch"] is None


STAGES = {
    "shuffle": lambda data: data.shuffle(7),
    "shuffle all": lambda data: data.shuffle(100),
    "repeat twice": lambda data: data.repeat(2),
    "filter": lambda data: data.filter(lambda features, _: features["id"] > 3),
    "cache": lambda data: data.cache(),
    "prefetch": lambda data: data.prefetch(3),
    "parallel map": lambda data: data.map(lambda *both: both, num_parallel_calls=2),
    "interleave": lambda data: tf.data.Dataset.range(2).interleave(lambda _: data, 2),
    "concatenate": lambda data: data.concatenate(records(9).shuffle(9)),
}


@settings(max_examples=3)
@given(
    st.lists(st.sampled_from(sorted(STAGES)), max_size=3),
    st.integers(1, 14),
    st.sampled_from([4, 5]),
)
@example(["shuffle all"], 10, 4)  # The short last batch of the second epoch.
@example(["shuffle", "cache"], 6, 5)
def test_any_pipeline_resumes_at_any_step(tmp_path_factory, stages, stop, batch_size):
    def train_input():
        data = records(18)
        for stage in stages:
            data = STAGES[stage](data)
        return data.batch(batch_size)

    folder = tmp_path_factory.mktemp("pipeline")
    assert_resumes_exactly(folder, [stop], {"max_steps": 24}, train_input=train_input)


NOISES = {
    "uniform": (lambda: tf.random.uniform([500]), 0.5),
    "integers": (lambda: tf.random.uniform([500], 0, 5, tf.int32), 2),
    "normal": (lambda: tf.random.normal([500]) ** 2, 1),
    "truncated": (lambda: tf.abs(tf.random.truncated_normal([500])), 0.723),
    "categorical": (lambda: tf.random.categorical(tf.math.log([[0.2, 0.8]]), 500), 0.8),
    "shuffle": (lambda: tf.random.shuffle(tf.range(1000))[:500] / 1000, 0.5),
    "gamma": (lambda: tf.random.gamma([250], [1.0, 3.0]), 2),
    "poisson": (lambda: tf.random.poisson([250], [1.0, 3.0]), 2),
}


def test_each_random_op_keeps_its_distribution_and_resumes(tmp_path):
    def model(features, labels, mode):
        updates = []
        for name, (draw, _) in NOISES.items():
            mean = tf.reduce_mean(tf.cast(draw(), tf.float32))
            means = v1.get_variable(f"{name}_means", initializer=tf.zeros(40), trainable=False)
            updates.append(means.assign(tf.concat([means[1:], [mean]], 0)))
        with tf.control_dependencies(updates if mode == TRAIN else []):
            return spec_of(logits_of(features), labels, mode)

    run = assert_resumes_exactly(tmp_path, [9], model_fn=model)
    for name, (_, expected) in NOISES.items():
        means = tf.train.load_variable(run.checkpoint, f"{name}_means")
        assert means.mean() == pytest.approx(expected, rel=0.03), name
        assert len(set(means)) > 15, name


def test_random_ops_out_of_reach_are_named(run_dir, capsys):
    def model(features, labels, mode):
        noise = tf.function(lambda: tf.random.normal([]))() if mode == TRAIN else 0
        return spec_of(logits_of(features) + noise, labels, mode)

    run = eh.train(trial_of(model), {"max_steps": 3}, run_dir=run_dir)
    assert not run.exact_resume
    assert "RandomStandardNormal" in run.inexact_resume_causes[0]
    assert capsys.readouterr().err.count("RandomStandardNormal") == 1


def test_an_input_that_does_not_replay_alike_is_reported(run_dir):
    def unseeded():
        def noisy(features, labels):
            noise = tf.numpy_function(
                lambda: np.float32(np.random.default_rng().random()), [], tf.float32
            )
            return features, labels * tf.reshape(noise, [])

        return batches().map(noisy)

    interrupted_at(3, run_dir, CONFIG, train_input=unseeded)
    run = eh.train(trial_of(train_input=unseeded), CONFIG, run_dir=run_dir)
    assert "first batch" in run.inexact_resume_causes[0]


def test_python_in_the_model_is_reported(run_dir):
    def model(features, labels, mode):
        noisy = tf.numpy_function(lambda y: y * np.random.random(), [labels], tf.float32)
        return spec_of(logits_of(features), tf.reshape(noisy, [-1]), mode)

    run = eh.train(trial_of(model), {"max_steps": 1}, run_dir=run_dir)
    assert "calls a Python function" in run.inexact_resume_causes[0]


def test_a_hook_that_counts_steps_does_not_count_anew(run_dir):
    interrupted_at(4, run_dir, CONFIG, [v1.train.StopAtStepHook(num_steps=9)])
    trial = trial_of(hooks=[v1.train.StopAtStepHook(num_steps=9)])
    assert eh.train(trial, CONFIG, run_dir=run_dir).step == 9


def test_local_variables_resume(tmp_path):
    def model(features, labels, mode):
        _, running_mean = v1.metrics.mean(features["x"])
        return spec_of(logits_of(features) + (running_mean if mode == TRAIN else 0), labels, mode)

    assert_resumes_exactly(tmp_path, [7], model_fn=model)


def test_cadence_does_not_change_the_weights(tmp_path):
    def drawing_model(features, labels, mode):
        features = {**features, "x": tf.keras.layers.Dense(4)(features["x"])}
        return dropout_model_fn(features, labels, mode)

    trial = trial_of(drawing_model, generated, lambda: records().shuffle(9).batch(50))
    rarely = eh.train(trial, {"max_steps": 30}, run_dir=tmp_path / "a")
    config = {"max_steps": 30, "validate_every": 7, "checkpoint_every": 4}
    assert largest_difference(rarely, eh.train(trial, config, run_dir=tmp_path / "b")) == 0


def test_a_validation_that_draws_from_numpy_is_exact_or_reported(tmp_path):
    assert_resumes_exactly(tmp_path, [17], validation_input=generated)
    run = eh.train(trial_of(dropout_model_fn, generated, generated), CONFIG, run_dir=tmp_path / "b")
    assert "global generator" in run.inexact_resume_causes[0]


def test_a_run_hook_saves_and_restores_its_state(run_dir):
    class Counter(eh.RunHook):
        def __init__(self):
            self.count, self.closed, self.at_start = 0, 0, None

        def after_create_session(self, session, coord):
            self.at_start = self.count

        def after_run(self, run_context, run_values):
            self.count += 1

        def on_checkpoint_end(self, checkpoint_dir):
            Path(checkpoint_dir, "count").write_text(str(self.count))

        def on_checkpoint_load(self, checkpoint_dir):
            self.count = int(Path(checkpoint_dir, "count").read_text())

        def on_trial_close(self):
            self.closed += 1

    first, second = Counter(), Counter()
    interrupted_at(9, run_dir, CONFIG, [first])
    eh.train(trial_of(hooks=[second]), CONFIG, run_dir=run_dir)
    assert (first.closed, second.closed, second.at_start, second.count) == (1, 1, 9, 40)


def test_rows_after_the_checkpoint_appear_once(tmp_path):
    config = {"max_steps": 30, "validate_every": 4, "checkpoint_every": 10, "keep_best": 0}
    straight = eh.train(trial_of(), config, run_dir=tmp_path / "straight")
    crash = type("Crash", (AtStep, eh.RunHook), {})(18, lambda _: 1 / 0)  # Which saves nothing.
    with pytest.raises(ZeroDivisionError):
        eh.train(trial_of(hooks=[crash]), config, run_dir=tmp_path / "run")
    for path in (tmp_path / "run/metrics.jsonl", *(tmp_path / "run").rglob("events.out.*")):
        path.write_bytes(path.read_bytes()[:-3])  # Torn, as by a crash.
    run = eh.train(trial_of(), config, run_dir=tmp_path / "run")
    assert history(run) == history(straight)
    assert event_steps(tmp_path / "run/eval", "auc") == steps(straight, "validation")
    assert event_steps(tmp_path / "run", "loss") == steps(straight, "train")


def test_early_stopping_keeps_its_patience_and_its_best(tmp_path):
    config = {
        "max_steps": 500,
        "validate_every": 3,
        "metric": "loss",
        "mode": "max",
        "early_stopping": {"patience": 4},
    }
    run = assert_resumes_exactly(tmp_path, [7, 12], config)
    assert (run.step, run.best_step, run.stop_reason) == (15, 3, "early_stopping")
    assert 3 in run.checkpoints
    trial = trial_of(dropout_model_fn, shuffled)
    assert eh.train(trial, {**config, "max_steps": 900}, run_dir=run.run_dir).step == 15


def test_a_finished_run_is_left_alone_and_a_higher_limit_continues_it(tmp_path):
    trial, run_dir = trial_of(dropout_model_fn, shuffled), tmp_path / "run"
    eh.train(trial, {"max_steps": 17}, run_dir=run_dir)

    def contents():
        return {p: p.read_bytes() for p in run_dir.rglob("*") if p.is_file() and p.name != "lock"}

    before = contents()
    eh.train(trial, {"max_steps": 17}, run_dir=run_dir)
    assert contents() == before
    straight = eh.train(trial, {"max_steps": 40}, run_dir=tmp_path / "straight")
    assert largest_difference(straight, eh.train(trial, {"max_steps": 40}, run_dir=run_dir)) == 0


def test_a_change_is_refused_with_the_difference(run_dir):
    config = {"max_steps": 2, "hyperparameters": {"rate": 0.1}}
    eh.train(trial_of(), config, run_dir=run_dir)
    config["max_steps"] = 4
    with pytest.raises(eh.UsageError, match=r"hyperparameters.rate: 0.1 -> 0.2\n  seed: 0 -> 1"):
        eh.train(
            trial_of(), {**config, "hyperparameters": {"rate": 0.2}, "seed": 1}, run_dir=run_dir
        )
    with pytest.raises(eh.UsageError, match=r"another model:\n.*Parts.* -> Other"):
        eh.train(type("Other", (trial_of(),), {}), config, run_dir=run_dir)

    def wider(features, labels, mode):
        return spec_of(logits_of(features) + v1.get_variable("bias", []), labels, mode)

    with pytest.raises(eh.UsageError, match=r"bias: unset -> 'float32\[\]'"):
        eh.train(trial_of(wider), config, run_dir=run_dir)
    assert (eh.load_run(run_dir).state, eh.load_run(run_dir).step) == ("completed", 2)
    assert eh.train(trial_of(), config, run_dir=run_dir).step == 4


def test_a_variable_that_is_only_in_the_trainable_collection_resumes(tmp_path):
    def model_fn(features, labels, mode):
        scale = v1.get_variable("scale", initializer=1.0, collections=[])
        spec = spec_of(logits_of(features) * scale, labels, mode)
        starts = tf.group(v1.train.Scaffold.default_local_init_op(), scale.initializer)
        return spec._replace(scaffold=v1.train.Scaffold(local_init_op=starts))

    assert_resumes_exactly(tmp_path, [3], {"max_steps": 6}, model_fn=model_fn)
