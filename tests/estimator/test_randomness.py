"""Draws that are independent without a seed stay so under the run's, and stay the caller's own."""

import os
import random
import sys

import numpy as np
import pytest
import tensorflow as tf
from models import FLEXIBLE, TRAIN, AtStep, batches, logits_of, records, spec_of, trial_of, v1
from resuming import assert_resumes_exactly
from support import largest_difference, weights

import estimator_harness as eh

Dataset = tf.data.Dataset
STEPS = 6


def draw(seed=None):
    return tf.random.uniform([], seed=seed)


def recorded(run_dir, values_of, train_input=batches, limits=(STEPS,)):
    """The values that `values_of(features)` has had, by step."""

    def model(features, labels, mode):
        if mode != TRAIN:
            return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0))
        values = tf.cast(tf.stack(values_of(features)), tf.float32)
        rows = v1.get_variable("rows", initializer=tf.zeros([STEPS, *values.shape]))
        update = rows.assign(tf.concat([rows[1:], [values]], 0))
        train_op = tf.group(update, v1.train.get_global_step().assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op)

    for limit in limits:
        run = eh.train(trial_of(model, train_input), {"max_steps": limit}, run_dir=run_dir)
    return weights(run)["rows"]


def frozen_graph(seed):
    with tf.Graph().as_default() as graph:
        v1.set_random_seed(seed)
        tf.identity(draw(), "value")
    return graph.as_graph_def()


GRAPHS = {seed: frozen_graph(seed) for seed in (None, 3)}


def frozen(seed=None):
    return tf.graph_util.import_graph_def(GRAPHS[seed], return_elements=["value:0"])[0]


def in_branch():
    return tf.cond(v1.train.get_global_step() >= 0, draw, lambda: 0.0)


def in_loop():
    return tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, draw()), (0, 0.0))[1]


def test_no_two_unseeded_ops_of_a_model_draw_alike(run_dir):
    def values(features):
        function = tf.function(draw)
        outer = tf.function(lambda: function() * 1.0)
        makers = (draw, frozen, in_branch, in_loop, function, outer, lambda: tf.function(draw)())
        # The first two ops of a graph get the seeds 0 and 1 from TensorFlow.
        return [*(make() for make in makers for _ in range(2)), draw(seed=1)]

    rows = recorded(run_dir, values, limits=(1, STEPS))
    assert all(len(set(row)) == len(row) for row in rows)
    assert set(rows[0]).isdisjoint(rows[1:].ravel())  # Nor does a resume repeat any.


def test_ops_that_were_given_one_seed_still_draw_alike(run_dir):
    def values(features):
        function = tf.function(lambda: draw(seed=7))
        return [draw(seed=5), draw(seed=5), function(), function(), frozen(3), frozen(3)]

    rows = recorded(run_dir, values)
    assert (rows[:, ::2] == rows[:, 1::2]).all() and len(np.unique(rows)) == rows.size / 2


def noisy():
    return Dataset.range(9).map(lambda _: draw())


INPUTS = {
    "two maps": lambda: (
        noisy().map(lambda first: (first, draw())).map(lambda *both: tf.stack(both))
    ),
    "one dataset twice": lambda: Dataset.zip((view := noisy(), view)).map(lambda *x: tf.stack(x)),
    "a shuffle for each file": lambda: Dataset.range(9).flat_map(
        lambda _: Dataset.range(10**4).shuffle(10**4).take(2).batch(2, True)
    ),
    "one-shot": lambda: v1.data.make_one_shot_iterator(
        Dataset.zip((noisy(), noisy())).map(lambda *both: tf.stack(both))
    ).get_next(),
}


@pytest.mark.parametrize("case", INPUTS)
def test_no_two_unseeded_ops_of_an_input_draw_alike(case, run_dir):
    rows = recorded(run_dir, lambda features: features, INPUTS[case])
    assert len(np.unique(rows)) == rows.size == 2 * STEPS


def test_a_shuffle_for_each_file_resumes(tmp_path):
    def train_input():
        return Dataset.range(2).interleave(lambda _: records(20).shuffle(20), 2).batch(8)

    assert_resumes_exactly(tmp_path, [7], {"max_steps": 15}, train_input=train_input)


class Critic(v1.train.SessionRunHook):
    """Runs an update of its own twice a step, on batches of its own."""

    def __init__(self, update, noise, used, seen):
        self.fetches, self.seen = (update, noise, used), seen

    def before_run(self, run_context):
        self.seen += [run_context.session.run(self.fetches)[1:] for _ in range(2)]


def two_players(seen):
    def model(features, labels, mode):
        critic, noise = v1.get_variable("critic", initializer=1.0), draw()
        spec = spec_of(logits_of(features) + critic * noise, labels, mode)
        if mode != TRAIN:
            return spec
        miss = (critic * noise * draw() - tf.reduce_mean(labels)) ** 2
        update = v1.train.GradientDescentOptimizer(0.1).minimize(miss, var_list=[critic])
        return spec._replace(training_hooks=[Critic(update, noise, noise + 0, seen)])

    return model


@pytest.mark.parametrize("input_resume", ["auto", "replay"])
def test_each_run_of_a_hook_draws_anew_and_resumes(input_resume, tmp_path):
    seen = []
    config = {"max_steps": 12, "input_resume": input_resume}
    assert_resumes_exactly(tmp_path, [3, 8], config, model_fn=two_players(seen))
    fetched, used = zip(*seen[:24], strict=True)
    assert len(set(fetched)) == 24 and fetched == used


def test_a_hook_that_only_looks_at_noise_changes_nothing(tmp_path):
    def model(features, labels, mode):
        return spec_of(logits_of(features) + tf.identity(draw(), "noise"), labels, mode)

    look = AtStep(3, lambda run_context: run_context.session.run("noise:0"))
    runs = [
        eh.train(trial_of(model, hooks=hooks), {"max_steps": 9}, run_dir=tmp_path / str(len(hooks)))
        for hooks in ([], [look])
    ]
    assert largest_difference(*runs) == 0


def test_the_callers_process_is_left_as_it_was(run_dir, tmp_path):
    def prepare():
        tf.keras.utils.set_random_seed(11)
        tf.keras.backend.reset_uids()
        return draws()

    def draws():
        layer = tf.keras.layers.Dense(1)
        layer.build([1])
        numbers = random.random(), np.random.random(), float(draw()), layer.kernel.numpy().item()
        return *numbers, layer.name, list(sys.path), dict(os.environ)

    (tmp_path / "model.py").write_text("from models import Flexible\nclass Own(Flexible): pass")
    config = {"max_steps": 1, "hyperparameters": {"global_batch_size": 4, "canned": True}}
    with tf.Graph().as_default():
        writer = v1.summary.FileWriterCache.get(str(tmp_path / "mine"))
    try:
        prepare()
        expected = draws()
        prepare()
        eh.train(tmp_path / "model.py", config, run_dir=run_dir)
        assert draws() == expected
        assert v1.summary.FileWriterCache.get(str(tmp_path / "mine")) is writer
        run = eh.train(FLEXIBLE, config, run_dir=tmp_path / "other")
        prepare()
        run.estimator()
        assert draws()[:5] == expected[:5]
    finally:
        tf.random.set_seed(None)
        v1.summary.FileWriterCache.clear()
