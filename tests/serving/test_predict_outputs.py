"""Each row gets the outputs that it would get alone, whatever their shapes."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from support import command

from estimator_harness.serving.layouts import analysis
from estimator_harness.serving.signature import Signature

v1 = tf.compat.v1


@pytest.fixture
def predict(tmp_path):
    def run(outputs, rows, batch_size=None, output="b.jsonl", status=0):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [batch_size, 3])
            found = outputs(x)
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, found)
        (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps({'x': x})}\n" for x in rows))
        arguments = f"--input={tmp_path}/a.jsonl", f"--output={tmp_path}/{output}"
        assert command("predict", tmp_path / "model", *arguments) == status
        if status:
            return None
        if output.endswith(".parquet"):
            return pq.read_table(tmp_path / output).to_pylist()
        return list(map(json.loads, (tmp_path / output).read_text().splitlines()))

    return run


def rows_of(count):
    return [[float((7 * i) % 5), i + 10.0, -1.0 - i % 2] for i in range(count)]


def unknown_shape(tensor):
    return v1.placeholder_with_default(tensor, None)


# Each output, and what it is for one row.
PER_ROW = {
    "same": (lambda x: x, lambda row: row),
    "sum": (lambda x: unknown_shape(tf.reduce_sum(x, 1)), sum),
    "squeezed": (lambda x: tf.squeeze(x[:, :1]), lambda row: row[0]),
    "text": (lambda x: tf.as_string(x[:, 1], precision=0), lambda row: str(int(row[1]))),
    "names": (lambda x: tf.constant(["a", "b", "c"]), lambda row: ["a", "b", "c"]),
    "one": (lambda x: unknown_shape(tf.constant([4])), lambda row: [4]),
    "512": (lambda x: unknown_shape(tf.range(512)), lambda row: list(range(512))),
}
MIXED = {
    "mean": (lambda x: tf.reduce_mean(x, 0), lambda row: row),
    "mean of unknown shape": (lambda x: unknown_shape(tf.reduce_mean(x, 0)), lambda row: row),
    "mean of one": (lambda x: unknown_shape(tf.reduce_mean(x[:, :1], 0)), lambda row: row[:1]),
    "total": (tf.reduce_sum, sum),
    "flat": (lambda x: tf.reshape(x, [-1]), lambda row: row),
    "transposed": (lambda x: unknown_shape(tf.transpose(x)), lambda row: [[x] for x in row]),
    "columns": (lambda x: tf.range(tf.shape(unknown_shape(x))[1]), lambda row: [0, 1, 2]),
    "sorted": (lambda x: tf.sort(x[:, 0]), lambda row: row[0]),
    "reversed": (lambda x: x[::-1], lambda row: row),
    "centred": (lambda x: x - tf.reduce_mean(x, 0), lambda row: [0, 0, 0]),
    "unique": (lambda x: tf.unique(x[:, 1]).y, lambda row: [row[1]]),
}


def check(predict, cases, rows, **options):
    found = predict(lambda x: {name: of(x) for name, (of, _) in cases.items()}, rows, **options)
    assert found == [{name: of(row) for name, (_, of) in cases.items()} for row in rows]


@pytest.mark.parametrize(
    ("count", "batch_size"), [(1, None), (3, None), (513, None), (515, None), (2, 1), (7, 3)]
)
def test_an_entry_for_each_row_and_constants(count, batch_size, predict, monkeypatch):
    calls, call = [], Signature.__call__
    monkeypatch.setattr(Signature, "__call__", lambda *both: calls.append(1) or call(*both))
    check(predict, PER_ROW, rows_of(count), batch_size=batch_size)
    assert len(calls) <= 10


@pytest.mark.parametrize("name", MIXED)
def test_three_rows_of_three_values(name, predict):
    check(predict, {**PER_ROW, name: MIXED[name]}, rows_of(3))


@pytest.mark.parametrize("count", [1, 2, 513])
def test_outputs_that_mix_rows(count, predict):
    check(predict, MIXED, rows_of(count))


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_fixed_batch_is_filled_with_the_row(count, predict):
    cases = {name: MIXED[name] for name in ("mean", "sorted", "centred")}
    cases["transposed"] = tf.transpose, lambda row: [[x] * 3 for x in row]
    check(predict, {**PER_ROW, **cases}, rows_of(count), batch_size=3)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_random_output_keeps_its_rows(batch_size, predict):
    rows = rows_of(4)
    found = predict(lambda x: {"y": x + tf.random.uniform(tf.shape(x), 0, 0.1)}, rows, batch_size)
    np.testing.assert_allclose([each["y"] for each in found], rows, atol=0.11)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_model_with_state_sees_each_row_once(batch_size, predict):
    def outputs(x):
        total = v1.get_variable("total", initializer=0.0, use_resource=True)
        return {"total": tf.fill(tf.shape(x)[:1], total.assign_add(x[0, 1]))}

    assert predict(outputs, rows_of(3), batch_size) == [{"total": x} for x in (10, 21, 33)]


def test_a_model_with_state_and_a_fixed_batch_is_refused(predict, capsys):
    def outputs(x):
        return {"y": x + v1.get_variable("n", initializer=0.0, use_resource=True).assign_add(1)}

    predict(outputs, rows_of(3), 2, status=2)
    assert "takes only batches of 2" in capsys.readouterr().err


def test_parquet_takes_outputs_of_every_shape(predict):
    check(predict, {**PER_ROW, **MIXED}, rows_of(3), output="b.parquet")


def test_a_long_input_runs_little_more_than_once(predict, monkeypatch):
    sizes, call = [], Signature.__call__
    monkeypatch.setattr(Signature, "__call__", lambda s, x: sizes.append(len(x)) or call(s, x))
    cases = {name: PER_ROW[name] for name in ("same", "names")}
    check(predict, cases, rows_of(10_000), output="b.parquet")
    assert sum(sizes) < 11_000


def test_a_mean_that_stands_in_for_one_late_value(predict):
    def outputs(x):
        return {"y": tf.where(x[:, 0] < 0, tf.reduce_mean(x[:, 0]), x[:, 0])}

    rows = [[-1.0 if i == 700 else 5.0, 0.0, 0.0] for i in range(1100)]
    assert predict(outputs, rows) == [{"y": row[0]} for row in rows]


def test_integer_ops_that_mix_only_two_late_rows(predict):
    def outputs(x):
        whole = tf.cast(x, tf.int32)
        return {"y": whole[:, 0] * tf.reduce_max(whole[:, 1])}

    rows = [[float(i == 1101), float(i == 1100), 0.0] for i in range(1600)]
    assert predict(outputs, rows) == [{"y": 0}] * 1600


def test_the_check_catches_a_wrong_rule(predict, monkeypatch, capsys):
    monkeypatch.setitem(analysis._RULES, "Cumsum", lambda node: node.inputs[:1])
    rows = rows_of(5)
    assert predict(lambda x: {"y": tf.cumsum(x)}, rows) == [{"y": row} for row in rows]
    assert "another result in its batch" in capsys.readouterr().err
