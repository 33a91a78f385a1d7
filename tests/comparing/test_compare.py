"""`compare` on checkpoints, runs and exports whose differences are known."""

import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from models import batches, dropout_model_fn, raw_receiver, trial_of, v1
from support import command

import estimator_harness as eh
from estimator_harness.comparing import differences
from estimator_harness.storage.saved_weights import weights_in

TABLE = np.arange(60, dtype="float32").reshape(20, 3)


def checkpoint(prefix, values, parts=1):
    with tf.Graph().as_default(), v1.Session() as session:
        for name, value in values.items():
            split = v1.fixed_size_partitioner(parts) if name == "table" and parts > 1 else None
            v1.get_variable(name, initializer=tf.constant(value), partitioner=split)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(prefix), write_meta_graph=False)


@pytest.fixture
def compare(capsys):
    def run(*arguments, status):
        capsys.readouterr()
        assert command("compare", *arguments, "--json") == status
        return json.loads(capsys.readouterr().out)

    return run


def test_the_differences_and_the_verdict(compare, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(differences, "_VALUES_AT_ONCE", 10)
    same = {"tiny": [1e-9, np.nan], "step": 7, "name": "a"}
    moved = TABLE.copy()
    moved[13, 1] += 0.059
    old = checkpoint(tmp_path / "old", {**same, "table": TABLE})
    near = checkpoint(tmp_path / "near", {**same, "table": moved}, parts=3)
    (found,) = compare(old, near, status=1)["variables"]["differences"]
    assert found["relative"] == pytest.approx(1e-3, 1e-3) and "at [13, 1]" in found["detail"]
    assert compare(old, near, "--tolerance=0.002", status=0)["variables"]["compared"] == 4

    far = checkpoint(tmp_path / "far", {"tiny": [2e-9, np.nan], "step": 8, "more": 1, "table": 0.0})
    found = compare(old, far, status=1)["variables"]
    assert [row["name"] for row in found["differences"]] == ["step", "table", "tiny"]
    assert (found["only_old"], found["only_new"]) == (["name"], ["more"])
    assert command("compare", old, far) == 1 and "Only in NEW: more" in capsys.readouterr().out
    assert command("compare", old, tmp_path / "nothing") == 2


def test_a_checkpoint_is_read_in_pieces_as_tensorflow_reads_it_whole(tmp_path):
    random = np.random.default_rng(0)
    # So many long names fill several blocks of the index.
    values = {f"{n}/{'long' * 200}/{n}": random.normal(size=n % 5 + 1) for n in range(400)}
    values |= {"half": np.float16([1, 2]), "flags": [True, False], "large": np.ones(2**25, "f")}
    prefix = str(tmp_path / "model")
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=[*values],
        shape_and_slices=[""] * len(values),
        tensors=[*map(tf.constant, values.values())],
    )
    found = weights_in(prefix)
    for name in values.keys() - {"large"}:
        np.testing.assert_array_equal(found[name].rows(0, len(values[name])), values[name])
    tracemalloc.start()
    assert not differences.of_variables(found, found).differences
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values["large"].nbytes


def test_runs_their_exports_and_their_random_ops(compare, tmp_path):
    trial = trial_of(dropout_model_fn, batches, serving={"rows": raw_receiver})
    old, new = (
        eh.train(trial, {"max_steps": 3, "seed": seed}, run_dir=tmp_path / str(seed))
        for seed in (0, 1)
    )
    (tmp_path / "rows.jsonl").write_text('{"x": [0, 0, 0, 0], "id": 1}\n' * 2)
    rows = f"--input={tmp_path / 'rows.jsonl'}"
    same = compare(old.run_dir, old.exports["rows"], rows, status=0)
    assert same["predictions"]["rows"] == 2 and "out/Adam" in same["variables"]["only_old"]
    other = compare(old.run_dir, new.run_dir, rows, status=1)
    assert "rows.jsonl, line 1" in other["predictions"]["differences"][0]["detail"]
    assert sorted(text.split(" (")[0] for text in other["random"]) == [
        "draws in each step",
        "random initial values",
    ]
    (tmp_path / "rows.jsonl").write_text("")
    assert command("compare", old.run_dir, old.run_dir, rows) == 2
