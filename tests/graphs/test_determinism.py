"""What stock Estimator runs, and op determinism refuses, runs by default."""

import pytest
import tensorflow as tf
from models import batches, model_fn, trial_of, v1
from resuming import assert_resumes_exactly

import estimator_harness as eh
from estimator_harness.config import seeds
from estimator_harness.graphs import determinism

NO_BOX = {"bounding_boxes": [[[0.0, 0.0, 1.0, 1.0]]], "image_size": [99, 99, 1]}


def cropped():
    def add_corners(features, labels):
        samplers = tf.image.sample_distorted_bounding_box, v1.image.sample_distorted_bounding_box
        first, second = (tf.cast(sample(**NO_BOX).begin[0], tf.float32) for sample in samplers)
        return {**features, "x": features["x"] + (first - second) / 99}, labels

    return batches().map(add_corners)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), seeds.MAX_SEED + 1])
def test_unseeded_crops_vary_and_resume_exactly(seed, tmp_path):
    config = {"max_steps": 5, "seed": seed}
    inputs = {"model_fn": model_fn, "train_input": cropped, "validation_input": cropped}
    run = assert_resumes_exactly(tmp_path, [3], config, **inputs)
    plain = eh.train(trial_of(), config, run_dir=tmp_path / "plain")
    assert run.metrics["loss"] != plain.metrics["loss"]


def test_the_other_refused_calls_run(run_dir):
    def model(features, labels, mode):
        picture = tf.ones([1, 9, 9, 1])
        values = [
            tf.timestamp(),
            tf.nn.fractional_max_pool(picture, [1, 1.5, 1.5, 1])[0],
            v1.nn.fractional_max_pool(picture, [1, 1.5, 1.5, 1])[0],
            tf.random.Generator.from_non_deterministic_state().normal([]),
        ]
        zero = tf.add_n([0 * tf.cast(tf.reduce_sum(each), tf.float32) for each in values])
        return model_fn({**features, "x": features["x"] + zero}, labels, mode)

    run = eh.train(trial_of(model), {"max_steps": 2}, run_dir=run_dir)
    causes = " ".join(run.inexact_resume_causes)
    assert run.step == 2 and "fractional pooling" in causes and "tf.timestamp" in causes


def test_ops_that_a_gpu_refuses_move_to_the_cpu():
    with tf.Graph().as_default() as graph, tf.device("/GPU:0"):
        table = v1.Variable(tf.zeros([3]), use_resource=False, name="table")
        v1.scatter_add(table, [0], [1.0], name="scatter")
        tf.function(lambda: tf.math.bincount([1, 2]))()
        determinism.move_off_the_gpu(graph)
    moved = {op.type for op in graph.get_operations() if "CPU" in op.device}
    assert moved == {"VariableV2", "ScatterAdd", "PartitionedCall"}
