"""A run's length in further steps and in passes, and what it says of its source and its files."""

import pytest
import tensorflow as tf
from models import AtStep, adam, batches, logits_of, model_fn, records, spec_of, trial_of, v1
from support import command, interrupt_self, largest_difference

import estimator_harness as eh

PASS = 13  # Batches.


def test_epochs_are_passes_and_resume_exactly(tmp_path, run_dir):
    stopping = trial_of(hooks=[AtStep(17, lambda _: interrupt_self())], train_spec={"max_steps": 3})
    with pytest.raises(KeyboardInterrupt):
        eh.train(stopping, {"epochs": 2}, run_dir=run_dir)
    with pytest.raises(eh.UsageError, match=r"not completed.*continue_from=(\S+)") as raised:
        eh.train(trial_of(), {"continue_from": str(run_dir), "steps": 1}, run_dir=tmp_path / "a")
    named = str(raised.value).rpartition("=")[2].removesuffix(".")
    onward = eh.train(trial_of(), {"continue_from": named, "steps": 1}, run_dir=tmp_path / "a")
    assert onward.step == 18

    run = eh.train(stopping, {"epochs": 2}, run_dir=run_dir)
    straight = eh.train(trial_of(), {"max_steps": 2 * PASS}, run_dir=tmp_path / "straight")
    assert (run.step, run.passes, straight.passes) == (2 * PASS, 2, 2)
    assert largest_difference(run, straight) == 0


@pytest.mark.parametrize("config", [{}, {"accumulate_steps": 2, "auto_wrap": True}])
def test_the_step_that_finds_the_input_at_its_end_changes_nothing(config, tmp_path):
    def counting(features, labels, mode):
        seen = v1.get_variable("seen", initializer=0.0, trainable=False)
        large = v1.get_variable("large", [2**20 + 1])
        logits = logits_of(features) + tf.gather(large, features["id"])
        return spec_of(logits, labels, mode, lambda loss: tf.group(adam(loss), seen.assign_add(1)))

    rows = 32 * config.get("accumulate_steps", 1)
    trial = trial_of(counting, lambda: records(rows).batch(16))
    ended, stopped = (
        eh.train(trial, {key: count, **config}, run_dir=tmp_path / key)
        for key, count in (("epochs", 1), ("steps", 2))
    )
    assert largest_difference(ended, stopped) == 0


def test_epochs_need_an_input_that_ends(run_dir):
    with pytest.raises(eh.UsageError, match="repeats for ever"):
        eh.train(trial_of(model_fn, lambda: batches().repeat()), {"epochs": 1}, run_dir=run_dir)
    with pytest.raises(eh.UsageError, match="'steps' and 'epochs' are both set"):
        eh.train(trial_of(), {"epochs": 1, "steps": 1}, run_dir=run_dir)


def test_steps_count_from_the_source_also_after_a_resume(tmp_path, run_dir):
    source = eh.train(trial_of(), {"steps": 4}, run_dir=tmp_path / "source").run_dir
    for steps in (3, 5):
        run = eh.train(trial_of(), {"continue_from": source, "steps": steps}, run_dir=run_dir)
        assert (run.step, run.passes) == (4 + steps, round(steps / PASS, 2))


def test_a_short_file_is_counted_and_its_change_is_noticed(tmp_path, run_dir, capsys):
    day = tmp_path / "day.txt"
    day.write_text("a\n" * 32)

    def lines():
        pairs = tf.data.Dataset.zip((tf.data.TextLineDataset(str(day)), records()))
        return pairs.map(lambda _, record: record).batch(16)

    def train():
        capsys.readouterr()
        eh.train(trial_of(model_fn, lines), {"max_steps": 7}, run_dir=run_dir)
        return capsys.readouterr().err

    train()
    assert command("status", run_dir) == 0
    assert "after 3.5 passes over the input" in capsys.readouterr().out
    day.write_text("a\n" * 32)
    assert "has changed" not in train()
    day.write_text("b\n" * 32)
    assert f"{day} has changed" in train()
