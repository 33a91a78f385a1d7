"""`continue_from` goes on where stock Estimator would."""

import shutil

import models
import pytest
import support
import tensorflow as tf

import estimator_harness as eh


def stock(folder, max_steps, model_fn=models.model_fn):
    estimator = tf.estimator.Estimator(model_fn, str(folder))
    return estimator.train(lambda: models.batches().repeat(), max_steps=max_steps)


@pytest.fixture
def source(tmp_path):
    stock(tmp_path / "stock", 7)
    return tmp_path / "stock"


def test_it_ends_as_stock_does_and_needs_its_source_only_at_first(
    source, tmp_path, run_dir, capsys
):
    expected = stock(shutil.copytree(source, tmp_path / "copy"), 30).latest_checkpoint()
    before = {each: each.read_bytes() for each in source.iterdir()}
    config = {"continue_from": str(source), "validate_every": 10}

    eh.train(models.trial_of(), {**config, "max_steps": 12}, run_dir=run_dir)
    assert "from step 7, with all its variables. The input starts anew" in capsys.readouterr().err
    assert {each: each.read_bytes() for each in source.iterdir()} == before
    shutil.rmtree(source)
    run = eh.train(models.trial_of(), {**config, "max_steps": 30}, run_dir=run_dir)

    assert support.largest_difference(run, expected) < 1e-6
    assert support.steps(run, "validation") == [10, 12, 20, 30]
    assert run.exact_resume


def test_a_source_that_lacks_a_variable_is_refused(source, run_dir):
    def momentum(loss):
        optimizer = models.v1.train.MomentumOptimizer(0.1, 0.9)
        return optimizer.minimize(loss, models.v1.train.get_global_step())

    def model_fn(features, labels, mode):
        return models.spec_of(models.logits_of(features), labels, mode, momentum)

    config = {"continue_from": str(source), "max_steps": 9}
    with pytest.raises(eh.UsageError, match=r"lacks these.*Momentum.*warm_start"):
        eh.train(models.trial_of(model_fn), config, run_dir=run_dir)


def test_a_run_that_can_train_no_step_is_refused(source, run_dir):
    config = {"continue_from": str(source)}
    with pytest.raises(eh.UsageError, match=r"no step to train.*step 7, and max_steps is 7"):
        eh.train(models.trial_of(), {**config, "max_steps": 7}, run_dir=run_dir)
    with pytest.raises(eh.UsageError, match="the TrainSpec's max_steps is 5"):
        eh.train(models.trial_of(train_spec={"max_steps": 5}), config, run_dir=run_dir)

    class StopsAtOnce(models.v1.train.SessionRunHook):
        def begin(self):
            contexts[-1].set_stop_requested(True)

    contexts, config = [], {**config, "max_steps": 8}
    with pytest.raises(eh.UsageError, match="before it had trained a step"):
        eh.train(models.trial_of(hooks=[StopsAtOnce()], contexts=contexts), config, run_dir=run_dir)
    for _ in range(2):  # The second time, it is finished.
        assert eh.train(models.trial_of(), config, run_dir=run_dir).step == 8
    with pytest.raises(eh.UsageError, match="other weights:\n  continue_from"):
        eh.train(models.trial_of(), {**config, "continue_from": "newer"}, run_dir=run_dir)


def test_check_counts_its_steps_from_the_source(source):
    checked = eh.testing.check_trial(models.trial_of(), {"continue_from": str(source)})
    assert (checked.steps, checked.exact_resume) == (6, True)
