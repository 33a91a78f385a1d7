"""A run names the cause of a NaN loss, a damaged file and a slow input."""

import time

import numpy as np
import pytest
import tensorflow as tf
from models import IDS, TRAIN, X, Y, batches, logits_of, model_fn, records, spec_of, trial_of, v1
from support import command

import estimator_harness as eh


def nan_message(trial, run_dir, step):
    with pytest.raises(eh.RunError, match=f"NaN at step {step}") as raised:
        eh.train(trial, {"max_steps": 12}, run_dir=run_dir)
    run = eh.load_run(run_dir)
    assert (run.state, run.step) == ("failed", step)
    return str(raised.value)


class Watcher(v1.train.SessionRunHook):
    def before_run(self, run_context):
        return v1.train.SessionRunArgs(v1.train.get_global_step())


@pytest.mark.parametrize("hooks", [[], [Watcher()]], ids=["alone", "with a hook"])
def test_a_nan_in_a_feature_is_named_and_its_batch_is_saved(hooks, run_dir):
    spoilt = X.copy()
    spoilt[16 * 4 + 3, 2] = np.nan

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(({"x": spoilt, "id": IDS}, Y)).batch(16)

    message = nan_message(trial_of(model_fn, input_fn, hooks=hooks), run_dir, 5)
    assert "'features/x' is NaN at [3, 2]" in message
    with np.load(run_dir / "nan_batch.npz") as batch:
        np.testing.assert_array_equal(batch["features/x"], spoilt[64:80])
        np.testing.assert_array_equal(batch["labels"], Y[64:80])


def test_the_first_op_that_is_not_finite_is_named(run_dir):
    def rooted(features, labels, mode):
        logits = logits_of(features, 0.3 if mode == TRAIN else 0)
        masked = tf.nn.softmax([0.0, -np.inf])[0]  # A harmless infinity.
        root = tf.sqrt(features["x"][:, 0] + 9 + 0 * logits, name="root")
        return spec_of(logits * masked * root, labels, mode)

    def input_fn():
        far_out = batches().map(lambda row, y: ({**row, "x": row["x"] - 99}, y))
        return batches().take(2).concatenate(far_out)

    message = nan_message(trial_of(rooted, input_fn), run_dir, 3)
    assert "the Sqrt op 'root'" in message and "test_causes.py" in message


@pytest.mark.parametrize("damage", ["a flipped byte", "no Example"])
def test_a_damaged_record_names_its_file(damage, tmp_path, run_dir):
    record = tf.train.Example()
    record.features.feature["n"].int64_list.value.append(1)
    for number in range(3):
        with tf.io.TFRecordWriter(str(tmp_path / f"part-{number}")) as writer:
            for place in range(40):
                is_junk = (damage, number, place) == ("no Example", 1, 20)
                writer.write(b"\xff" * record.ByteSize() if is_junk else record.SerializeToString())
    if damage == "a flipped byte":
        data = bytearray((tmp_path / "part-1").read_bytes())
        data[20 * (record.ByteSize() + 16) + 14] ^= 1
        (tmp_path / "part-1").write_bytes(data)

    def input_fn():
        files = tf.data.Dataset.list_files(str(tmp_path / "part-*"))
        spec = {"n": tf.io.FixedLenFeature([], tf.int64)}
        parsed = files.interleave(tf.data.TFRecordDataset, 3).map(
            lambda text: tf.io.parse_single_example(text, spec)["n"]
        )
        rows = tf.data.Dataset.zip((parsed, records()))
        return rows.map(lambda n, row: ({**row[0], "id": n}, row[1])).batch(16)

    with pytest.raises(Exception, match=r"damage is in \S+part-1, at record 21"):
        eh.train(trial_of(model_fn, input_fn), {"max_steps": 7}, run_dir=run_dir)


def test_the_wait_for_input_is_counted(run_dir, capsys):
    def slowly():
        for batch in range(5):
            time.sleep(0.1 * bool(batch))
            yield {"x": X[:16], "id": IDS[:16]}, Y[:16]

    def input_fn():
        return tf.data.Dataset.from_generator(slowly, output_signature=batches().element_spec)

    seconds = eh.train(trial_of(model_fn, input_fn), {"max_steps": 5}, run_dir=run_dir).seconds
    assert 0 < seconds["input"] <= seconds["steps"]
    assert command("status", run_dir) == command("report", run_dir) == 0
    assert f"({seconds['input']:.1f} s of it waiting for input)" in capsys.readouterr().out
    assert "waiting for input" in (run_dir / "report.html").read_text()
