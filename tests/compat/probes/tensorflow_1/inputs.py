"""`tf.contrib.data` and `.lookup`."""

import contextlib

import numpy as np
import tensorflow as tf
from probing import Current, cases, new_session
from tensorflow.contrib import data, lookup

numbers = tf.data.Dataset.range
NUMBER = {"n": tf.FixedLenFeature([], tf.int64)}


def elements(source):
    if isinstance(source, tf.data.Dataset):
        iterator = tf.data.make_initializable_iterator(source)
        source, start = iterator.get_next(), iterator.initializer
    else:
        start = []
    found = []
    with new_session() as session, contextlib.suppress(tf.errors.OutOfRangeError):
        session.run(start)
        while True:
            found.append(session.run(source))
    return found


def file_of(text):
    (Current.folder / "file").write_text(text)
    return str(Current.folder / "file")


def records():
    examples = [tf.train.Example() for _ in range(3)]
    for number, example in enumerate(examples):
        example.features.feature["n"].int64_list.value.append(number)
    serialized = tf.data.Dataset.from_tensor_slices([each.SerializeToString() for each in examples])
    path = str(Current.folder / "records")
    with tf.Session() as session:
        session.run(data.TFRecordWriter(path).write(serialized))
    return path


def total():
    return data.Reducer(lambda _: np.int64(0), tf.add, tf.identity)


def sorted_elements(dataset):
    """For an order that is random, or depends on time."""
    return dataset.batch(100).map(tf.sort)


@cases(
    whole_batches=lambda: numbers(5).apply(data.batch_and_drop_remainder(2)),
    padded=lambda: numbers(5).map(tf.range).apply(data.padded_batch_and_drop_remainder(2, [None])),
    mapped=lambda: numbers(5).apply(
        data.map_and_batch(tf.square, 2, num_parallel_calls=data.AUTOTUNE)
    ),
    interleaved=lambda: numbers(4).apply(data.parallel_interleave(numbers, 2, 2)),
    sloppy=lambda: sorted_elements(numbers(4).apply(data.sloppy_interleave(numbers, 2))),
    shuffled=lambda: sorted_elements(numbers(4).apply(data.shuffle_and_repeat(3, 2))),
    sampled=lambda: sorted_elements(data.sample_from_datasets([numbers(2), numbers(3)])),
    chosen=lambda: data.choose_from_datasets([numbers(2), numbers(5, 9)], numbers(2).repeat(4)),
    counted=lambda: data.Counter(3, 2).take(3).apply(data.enumerate_dataset(1)),
    bucketed=lambda: (
        numbers(6).map(tf.range).apply(data.bucket_by_sequence_length(tf.size, [3], [2, 3]))
    ),
    sparse=lambda: numbers(3).map(tf.range).apply(data.dense_to_sparse_batch(2, [3])),
    windows=lambda: numbers(6).apply(
        data.group_by_window(lambda x: x % 2, lambda _, xs: xs.batch(2), 2)
    ),
    reduced=lambda: numbers(6).apply(data.group_by_reducer(lambda x: x % 2, total())),
    scanned=lambda: numbers(4).apply(data.scan(np.int64(1), lambda s, x: (s + x, s))),
    unique=lambda: (
        numbers(6).map(lambda x: x // 2).batch(4).apply(data.unbatch()).apply(data.unique())
    ),
    errors=lambda: numbers(3).map(lambda x: tf.gather([5, 6], x)).apply(data.ignore_errors()),
    moved=lambda: (
        numbers(2).apply(data.copy_to_device("/cpu:0")).apply(data.prefetch_to_device("/cpu:0"))
    ),
    csv=lambda: data.CsvDataset(file_of("1,a\n,b\n"), [[7], [""]]),
    csv_batches=lambda: data.make_csv_dataset(
        file_of("x,y\n1,a\n2.5,b\n"), 2, label_name="y", num_epochs=1, shuffle=False
    ),
    parsed=lambda: (
        tf.data.TFRecordDataset(records()).batch(2).apply(data.parse_example_dataset(NUMBER))
    ),
    batches=lambda: data.make_batched_features_dataset(
        records(), 2, NUMBER, num_epochs=1, shuffle=False
    ),
    read=lambda: data.read_batch_features(
        records(), 4, NUMBER, randomize_input=False, num_epochs=2
    ),
)
def probe_datasets(make):
    return elements(make())


def probe_single_elements():
    optional = data.get_next_as_optional(tf.data.make_one_shot_iterator(numbers(4, 5)))
    return data.get_single_element(numbers(3, 4)), optional.has_value(), optional.get_value()


def probe_tables():
    words, path = ["a", "b"], file_of("a\nb\n")
    asked, ids = tf.constant(["b", "z"]), tf.constant([1, 5], tf.int64)
    pairs = lookup.KeyValueTensorInitializer(words, np.int64([4, 2]))
    lines = lookup.TextFileIndex
    by_line = lookup.TextFileInitializer(
        path, tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
    )
    to_ids = [
        lookup.HashTable(pairs, -1),
        lookup.HashTable(by_line, -2),
        lookup.HashTable(lookup.TextFileIdTableInitializer(path), -3),
        lookup.IdTableWithHashBuckets(None, 9, lookup.FastHashSpec),
        lookup.IdTableWithHashBuckets(None, 9, lookup.StrongHashSpec([1, 2])),
        lookup.index_table_from_tensor(mapping=words, num_oov_buckets=7),
        lookup.index_table_from_file(path, 7),
        lookup.string_to_index_table_from_file(path),
        lookup.string_to_index_table_from_tensor(words),
    ]
    to_words = [
        lookup.HashTable(lookup.TextFileStringTableInitializer(path), "?"),
        lookup.index_to_string_table_from_tensor(mapping=words),
        lookup.index_to_string_table_from_file(path),
    ]
    return [
        [(table.lookup(asked), table.size()) for table in to_ids],
        [table.lookup(ids) for table in to_words],
        lookup.string_to_index(asked, words),
        lookup.index_to_string(ids, words),
    ]


def probe_mutable_tables():
    keys, found = tf.constant([3, 4], tf.int64), []
    for table in (
        lookup.MutableHashTable(tf.int64, tf.float32, -1.0),
        lookup.MutableDenseHashTable(tf.int64, tf.float32, -1.0, empty_key=0, deleted_key=-1),
    ):
        with tf.control_dependencies([table.insert(keys[:1], [0.5])]):
            found.append(table.lookup(keys))
    return found, [each.name for each in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)]
