"""Short input pipelines that between them use every dataset op whose state is trusted."""

import gzip
import zlib

import numpy as np
import tensorflow as tf

Dataset, experimental = tf.data.Dataset, tf.data.experimental
AUTOTUNE = tf.data.AUTOTUNE
FEATURES = {"n": tf.io.FixedLenFeature([], tf.int64)}
# An empty file lies between two others.
ROWS = [[10, 11], [], [12, 13, 14]]


def example(number):
    feature = tf.train.Feature(int64_list={"value": [number]})
    return tf.train.Example(features={"feature": {"n": feature}}).SerializeToString()


def write_files(folder):
    for index, rows in enumerate(ROWS):
        lines = "".join(f"{row}\n" for row in rows).encode()
        contents = {"text": lines, "csv": b"n\n" + lines, "framed": b"head" + lines + b"foot."}
        for kind, content in contents.items():
            for suffix, pack in ("", bytes), ("GZIP", gzip.compress), ("ZLIB", zlib.compress):
                (folder / f"{index}.{kind}{suffix}").write_bytes(pack(content))
        for compression in "", "GZIP", "ZLIB":
            path = str(folder / f"{index}.records{compression}")
            with tf.io.TFRecordWriter(path, compression) as writer:
                for row in rows:
                    writer.write(example(row))


def files(kind):
    return [f"{index}.{kind}" for index in range(len(ROWS))]


def numbers(count=5):
    return Dataset.range(count)


def uneven():
    return numbers().map(lambda n: tf.range(n))


def inner(n):
    """Of 2, 0, 1 and 2 elements."""
    return Dataset.range(10 * n, 10 * n + (n + 2) % 3)


def with_options(dataset, **values):
    options = tf.data.Options()
    for name, value in values.items():
        group, _, key = name.rpartition("__")
        setattr(getattr(options, group) if group else options, key, value)
    return dataset.with_options(options)


def optimized(dataset, *names):
    return with_options(dataset, **{f"experimental_optimization__{name}": True for name in names})


def odd(n):
    return tf.equal(n % 2, 1)


def readers(make):
    """Plain and compressed files, each read with a buffer that ends inside a record."""
    return Dataset.zip({kind: make(kind) for kind in ("", "GZIP", "ZLIB")})


def fixed_length(kind):
    return tf.data.FixedLengthRecordDataset(files(f"framed{kind}"), 3, 4, 5, 4, kind)


def composite(n):
    row = tf.range(n + 1)
    return tf.RaggedTensor.from_row_lengths(row, [1, n]), tf.sparse.from_dense(row)


# Restoring takes time for each function in a pipeline, so ops share pipelines where they can.
EXACT = {
    "text": lambda: readers(lambda kind: tf.data.TextLineDataset(files(f"text{kind}"), kind, 4)),
    "records": lambda: readers(
        lambda kind: tf.data.TFRecordDataset(files(f"records{kind}"), kind, 4)
    ),
    "fixed length": lambda: readers(fixed_length),
    "parsed": lambda: (
        tf.data.TFRecordDataset(files("records"), num_parallel_reads=2)
        .batch(2)
        .apply(experimental.parse_example_dataset(FEATURES, 2))
    ),
    "list_files": lambda: Dataset.list_files("*.text").interleave(tf.data.TextLineDataset, 2),
    "in memory": lambda: (
        experimental.from_list([1, 2])
        .concatenate(Dataset.from_tensors(3).repeat(2))
        .concatenate(Dataset.from_tensor_slices([4, 5]))
        .enumerate()
    ),
    "slices": lambda: numbers(12).skip(2).shard(3, 1).take(2).prefetch(9),
    "cache": lambda: numbers(3).apply(experimental.assert_cardinality(3)).cache().shuffle(2),
    "cache of a shuffle": lambda: numbers(3).shuffle(3).cache(),
    "flat_map": lambda: numbers(4).flat_map(inner),
    "parallel interleave": lambda: numbers(4).interleave(inner, 2, 2, AUTOTUNE).prefetch(2),
    "window": lambda: numbers(4).window(2, 2).interleave(lambda window: window, 2),
    "group_by_window": lambda: numbers().group_by_window(lambda n: n % 2, lambda _, w: w, 2),
    "scan": lambda: numbers(6).scan(np.int64(0), lambda sum_, n: (sum_ + n, sum_ % 4)).unique(),
    "filters": lambda: optimized(
        numbers(9).filter(odd).take_while(lambda n: tf.not_equal(n, 5)), "filter_parallelization"
    ),
    "ignore_errors": lambda: (
        Dataset.from_tensor_slices(list("1x2345678y")).map(tf.strings.to_number).ignore_errors()
    ),
    "padded": lambda: uneven().padded_batch(2),
    "sparse": lambda: uneven().sparse_batch(3, [5]),
    "composites": lambda: numbers(3).map(composite).shuffle(2).batch(2),
    "rebatch": lambda: numbers().batch(3, num_parallel_calls=2).rebatch(2).unbatch(),
    "fused maps": lambda: optimized(
        numbers().map(tf.square, 2).map(tf.negative, 2).batch(2), "map_fusion"
    ),
    "map_and_batch": lambda: numbers().apply(experimental.map_and_batch(tf.square, 2, None, True)),
    "shuffles": lambda: numbers(7).shuffle(3).shuffle(2).batch(2),
    "one order": lambda: numbers(3).shuffle(3, reshuffle_each_iteration=False),
    "shuffle_and_repeat": lambda: numbers(3).apply(experimental.shuffle_and_repeat(2, 2)),
    "shuffled half": lambda: numbers(3).shuffle(3).concatenate(numbers(2)),
    "random": lambda: Dataset.zip(
        (Dataset.random(1), Dataset.random(2, rerandomize_each_iteration=True))
    ).take(2),
}
