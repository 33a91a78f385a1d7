"""`evaluate --input` against scikit-learn. The models here return a column of their input."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import TESTS, command

from estimator_harness.scoring.histogram import Histogram

v1 = tf.compat.v1
_random = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": _random.normal(size=3000).astype("float32").round(2)})
ROWS["late"] = ROWS["x"] + _random.normal(size=3000) > 0.5
ROWS["kind"] = np.digitize(ROWS["x"] + _random.normal(size=3000), [-0.5, 0.5])
ROWS["word"] = np.array(["low", "mid", "high"])[ROWS["kind"]]
ROWS["delay"] = 3 * ROWS["x"] + 5 + _random.normal(size=3000)
ROWS["weight"] = _random.uniform(0, 2, 3000)
ROWS["town"] = _random.choice(["Oslo", "Zürich", "", "<b>"], 3000, p=[0.5, 0.3, 0.19, 0.01])


def three_classes(x):
    return tf.nn.softmax(x[:, None] * [-1.0, 0.0, 1.0])


def two_classes(x, words):
    scores = tf.sigmoid(x[:, None] * [-1.0, 1.0])
    return {"scores": scores, "classes": tf.tile([words], [tf.size(x), 1])}


OUTPUTS = {
    "binary": lambda x: {"logistic": tf.sigmoid(x), "logits": x},
    "reversed": lambda x: {"logistic": tf.sigmoid(-x)},
    "classes": lambda x: {"probabilities": three_classes(x)},
    "words": lambda x: {
        "scores": three_classes(x),
        "classes": tf.tile([["low", "mid", "high"]], [tf.size(x), 1]),
    },
    "ids": lambda x: {
        "class_ids": tf.argmax(three_classes(x), 1),
        "all_classes": tf.tile([["low", "mid", "high"]], [tf.size(x), 1]),
    },
    "no_yes": lambda x: two_classes(x, ["False", "True"]),
    "yes_no": lambda x: two_classes(-x, ["True", "False"]),
    "regression": lambda x: {"predictions": 3 * x[:, None] + 4},
    "broken": lambda x: {"predictions": tf.math.log(x)},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    for name, outputs in OUTPUTS.items():
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None])
            v1.saved_model.simple_save(session, str(folder / name), {"x": x}, outputs(x))
    ROWS.to_csv(folder / "rows.csv", index=False)
    ROWS.to_parquet(folder / "rows.parquet")
    ROWS.to_json(folder / "rows.jsonl", orient="records", lines=True)
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for row in ROWS.itertuples():
            features = {
                "x": {"float_list": {"value": [row.x]}},
                "late": {"int64_list": {"value": [int(row.late)]}},
                "weight": {"float_list": {"value": [row.weight]}},
                "town": {"bytes_list": {"value": [row.town.encode()]}},
            }
            features = {name: tf.train.Feature(**value) for name, value in features.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return folder


@pytest.fixture
def evaluate(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(model, *flags, status=0, rows="rows.csv"):
        assert command("evaluate", model, f"--input={rows}", "--json", *flags) == status
        out, error = capsys.readouterr()
        return json.loads(out) if out else error

    return run


def binary_metrics(rows):
    y, p, weights = rows["late"], tf.sigmoid(rows["x"]).numpy(), {"sample_weight": rows["weight"]}
    return {
        "rows": len(rows),
        "auc": metrics.roc_auc_score(y, p, **weights),
        "log_loss": metrics.log_loss(y, p, **weights),
        "accuracy": metrics.accuracy_score(y, p > 0.5, **weights),
        "calibration": (p @ rows["weight"]) / (y @ rows["weight"]),
        "mse": metrics.brier_score_loss(y, p, **weights),
        "mae": metrics.mean_absolute_error(y, p, **weights),
    }


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "tfrecord"])
def test_binary_overall_and_by_slice(kind, evaluate):
    flags = ["--label=late", "--weight=weight", "--slice_by=town"]
    flags += ["--prediction=logits"] * (kind == "parquet")
    found = evaluate("binary", *flags, rows=f"rows.{kind}")
    assert found["metrics"] == pytest.approx(binary_metrics(ROWS), abs=1e-4)
    assert len(found["slices"]) == 4
    for town, rows in ROWS.groupby("town"):
        expected = {**binary_metrics(rows), "too_small": town == "<b>"}
        assert found["slices"][f"town={town}"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("model", "label"), [("classes", "kind"), ("words", "word")])
def test_several_classes(model, label, evaluate):
    found, p = evaluate(model, f"--label={label}")["metrics"], three_classes(ROWS["x"].to_numpy())
    assert found["log_loss"] == pytest.approx(metrics.log_loss(ROWS["kind"], p), abs=1e-4)
    assert found["accuracy"] == metrics.accuracy_score(ROWS["kind"], np.argmax(p, 1))
    by_id = evaluate("ids", "--label=word", "--prediction=class_ids")["metrics"]
    assert by_id["accuracy"] == found["accuracy"]


def test_regression(evaluate):
    y, p = ROWS["delay"], 3 * ROWS["x"] + 4
    assert evaluate("regression", "--label=delay")["metrics"] == pytest.approx(
        {
            "rows": 3000,
            "calibration": p.mean() / y.mean(),
            "mse": metrics.mean_squared_error(y, p),
            "mae": metrics.mean_absolute_error(y, p),
        }
    )


def test_a_managed_model_dir_stands_for_its_export(evaluate, folder, tmp_path):
    model_dir = shutil.copytree(TESTS / "released/script-1", tmp_path / "copy")
    model_dir = next(model_dir.rglob("run.json")).parent.parent
    shutil.rmtree(next(model_dir.rglob("saved_model.pb")).parent.parent)
    assert "Once it has exported" in evaluate(model_dir, "--label=late", status=2)
    shutil.copytree(folder / "binary", model_dir / "export/best/1700000000")
    assert evaluate(model_dir, "--label=late") == evaluate("binary", "--label=late")


def test_the_conditions_give_the_exit_status(evaluate):
    flags = ["--label=late", "--slice_by=town", "--require=auc>=baseline-0.01", "--require=mse<1"]
    assert evaluate("binary", "--baseline=reversed", *flags)["failed"] == []
    failed = evaluate("reversed", "--baseline=binary", *flags, status=1)["failed"]
    assert [row["slice"] for row in failed] == [None, "town=", "town=Oslo", "town=Zürich"]
    assert failed[0]["limit"] == pytest.approx(1 - failed[0]["value"] - 0.01)
    assert "line 3: broken predicts NaN" in evaluate("broken", "--label=delay", status=1)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("binary", ["--label=lat"], "Is it 'late'?"),
        ("binary", ["--label=kind"], "it is '2', and must be 0 or 1"),
        ("words", ["--label=town"], "one of the model's classes: 'low', 'mid', 'high'"),
        ("binary", ["--label=late", "--weight=x"], "a weight of at least 0"),
        ("binary", ["--label=late", "--slice_by=delay"], "over 1,000 slices"),
        ("binary", ["--label=late", "--require=auc"], "Put it in quotes"),
        ("binary", ["--label=late", "--require=auc>baseline"], "needs --baseline"),
        ("regression", ["--label=delay", "--require=auc>0.5"], "which has no auc"),
        ("no_yes", ["--label=late", "--baseline=yes_no"], "the same label_vocabulary"),
        ("binary", ["--label=late", "--output=rows.csv"], "input"),
    ],
)
def test_mistakes(model, flags, cause, evaluate):
    assert cause in evaluate(model, *flags, status=2)


@pytest.mark.parametrize(
    ("label", "found"), [("", "is empty"), ("nan", "is 'nan'"), ("ja", "'ja'")]
)
def test_a_bad_label_is_an_error_with_its_line(label, found, evaluate, tmp_path):
    (tmp_path / "bad.csv").write_text(f"x,late\n1,TRUE\n\n2,0\n3,{label}\n")
    error = evaluate("binary", "--label=late", rows=tmp_path / "bad.csv", status=2)
    assert "bad.csv, line 5, column 'late'" in error and found in error


@given(
    st.lists(st.tuples(st.floats(-2, 2, width=32), st.booleans()), max_size=30), st.integers(1, 9)
)
def test_the_auc_of_any_pieces_is_scikit_learns(rows, size):
    predictions, labels = np.array([*rows, (0.0, False), (-0.0, True)]).T
    histogram = Histogram()
    for start in range(0, len(labels), size):
        own = slice(start, start + size)
        histogram.add(predictions[own], labels[own], np.ones(len(labels[own])))
    assert histogram.auc() == pytest.approx(metrics.roc_auc_score(labels, predictions))


@pytest.mark.parametrize(("centre", "spread"), [(0, 3), (-9, 0.01), (9, 0.5)])
def test_the_auc_of_more_values_than_bins(centre, spread):
    signal = np.random.default_rng(1).normal(size=300_000)
    labels = (signal + np.random.default_rng(2).normal(size=len(signal)) > 0).astype(float)
    predictions, histogram = tf.sigmoid(np.float32(centre + spread * signal)).numpy(), Histogram()
    histogram.add(predictions, labels, np.ones(len(labels)))
    assert histogram.auc() == pytest.approx(metrics.roc_auc_score(labels, predictions), abs=1e-5)
