"""Google's `run_classifier`, unedited: a TensorFlow 1 script with a TPUEstimator."""

import subprocess

import bert_files
import forking
import numpy as np
import pytest
import support
import tensorflow as tf

import estimator_harness as eh


def command(tmp_path, name, *flags, **settings):
    arguments = bert_files.write(tmp_path / "data", tmp_path / name, **settings)
    return [*support.COMMAND, "exec", "--tf1", *flags, "-m", bert_files.MODULE, *arguments]


def finish(tmp_path, name, *flags, **settings):
    """Returns the weights, the evaluation's text and the predictions."""
    process = support.run_process(*command(tmp_path, name, *flags, **settings))
    assert process.returncode == 0, process.stderr[-4000:]
    out = tmp_path / name
    weights = support.weights(tf.train.latest_checkpoint(str(out)))
    return weights, (out / "eval_results.txt").read_text(), np.loadtxt(out / "test_results.tsv")


def test_it_learns_and_ends_with_the_same_bits_after_a_kill(tmp_path):
    flags, settings = ("--managed", "--set=seed=0", "--set=checkpoint_every=8"), {"epochs": 12}
    with support.background(
        *command(tmp_path, "killed", *flags, **settings), stderr=subprocess.DEVNULL
    ) as process:
        support.wait_until(lambda: any(support.saved_steps(tmp_path / "killed")), process)
    stopped = eh.load_run(tmp_path / "killed")
    assert stopped.state == "interrupted" and 0 < stopped.step < 96

    weights, evaluation, predictions = finish(tmp_path, "killed", *flags, **settings)
    with forking.fresh():  # As a user starts it, with the mode turned on before the import.
        undisturbed = finish(tmp_path, "undisturbed", *flags, **settings)
    assert support.largest_difference(weights, undisturbed[0]) == 0
    assert (evaluation, predictions.tolist()) == (undisturbed[1], undisturbed[2].tolist())
    assert weights["global_step"] == 96 and "eval_accuracy = 1.0" in evaluation
    assert predictions.argmax(1).tolist() == [0, 1] * 4
    assert eh.load_run(tmp_path / "killed").exact_resume


@pytest.mark.local
@pytest.mark.any_stack
@pytest.mark.slow
def test_two_workers_match_one_even_with_dropout(tmp_path):
    one = finish(tmp_path, "one", "--managed", "--set=seed=0")
    two = finish(tmp_path, "two", "--managed", "--set=seed=0", "--set=workers=2")
    assert support.largest_difference(one[0], two[0]) < 1e-5
    np.testing.assert_allclose(one[2], two[2], atol=1e-5)
