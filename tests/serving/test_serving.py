import codecs
import csv
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from models import IDS, X, batches, model_fn, raw_receiver, trial_of, v1
from support import command, history, run_process

import estimator_harness as eh


def example_receiver():
    spec = {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "id": tf.io.FixedLenFeature([], tf.int64, 3),
    }
    return tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)()


class Serving(trial_of(serving={"raw": raw_receiver, "example": example_receiver})):
    pass


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = {"max_steps": 20, "checkpoint_every": 10}
    return eh.train(Serving, config, run_dir=tmp_path_factory.mktemp("serving") / "run")


@pytest.fixture(scope="module")
def expected(run):
    return [each["probability"] for each in run.estimator().predict(batches)]


def serve(folder):
    signature = tf.saved_model.load(str(folder)).signatures["serving_default"]
    return signature(x=tf.constant(X), id=tf.constant(IDS))["probability"].numpy()


def test_an_export_loads_without_this_package(run, expected):
    folder = Path(run.exports["raw"])
    assert (folder.parent, folder.name.isdecimal()) == (Path(run.run_dir, "exports/raw"), True)
    program = (
        "import sys, tensorflow as tf\n"
        f"serve = tf.saved_model.load({str(folder)!r}).signatures['serving_default']\n"
        f"out = serve(x=tf.constant({X[:1].tolist()}), id=tf.cast({IDS[:1]}, tf.int64))\n"
        "assert 'estimator_harness' not in sys.modules; print(float(out['probability'][0]))"
    )
    assert float(run_process(sys.executable, "-c", program, env={}).stdout) == pytest.approx(
        expected[0]
    )


def test_export_takes_any_kept_checkpoint(run, tmp_path):
    assert command("export", run.run_dir, f"--output={tmp_path}", "--checkpoint=10") == 0
    (folder,) = (tmp_path / "raw").iterdir()
    earlier = [each["probability"] for each in run.estimator(10).predict(batches)]
    assert serve(folder) == pytest.approx(earlier, abs=1e-6)


def test_exporters(run_dir):
    calls = []

    class Custom(tf.estimator.Exporter):
        name = "custom"

        def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
            step = tf.train.load_variable(checkpoint_path, "global_step")
            calls.append((step, eval_result["global_step"], is_the_final_export))

    def is_worse(best_eval_result, current_eval_result):
        return current_eval_result["loss"] > best_eval_result["loss"]

    exporters = [
        tf.estimator.LatestExporter("latest", raw_receiver),
        tf.estimator.FinalExporter("final", raw_receiver),
        tf.estimator.BestExporter("worst", raw_receiver, compare_fn=is_worse),
        Custom(),
    ]
    run = eh.train(
        trial_of(exporters=exporters), {"max_steps": 20, "validate_every": 5}, run_dir=run_dir
    )
    assert calls == [(5, 5, False), (10, 10, False), (15, 15, False), (20, 20, True)]
    worst = max(history(run, "validation"), key=lambda row: row["metrics"]["loss"])["step"]
    saved = {
        name: tf.train.load_variable(f"{folder}/variables/variables", "global_step")
        for name, folder in run.exports.items()
    }
    assert saved == {"latest": 20, "final": 20, "worst": worst} and worst != 20


def test_a_tpu_estimator_exports(run_dir):
    def make():
        return v1.estimator.tpu.TPUEstimator(
            lambda features, labels, mode, params: model_fn(features, labels, mode),
            config=v1.estimator.tpu.RunConfig(),
            use_tpu=False,
            export_to_tpu=False,
        )

    def data(params):
        return batches()

    run = eh.train(
        trial_of(None, data, data, estimator=make, serving={"raw": raw_receiver}),
        {"max_steps": 2},
        run_dir=run_dir,
    )
    assert serve(run.exports["raw"]).shape == (203,)


def write_csv(path, separator=",", **options):
    with path.open("w", newline="", **options) as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["note", "x[0]", "x[1]", "x[2]", "x[3]", "id"])
        writer.writerows(["a, b\nc", *x, id_] for x, id_ in zip(X, IDS, strict=True))
        file.write("\r\n")
        writer.writerow([""] * 6)


def write_json_lines(path):
    rows = (json.dumps({"x": x.tolist(), "id": int(id_)}) for x, id_ in zip(X, IDS, strict=True))
    path.write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(rows).encode())


@pytest.mark.parametrize("export", ["raw", "example"])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", write_csv),
        ("a.csv", lambda path: write_csv(path, ";", encoding="utf-8-sig")),
        ("a.txt", lambda path: write_csv(path, "\t", encoding="utf-16")),
        ("a.jsonl", write_json_lines),
    ],
)
def test_predict_equals_the_estimator_in_order(
    export, name, write, run, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("estimator_harness.serving.batching.BATCH_ROWS", 5)
    write(tmp_path / name)
    arguments = [f"--input={tmp_path / name}", f"--output={tmp_path}/out.csv", f"--export={export}"]
    assert command("predict", run.run_dir, *arguments) == 0
    found = [
        float(row["probability"])
        for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    ]
    assert found == pytest.approx(expected, abs=1e-6)


GOOD = '"[1,2,3,4]",1\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f'x,id\n{GOOD}\n"[1,2,3,4]",one\n', "line 4, column 'id': 'one' is not a whole"),
        ("a.csv", f'x,id\n{GOOD}"[1,2]",1\n', "line 3, column 'x': it has 2 values"),
        ("a.csv", f'x,id\n{GOOD}"[1,2,3,4]",1.5\n', "line 3, column 'id'"),
        ("a.csv", f'x,id\n{GOOD}"[1,2,3,1e99]",1\n', "line 3, column 'x'"),
        ("a.csv", f"x,id\n{GOOD}1\n", "line 3: it has 1 cells"),
        ("a.csv", f"x,ids\n{GOOD}", "has no column 'id', which the model reads. Is it 'ids'?"),
        ("a.csv", f"x,id,id\n{GOOD}", "appears twice"),
        ("a.csv", f'x,id\n{GOOD * 9}"[1,2,3,4]",99\n{GOOD}', "line 11: the model refuses it"),
        ("a.csv", f"x,id\n{GOOD}\udce9,1\n", "line 3: it is not UTF-8"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"x": [1,2,3,4], "id": 1}\n{"x": ', "line 2: it is not valid JSON"),
        ("a.jsonl", '{"x": [1,2,3,4], "id": null}', "line 1, column 'id': it is empty"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_named_and_the_output_is_kept(name, content, message, run, tmp_path, capsys):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    (tmp_path / "out.csv").write_text("earlier")
    assert (
        command(
            "predict", run.run_dir, f"--input={tmp_path / name}", f"--output={tmp_path}/out.csv"
        )
        == 2
    )
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_predict_runs_in_flat_memory(run, tmp_path):
    peaks = []
    for rows in (20_000, 50_000):
        (tmp_path / "a.csv").write_text("x,id\n" + GOOD * rows)
        tracemalloc.start()
        assert (
            command(
                "predict", run.run_dir, f"--input={tmp_path}/a.csv", f"--output={tmp_path}/b.csv"
            )
            == 0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**19


def test_text_that_looks_like_a_formula_stays_text(run_dir, tmp_path, capsys):
    def receiver():
        inputs = {**raw_receiver().features, "note": v1.placeholder(tf.string, [None])}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    def model(features, labels, mode):
        if "note" in features:
            return tf.estimator.EstimatorSpec(mode, {"note": features["note"]})
        return model_fn(features, labels, mode)

    eh.train(trial_of(model, serving={"echo": receiver}), {"max_steps": 1}, run_dir=run_dir)
    (tmp_path / "a.csv").write_text(f"note,x,id\n=1+1,{GOOD}-2.5,{GOOD}Zoë,{GOOD}")
    assert command("predict", run_dir, f"--input={tmp_path}/a.csv") == 0
    assert capsys.readouterr().out == "note\n'=1+1\n-2.5\nZoë\n"


def test_wide_deep_predicts_with_the_auc_that_it_reports(run_dir, tmp_path):
    from estimator_harness_models.wide_deep.model_def import load_flights
    from sklearn.metrics import roc_auc_score

    run = eh.train("wide_deep", {"max_steps": 500}, run_dir=run_dir)
    flights = load_flights()[1][:5000]
    flights.to_csv(tmp_path / "flights.csv", index=False)
    assert (
        command(
            "predict", run_dir, f"--input={tmp_path}/flights.csv", f"--output={tmp_path}/out.jsonl"
        )
        == 0
    )
    late = [
        json.loads(line)["scores"][1] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    assert run.metrics["auc"] > 0.75
    assert roc_auc_score(flights["late"], np.array(late)) == pytest.approx(
        run.metrics["auc"], abs=0.02
    )
