"""Files as people save them give the predictions that the SavedModel gives on clean tf.Examples."""

import csv
import datetime
import gzip
import io
import json
import os
import threading
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from support import command

v1, columns = tf.compat.v1, tf.feature_column

ROWS = [
    {"id": "007", "town": "Zürich", "member": "true", "tags": ["a", "b"], "age": 31.5, "kids": 2},
    {
        "id": "-x1",
        "town": "Bern, BE",
        "member": "false",
        "tags": ["[deleted]"],
        "age": 4,
        "kids": 0,
    },
    {"id": "9", "town": "Oslo", "member": "true", "tags": [], "age": -0.25, "kids": None},
]
SPEC = {
    "town": tf.io.VarLenFeature(tf.string),
    "member": tf.io.FixedLenFeature([1], tf.string),
    "tags": tf.io.VarLenFeature(tf.string),
    "age": tf.io.FixedLenFeature([1], tf.float32),
    "kids": tf.io.FixedLenFeature([1], tf.int64, [7]),
}


def example(row):
    made = tf.train.Example()
    for name, value in row.items():
        feature = made.features.feature[name] if value is not None else None
        if isinstance(value, str | list):
            texts = [value] if isinstance(value, str) else value
            feature.bytes_list.value.extend(each.encode() for each in texts)
        elif feature is not None:
            (feature.float_list if name == "age" else feature.int64_list).value.append(value)
    return made.SerializeToString()


def save(folder, parse=tf.io.parse_example, extra=lambda records: 0.0):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        records = v1.placeholder(tf.string, [None])
        vocabulary = columns.categorical_column_with_vocabulary_list
        categories = [
            vocabulary("town", ["Zürich", "Bern, BE"], num_oov_buckets=9),
            vocabulary("member", ["true", "false"]),
            columns.categorical_column_with_hash_bucket("tags", 1000),
        ]
        inputs = [columns.embedding_column(each, 2) for each in categories]
        inputs += map(columns.numeric_column, ("age", "kids"))
        layer = v1.feature_column.input_layer(parse(records, SPEC), inputs)
        score = tf.reduce_sum(layer, 1) + extra(records)
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        tables = v1.tables_initializer()
        v1.saved_model.simple_save(session, str(folder), {"in": records}, {"score": score}, tables)
        return session.run(score, {records: list(map(example, ROWS))}).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "1"
    return folder, pytest.approx(save(folder), abs=1e-5)


@pytest.fixture
def predict(model, tmp_path, capsys, monkeypatch):
    """Returns the rows that were printed, and what was said."""
    monkeypatch.chdir(tmp_path)

    def run(name, content=None, *flags, status=0, folder=model[0]):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        flags = flags or ["--output=out.jsonl"]
        found, said = command("predict", folder, f"--input={name}", *flags), capsys.readouterr()
        assert found == status, said.err
        written = tmp_path / "out.jsonl"
        lines = written.read_text().splitlines() if written.exists() else []
        return list(map(json.loads, lines)) or said.out, said.err

    return run


def scores(rows):
    return [row["score"] for row in rows]


def as_csv(separator=",", rows=ROWS):
    def cell(value):
        if not isinstance(value, list):
            return value
        return json.dumps(value) if len(value) > 1 else "".join(value)

    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def as_json(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows=ROWS, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def write_records(path, rows=ROWS, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(example(row))


CSV = as_csv()
CLEAN = {
    "a.csv": CSV,
    "a.tsv": as_csv("\t"),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "gzipped.csv": gzip.compress(CSV.encode("utf-16")),
    "big-endian.txt": ("\ufeff" + as_csv("|")).encode("utf-16-be"),
    "spaced.csv": as_csv("\x1f").replace("Bern, BE", '"Bern, BE"').replace("\x1f", ", "),
    "hint.csv": "sep=:\r\n" + as_csv(":"),
    "case.csv": CSV.replace("town,member", " TOWN ,Member"),
    "trailing.csv": CSV.replace("\n", ",,\n").replace(",,\n", "\n", 1),
    "a.jsonl": as_json(),
    "a.jsonl.gz": gzip.compress(as_json().encode()),
    "case.jsonl": as_json().replace('"kids"', '"Kids"', 1).replace('"town"', '"TOWN"'),
    "types.jsonl": as_json()
    .replace('"id": "9"', '"id": [{}]')
    .replace('["[deleted]"]', '"[deleted]"'),
    "flag.jsonl": as_json().replace('"kids": 0', '"kids": false'),
    "a.parquet": as_parquet(row_group_size=2),
    "part-0": as_parquet(),
    "a.parquet.gz": gzip.compress(as_parquet()),
}


@pytest.mark.parametrize("name", CLEAN)
def test_it_reads_like_the_clean_file(name, predict, model):
    rows, said = predict(name, CLEAN[name])
    assert (scores(rows), said) == (model[1], "Wrote 3 rows to out.jsonl.\n")


NOTED = {
    "title.csv": ("Members, by town\n,,,\n\n" + as_csv(";"), "is on line 4"),
    "spreadsheet.csv": (CSV + ",,,,,\n" * 2, "only separators from line 5 on"),
}


@pytest.mark.parametrize("name", NOTED)
def test_it_reads_like_the_clean_file_and_says_so(name, predict, model):
    rows, said = predict(name, NOTED[name][0])
    assert scores(rows) == model[1] and NOTED[name][1] in said


WARNED = {
    "all.csv": (
        CSV.replace("true", "yes").replace("false", "no"),
        "No value in the column 'member' is in the model's vocabulary",
    ),
    "case.csv": (CSV.replace("Zürich", "ZÜRICH"), "column 'town', 'Z\\xdcRICH' misses"),
    "hashed.csv": (CSV.replace("[deleted]", "TRUE"), "column 'tags', 'TRUE' is a spreadsheet's"),
    "a.parquet": (as_parquet([{**r, "town": " Zürich"} for r in ROWS]), "column 'town', ' Z"),
    "accent.jsonl": (
        unicodedata.normalize("NFD", as_json()),
        "column 'town', 'Zu\\u0308rich' misses",
    ),
}


@pytest.mark.parametrize("name", WARNED)
def test_what_is_ambiguous_reaches_the_model_with_a_warning(name, predict, model):
    rows, said = predict(name, WARNED[name][0])
    assert scores(rows) != model[1] and WARNED[name][1] in said


REFUSED = {
    "truth.csv": (CSV.replace("false", "FALSE"), "line 3, column 'member': 'FALSE' misses"),
    "accent.csv": (unicodedata.normalize("NFD", CSV), "line 2, column 'town'"),
    "space.csv": (CSV.replace(",Zürich,", ", Zürich ,"), "line 2, column 'town'"),
    "empty.csv": (CSV.replace("\n9", "\n,,,,,\n9"), "line 4: all its cells are empty"),
    "comma.csv": (as_csv(";").replace("31.5", "31,5"), "line 2, column 'age'", "decimal comma"),
    "bare.csv": (CSV.replace("31.5", "31,5"), "line 2: it has 7 cells", "decimal comma"),
    "hex.csv": (CSV.replace("31.5,2", "31.5,0x2"), "line 2, column 'kids'"),
    "list.csv": (CSV.replace("[deleted]", "['a']"), "line 3", "not a valid JSON list"),
    "twice.csv": (CSV + CSV, "line 5: it repeats the header"),
    "both.csv": (CSV.replace("id,town", "Town,TOWN"), "both 'Town' and 'TOWN'"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "damaged gzip"),
    "a.xlsx": (b"PK\x03\x04" + bytes(30), "spreadsheet"),
    "float.jsonl": (as_json().replace('"age": 4', '"age": true'), "line 2, column 'age': true"),
    "time.parquet": (as_parquet([{**ROWS[0], "age": datetime.date.min}]), "date32[day] is not"),
    "cut.parquet": (as_parquet()[:-9], "can't be read as Parquet"),
    "text.parquet": (CSV, "can't be read as Parquet"),
    "null.parquet": (as_parquet([ROWS[0], {**ROWS[1], "age": None}]), "row 2, column 'age'"),
    "text.tfrecord": (CSV, "no TFRecord file"),
    "no-*.csv": (None, "No file matches"),
    ".": (None, "is a folder"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_names_the_cause(name, predict):
    content, *causes = REFUSED[name]
    rows, said = predict(name, content, status=2)
    assert not rows and all(cause in said for cause in causes), said


@pytest.mark.parametrize(("name", "compression"), [("a.tfrecord", ""), ("part-0", "GZIP")])
def test_tfrecords(name, compression, predict, model):
    write_records(name, compression=compression)
    rows, _ = predict(name, None, "--keep=id,tags", "--keep=kids", "--output=out.jsonl")
    assert scores(rows) == model[1]
    kept = ("id", "tags", "kids")
    assert [[row[k] for k in kept] for row in rows] == [[row[k] for k in kept] for row in ROWS]
    write_records(name, [{**row, "member": "yes"} for row in ROWS])
    assert "No value in the column 'member'" in predict(name)[1]


def test_a_glob_is_read_in_the_order_of_its_names(predict, model, tmp_path):
    (tmp_path / "data").mkdir()
    write_records("data/2", ROWS[1:2])
    for name, content in {"1": as_csv(rows=ROWS[:1]), "3": "", "_SUCCESS": "ok"}.items():
        (tmp_path / "data" / name).write_text(content)
    (tmp_path / "data/4").write_bytes(as_parquet(ROWS[2:]))
    assert scores(predict("data/*", folder=model[0].parent)[0]) == model[1]
    assert "is an input" in predict("data/*", None, "--output=data/4", status=2)[1]


def test_a_bucket(predict, model, bucket):
    for number, row in enumerate(ROWS):
        bucket.fs.pipe_file(f"{bucket.url}/day/{number}.parquet", as_parquet([row]))
    bucket.fs.pipe_file(f"{bucket.url}/day/deeper/0.parquet", as_parquet())
    bucket.fs.put(str(model[0]), f"{bucket.url}/model/1", recursive=True)
    output = f"{bucket.url}/out.parquet"
    predict(f"{bucket.url}/day/*.parquet", None, f"--output={output}", folder=f"{bucket.url}/model")
    assert pq.read_table(io.BytesIO(bucket.fs.cat_file(output)))["score"].to_pylist() == model[1]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_a_pipe(name, predict, model, tmp_path):
    os.mkfifo("pipe")
    threading.Thread(
        target=(tmp_path / "pipe").write_bytes, args=[CLEAN[name]], daemon=True
    ).start()
    assert scores(predict("pipe")[0]) == model[1]


def test_kept_columns_keep_their_values_and_types(predict, model):
    more = {"big": 2**63 - 1, "day": datetime.date(2013, 1, 2)}
    source = as_parquet([{**row, **more} for row in ROWS])
    predict("a.parquet", source, "--keep=big,id,day,kids", "--output=b.parquet")
    written, kept = pq.read_table("b.parquet"), ["big", "id", "day", "kids"]
    assert written.drop_columns("score") == pq.read_table("a.parquet").select(kept)
    assert written["score"].to_pylist() == model[1]
    predict("a.parquet", None, "--keep=id,big,day", "--output=b.csv.gz")
    with gzip.open("b.csv.gz", "rt") as file:
        assert list(csv.reader(file))[2][:3] == ["-x1", str(2**63 - 1), "2013-01-02"]

    printed, said = predict("a.tsv", as_csv("\t").replace("-x1", "=A1"), "--keep=id")
    assert [line.split("\t")[0] for line in printed.splitlines()] == ["id", "007", "'=A1", "9"]
    assert "column 'id' has text that a spreadsheet would run" in said
    assert "no column 'di', which --keep" in predict("a.parquet", None, "--keep=di", status=2)[1]
    assert "can't write a .xlsx" in predict("a.parquet", None, "--output=b.xlsx", status=2)[1]


def test_gzipped_records_that_are_cut_at_the_end_of_one(predict, tmp_path):
    write_records("a.tfrecord")
    compressor = zlib.compressobj(wbits=31)
    content = compressor.compress((tmp_path / "a.tfrecord").read_bytes())
    assert "gzip" in predict("a.gz", content + compressor.flush(zlib.Z_SYNC_FLUSH), status=2)[1]


def test_kept_columns_whose_type_varies(predict, tmp_path, monkeypatch):
    monkeypatch.setattr("estimator_harness.serving.writers._ROW_GROUP_ROWS", 1)

    def keep(*ids, status=0):
        for number, each in enumerate(ids):
            table = pa.Table.from_pylist(ROWS[1:2] * len(each)).set_column(0, "id", each)
            pq.write_table(table, f"in-{number}")
        said = predict("in-*", None, "--keep=id", "--output=b.parquet", status=status)[1]
        return said if status else pq.read_table("b.parquet")["id"].to_pylist()

    words, small = [f"w{number}" for number in range(200)], pa.dictionary(pa.int8(), pa.string())
    assert keep(pa.array(words[:100], small), pa.array(words[100:], small)) == words
    assert keep(pa.nulls(1), pa.array(["a"])) == [None, "a"]
    for ids in (
        (pa.array([1], pa.float32()), pa.array([0.1])),
        (pa.array([{"a": 1}]), pa.array([{"a": 1, "b": 2}])),
        (pa.array(["a"]), pa.array([1])),
    ):
        assert "don't fit one" in keep(*ids, status=2)
    predict("a.jsonl", as_json([{**ROWS[0], "id": "a\rb"}]), "--keep=id", "--output=b.csv")
    assert (tmp_path / "b.csv").read_bytes().startswith(b'id,score\n"a\rb",')


def test_records_go_whole_only_to_a_model_that_parses_them(predict, tmp_path):
    def saved(name, function):
        module, spec = tf.Module(), tf.TensorSpec([None], tf.string, "text")
        module.serve = tf.function(lambda text: {"score": function(text)}, [spec])
        tf.saved_model.save(module, str(tmp_path / name), module.serve)
        return tmp_path / name

    write_records("a.tfrecord")
    parsing = saved("parsing", lambda text: tf.io.parse_example(text, SPEC)["kids"])
    assert scores(predict("a.tfrecord", folder=parsing)[0]) == [[2], [0], [7]]
    said = predict("a.tfrecord", folder=saved("plain", tf.strings.length), status=2)[1]
    assert "column 'text': it is missing" in said


def version_1_parser(records, spec):
    found = tf.raw_ops.ParseExample(
        serialized=records,
        names=tf.constant([], tf.string),
        sparse_keys=["town", "tags"],
        dense_keys=["member", "age", "kids"],
        dense_defaults=[tf.constant([], tf.string), tf.constant([]), tf.constant([7], tf.int64)],
        sparse_types=[tf.string] * 2,
        dense_shapes=[[1]] * 3,
    )
    tensors = [*map(tf.SparseTensor, *found[:3]), *found.dense_values]
    return dict(zip(["town", "tags", "member", "age", "kids"], tensors, strict=True))


def ragged_parser(records, spec):
    found = tf.io.parse_example(records, {**spec, "tags": tf.io.RaggedFeature(tf.string)})
    return {**found, "tags": found["tags"].to_sparse()}


@pytest.mark.parametrize(
    "options",
    [
        {"parse": version_1_parser},
        {"parse": ragged_parser},
        {"extra": lambda records: tf.ones(tf.shape(records))},
    ],
    ids=["tf1", "ragged", "reads the records too"],
)
def test_other_ways_to_parse(options, predict, tmp_path):
    expected = save(tmp_path / "other", **options)
    rows, _ = predict("a.csv", CSV, folder=tmp_path / "other")
    assert scores(rows) == pytest.approx(expected, abs=1e-5)


def test_a_keras_saved_model_with_raw_inputs(predict, tmp_path):
    inputs = [tf.keras.Input([1], name="town", dtype="string"), tf.keras.Input([1], name="age")]
    ids = tf.keras.layers.StringLookup(vocabulary=["Zürich", "Oslo"])(inputs[0])
    score = tf.keras.layers.Activation(None, name="score")(tf.cast(ids, "float32") + inputs[1])
    tf.saved_model.save(tf.keras.Model(inputs, score), str(tmp_path / "keras"))
    write_records("a.tfrecord")
    for name, content in (("a.csv", CSV), ("a.tfrecord", None)):
        rows, _ = predict(name, content, folder=tmp_path / "keras")
        assert scores(rows) == [[32.5], [4], [1.75]]
    said = predict("a.csv", REFUSED["accent.csv"][0], folder=tmp_path / "keras", status=2)[1]
    assert "misses the vocabulary" in said


def test_a_header_of_49_000_columns(predict, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 49_000])
        outputs = {"score": tf.argmax(x, 1)}
        v1.saved_model.simple_save(session, str(tmp_path / "wide"), {"x": x}, outputs)
    order = np.random.default_rng(0).permutation(49_000)
    lines = [(f"x[{i}]" for i in order), (str(int(i == 12_345)) for i in order)]
    rows, _ = predict("a.csv", "\n".join(map(",".join, lines)), folder=tmp_path / "wide")
    assert scores(rows) == [12_345]
    _, said = predict("a.csv", "x\n\n1\n", folder=tmp_path / "wide", status=2)
    assert "line 2: in a file of one column" in said
