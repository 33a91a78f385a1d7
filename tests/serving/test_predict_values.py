"""Every row of the input reaches the model, and every value reaches the output, unchanged."""

import base64
import csv
import datetime
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from support import command

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`sum` has optional features, and one that it ignores. `echo` returns its text."""
    folder = tmp_path_factory.mktemp("models")
    with tf.Graph().as_default(), v1.Session() as session:
        strings = v1.placeholder(tf.string, [None])
        spec = {name: tf.io.FixedLenFeature([], tf.float32, 0.0) for name in ("x", "size", "label")}
        features = tf.io.parse_example(strings, spec)
        for name, key, outputs in (
            ("sum", "examples", {"y": features["x"] + features["size"]}),
            ("echo", "text", {"y": tf.identity(strings)}),
            ("binary", "text", {"y_bytes": tf.identity(strings)}),
        ):
            v1.saved_model.simple_save(session, str(folder / name), {key: strings}, outputs)
    return folder


@pytest.fixture
def predict(models, tmp_path, capsys, monkeypatch):
    """Returns the rows that were written, or the refusal."""
    monkeypatch.chdir(tmp_path)

    def run(model, name, content=None, *flags, output="out.jsonl"):
        if content is not None:
            (tmp_path / name).write_text(content)
        status = command("predict", models / model, f"--input={name}", f"--output={output}", *flags)
        said = capsys.readouterr().err
        assert status in (0, 2), said
        if status:
            return said
        if output.endswith(".parquet"):
            return pq.read_table(output).to_pylist()
        with open(output, newline="") as file:
            return list(csv.DictReader(file) if output.endswith(".csv") else map(json.loads, file))

    return run


def ys(*values):
    return [{"y": value} for value in values]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def b64(value):
    return {"b64": base64.b64encode(value).decode()}


def example(**values):
    made = tf.train.Example()
    for name, value in values.items():
        feature = made.features.feature[name]
        if value is not None:
            feature.float_list.value.append(value)
    return made.SerializeToString()


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_row_of_empty_cells_is_a_row(separator, predict):
    content = "x,size,label\n,,\n1,2,\n\n,,\n3,4,\n,,\n".replace(",", separator)
    assert predict("sum", "a.csv", content) == ys(0, 3, 0, 7, 0)
    assert predict("echo", "a.csv", "id,text\n,\n1,a\n".replace(",", separator)) == ys("", "a")


def test_a_feature_that_no_row_has(predict):
    said = predict("sum", "a.jsonl", lines({"x": 1, "sise": 2}))
    assert "No row of a.jsonl has 'size'" in said and "Is it 'sise'?" in said
    assert predict("sum", "a.jsonl", lines({"x": 1}, {"x": 2, "size": None})) == ys(1, 2)

    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        writer.write(example(x=1, sise=2))
    assert "No row of a.tfrecord has 'size'" in predict("sum", "a.tfrecord")
    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        writer.write(example(x=1, size=None))
    assert predict("sum", "a.tfrecord") == ys(1)


def test_one_shard_may_lack_a_feature_but_not_misspell_it(predict, tmp_path):
    (tmp_path / "in-1").write_text(lines({"x": 1, "size": 2}))
    (tmp_path / "in-2").write_text(lines({"x": 5}))
    assert predict("sum", "in-*") == ys(3, 5)
    (tmp_path / "in-2").write_text(lines({"x": 5, "sizes": 1}))
    assert "No row of in-2 has 'size'" in predict("sum", "in-*")


@pytest.mark.parametrize("separator", ["\t", "|"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"I loved it', "fine", "ok"],
        ['"Great" film', '"Great"', 'a 15" screen'],
        ['"I loved it', 'a 15" screen', 'it is 15"'],
    ],
)
def test_quote_marks_are_text_in_a_file_that_quotes_nothing(texts, separator, predict):
    content = "".join(f"{number}{separator}{text}\n" for number, text in enumerate(texts))
    assert predict("echo", "a.tsv", f"id{separator}text\n{content}") == ys(*texts)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_file_that_quotes_its_cells(quoting, predict):
    texts, file = ['"Great"', "two\nlines", "a\ttab", 'a 15" screen', "plain"], io.StringIO()
    writer = csv.writer(file, delimiter="\t", quoting=quoting, lineterminator="\n")
    writer.writerows([("id", "text"), *enumerate(texts)])
    assert predict("echo", "a.tsv", file.getvalue()) == ys(*texts)


@pytest.mark.parametrize("rows", ['1\t"I loved it\n2\tfine\n3\tit is 15"\n', '1\t"Great"\n'])
def test_quote_marks_that_can_be_read_both_ways(rows, predict):
    assert "line 2002: " in predict("echo", "a.tsv", "id\ttext\n" + "0\tok\n" * 2000 + rows)
    assert "part of the text" in predict("echo", "a.tsv", "id\ttext\n" + rows)
    assert len(predict("echo", "a.tsv", '"id"\t"text"\n' + rows)) == 1


def test_bytes_go_in_and_out_as_base64(predict):
    values = [b"\xff\x00", b"text", b"\\xff"]
    written = ys(b64(values[0]), "text", "\\xff")
    assert predict("echo", "a.jsonl", lines(*({"text": b64(x)} for x in values))) == written
    assert predict("echo", "a.jsonl", output="b.parquet") == ys(*values)
    assert predict("binary", "a.jsonl") == [{"y_bytes": b64(value)} for value in values]
    predict("echo", "a.jsonl", None, "--keep=text", output="b.csv")
    assert predict("echo", "b.csv") == written
    pq.write_table(pa.table({"text": values}), "a.parquet")
    assert predict("echo", "a.parquet", None, "--keep=text")[0]["text"] == b64(values[0])


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"b64": "a*b="}, "is not base64"),
        ({"b64": 7}, "is not base64"),
        ({"b64": "YQ==", "more": 1}, "is not text"),
        ("\ud800", "is not Unicode text"),
    ],
    ids=range(4),
)
def test_bad_bytes(value, problem, predict):
    said = predict("echo", "a.jsonl", lines({"text": "a"}, {"text": value}))
    assert "line 2, column 'text'" in said and problem in said


def test_serialized_examples_in_a_column(predict):
    records = [example(x=1, size=2), example(x=5)]
    assert predict("sum", "a.jsonl", lines(*({"examples": b64(x)} for x in records))) == ys(3, 5)
    pq.write_table(pa.table({"examples": records}), "a.parquet")
    assert predict("sum", "a.parquet") == ys(3, 5)


def test_an_output_that_cannot_run_in_a_spreadsheet_is_unchanged(predict):
    texts = ["+", "-LRB-", "@home"]
    assert predict("echo", "a.jsonl", lines(*({"text": x} for x in texts)), output="b.csv") == ys(
        *texts
    )


def test_int96_timestamps_are_kept_exactly(predict):
    def keep(**kept):
        table = pa.table({"text": ["a"], **kept})
        pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
        return predict("echo", "a.parquet", None, f"--keep={','.join(kept)}")

    far = [datetime.datetime(9999, 12, 31)]
    exact = pa.array(np.array(["2020-01-02T03:04:05.123456789"], "datetime64[ns]"))
    assert keep(day=far)[0]["day"] == "9999-12-31 00:00:00.000000"
    assert predict("echo", "a.parquet", None, "--keep=day", output="b.parquet")[0]["day"] == far[0]
    assert keep(days=[far])[0]["days"] == ["9999-12-31 00:00:00"]
    assert keep(time=exact)[0]["time"] == "2020-01-02 03:04:05.123456789"
    assert "No type holds both" in keep(days=[far], time=exact)
