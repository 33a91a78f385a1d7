"""A call is replayed or continued only if it is the same call. Any other is new work."""

import pytest

import estimator_harness as eh

LINES = "input_fn = lambda: tf.data.TextLineDataset({}).map(tf.strings.to_number)"
GENERATED = "input_fn = lambda: tf.data.Dataset.from_generator(lambda: {}, tf.int32, [])"


FED = """
data = [day] * 4

class Feed(v1.train.SessionRunHook):
    def after_create_session(self, session, coord):
        session.run(v1.get_collection("start"), {"numbers:0": data})

def input_fn():
    numbers = tf.data.Dataset.from_tensor_slices(v1.placeholder(tf.int32, [None], "numbers"))
    iterator = v1.data.make_initializable_iterator(numbers)
    v1.add_to_collection("start", iterator.initializer)
    return iterator.get_next()

estimator().train(input_fn, hooks=[Feed()]); die(); show(counts())
"""
# Each start writes other bytes: the time in gzip's header, or the features in another order.
GZIPPED = """
import gzip, time
with gzip.GzipFile("rows.gz", "w", mtime=time.time_ns() % 2**31) as file:
    file.write(b"%d\\n" % day * 4)
input_fn = lambda: tf.data.TextLineDataset("rows.gz", "GZIP").map(tf.strings.to_number)"""
RECORDS = """
feature = tf.train.Feature(int64_list={"value": [day]})
parts = [tf.train.Example(features={"feature": {n: feature}}).SerializeToString() for n in "xy"]
with tf.io.TFRecordWriter("rows.tfrecord") as writer:
    for _ in range(4):
        writer.write(b"".join(parts[:: -1 if os.environ.get("KILL") else 1]))
parse = lambda row: tf.io.parse_single_example(row, {"x": tf.io.FixedLenFeature([], tf.int64)})["x"]
input_fn = lambda: tf.data.TFRecordDataset("rows.tfrecord").map(parse)"""


def written(name):
    return f"name = {name}; open(name, 'w').write(f'{{day}}\\n' * 4); "


# Each gives four times the number of the day.
INPUTS = {
    "a constant": "input_fn = lambda: rows(day)",
    "a rewritten file": written("'rows.txt'") + LINES.format("name"),
    "a temporary file": written("tempfile.mkdtemp(dir='.') + '/rows'") + LINES.format("name"),
    "a pattern": written("'part-0'") + LINES.format("tf.data.Dataset.list_files('part*')"),
    "a generator's data": "data = [day] * 4; " + GENERATED.format("data"),
    "a generator's file": written("'rows.txt'") + GENERATED.format("map(int, open(name))"),
    "a gzip file": GZIPPED,
    "TFRecords": RECORDS,
    "a list of files": written("'rows.txt'")
    + "open('list.txt', 'w').write(name); "
    + LINES.format("tf.data.TextLineDataset('list.txt')"),
    "a queue": "input_fn = v1.estimator.inputs.numpy_input_fn(np.full(4, day), None, 1, 1, False)",
}
QUICK = ("a gzip file", "TFRecords", "a generator's data", "a generator's file")
TRAIN = "\nestimator().train(input_fn, hooks=[Die()]); die(); show(counts())"


@pytest.mark.parametrize(
    "name",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in INPUTS],
)
@pytest.mark.parametrize(("where", "first_day"), [("here", 4), ("step 3", 2)])
def test_other_data_is_trained_on_and_the_same_is_not(name, where, first_day, job_of):
    for day, expected in ((1, [0, 4, 0]), (2, [0, first_day, 4])):
        job = job_of(INPUTS[name] + TRAIN, f"day-{day}")
        job.kill(where)
        assert job.run(DAY=day) == [[expected]]
        assert len(job.last.warnings) == day - 1 or name == "a queue"


def test_what_a_hook_feeds_counts(job_of):
    job = job_of(FED)
    job.kill(), job.kill()
    assert job.run(DAY=2) == [[[0, 4, 4]]]


def test_a_new_file_in_a_folder_that_a_generator_lists_counts(job_of):
    job = job_of(GENERATED.format("map(int, open(max(glob.glob('days/*.txt'))))") + TRAIN)
    (job.folder / "days").mkdir()
    (job.folder / "days/1.txt").write_text("1\n" * 4)
    job.kill()
    (job.folder / "days/2.txt").write_text("2\n" * 4)
    assert job.run() == [[[0, 4, 4]]]


@pytest.mark.parametrize("failure", ["raise OSError", "sys.exit(1)"])
def test_tuesdays_file_is_trained_on_where_mondays_was_moved_away(failure, job_of):
    job = job_of(f"""
        {LINES.format("'inbox.txt'")}
        estimator().train(input_fn)
        shutil.move("inbox.txt", f"done-{{day}}.txt")
        if os.environ.get("FAIL"):
            {failure}
        show(counts())
    """)
    (job.folder / "inbox.txt").write_text("1\n" * 4)
    assert [job.start(FAIL=1).status for _ in range(2)] == [1, 1]
    (job.folder / "inbox.txt").write_text("2\n" * 4)
    assert job.run(DAY=2) == [[[0, 4, 4]]]
    assert [(job.folder / f"done-{day}.txt").read_text()[0] for day in (1, 2)] == ["1", "2"]


def test_a_canned_estimators_vocabulary_counts(job_of):
    job = job_of("""
        column = tf.feature_column.categorical_column_with_vocabulary_file("word", "vocab.txt")
        model = v1.estimator.LinearRegressor([column], out)
        model.train(lambda: tf.data.Dataset.from_tensors(({"word": ["x"]}, [1.0])))
        show(model.get_variable_value("global_step"))
        die()
    """)
    (job.folder / "vocab.txt").write_text("x\ny\n")
    assert job.kill() == job.kill() == [[1]]
    (job.folder / "vocab.txt").write_text("y\nx\n")
    assert job.run() == [[2]]


def test_a_corrected_receiver_function_exports_again_without_training(job_of):
    body = """
        def receive():
            inputs = {"wrong": v1.placeholder(tf.int32, [None])}
            return tf.estimator.export.ServingInputReceiver(inputs, inputs)

        path = estimator().train(rows).export_saved_model("exports", receive)
        die()
        signature = tf.saved_model.load(path).signatures["serving_default"]
        show(list(signature.structured_input_signature[1]), counts())
    """
    job = job_of(body)
    job.kill()
    job.write(body.replace("wrong", "right"))
    assert job.run() == [[["right"], [4, 0, 0]]]


def test_other_params_are_new_work(job_of):
    job = job_of("estimator(weight=day).train(rows); die(); show(counts())")
    job.kill()
    assert job.run(DAY=2) == [[[12, 0, 0]]]
    assert "with other params" in job.last.said


def test_a_limit_that_was_computed_from_rewound_files_is_computed_again(job_of):
    job = job_of("""
        model = estimator()
        step = model.get_variable_value("global_step") if model.latest_checkpoint() else 0
        model.train(lambda: rows(day).repeat(), max_steps=step + 4)
        die()
        show(step, counts())
    """)
    job.kill()
    assert job.run(DAY=2) == [[4, [0, 4, 4]]]


def test_an_input_fn_with_state_is_not_called_twice_for_new_work(job_of):
    job = job_of("""
        numbers = iter([0, day, 0])
        for _ in range(2):
            estimator().train(lambda: rows(next(numbers)), hooks=[Die()])
        show(counts())
    """)
    job.kill("step 7")
    assert job.run(DAY=2) == [[[4, 2, 4]]]


def test_an_evaluation_of_other_data_is_not_served_from_the_journal(job_of):
    job = job_of("""
        model = estimator().train(rows)
        data = np.zeros(day)
        show(model.evaluate(lambda: tf.data.Dataset.from_tensor_slices(data))["global_step"])
        die()
    """)
    job.kill()
    assert job.run(DAY=2) == [[4]]
    assert "calls evaluate() with another input pipeline" in job.last.said


def test_an_edited_module_and_another_tensorflow_are_noticed(job_of):
    job = job_of("import helper\nestimator().train(rows); die()")
    (job.folder / "helper.py").write_text("RATE = 1")
    job.kill()
    (job.folder / "helper.py").write_text("RATE = 20")
    record = job.out / "harness/run.json"
    record.write_text(record.read_text().replace('"tensorflow": "2.', '"tensorflow": "1.'))
    job.run()
    versions, module = eh.load_run(job.out).inexact_resume_causes
    assert "TensorFlow has changed" in versions and "helper.py has been edited" in module


def test_only_the_pipeline_that_wrote_a_cache_reads_it(job_of):
    job = job_of("""
        model = estimator()
        for number in (1, 2, 1):
            model.train(lambda: rows(number).cache("cache"))
        for number in (1, 2):
            seen = []
            note = lambda n: tf.numpy_function(lambda n: seen.append(n) or n, [n], tf.int32)
            model.evaluate(lambda: rows(number).cache("cache").map(note))
            show(seen[0])
        show(counts(), len(glob.glob("cache*.index")))
    """)
    assert job.run() == [[1], [2], [[0, 8, 4], 4]]
