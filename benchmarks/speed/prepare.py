"""Writes the workloads' data to the folder that it is given."""

import sys

import numpy as np
import pandas as pd
import tensorflow as tf
from estimator_harness_models.fashion_mnist import data
from estimator_harness_models.wide_deep.model_def import CATEGORIES, load_flights
from workloads import NUMBERS, TOKENS


def write_real_data(folder):
    """Fashion-MNIST and the flights, as records of a fixed length."""
    flights = dict(zip(("train", "test"), load_flights(), strict=True))
    known = {name: sorted({*flights["train"][name], *flights["test"][name]}) for name in CATEGORIES}
    for part, files in (("train", "train"), ("test", "t10k")):
        images, labels = data.load(files)
        np.column_stack([labels, images.reshape(-1, 784)]).tofile(f"{folder}/fashion.{part}")
        rows = flights[part]
        codes = [pd.Categorical(rows[name], known[name]).codes for name in CATEGORIES]
        table = np.column_stack([rows["late"], rows["distance"], *codes]).astype("<i4")
        table.tofile(f"{folder}/flights.{part}")


def write_criteo_shape(prefix, rows, seed):
    """Random rows: tokens with a long tail, a tenth of them missing, and a label that they hint."""
    random = np.random.default_rng(seed)
    codes = random.zipf(1.2, (rows, len(TOKENS), 4)) % 2**32
    tokens = np.char.mod("%08x", codes).astype("S")
    lengths = random.choice(5, codes.shape[:2], p=[0.1, 0.4, 0.25, 0.15, 0.1])
    numbers = np.log1p(random.poisson(3, (rows, len(NUMBERS)))).astype("f")
    score = (codes[:, :4, 0] == 1).sum(1) + numbers[:, 0] + random.normal(size=rows)
    labels = (score > 3).astype("i8")

    dense = {"tokens": np.where(lengths, tokens[..., 0], b""), "numbers": numbers, "labels": labels}
    for name, values in dense.items():
        tf.io.write_file(f"{prefix}.{name}", tf.io.serialize_tensor(values))
    with tf.io.TFRecordWriter(f"{prefix}.tfrecord") as writer:
        for row in range(rows):
            example = tf.train.Example()
            features = example.features.feature
            for name, values, length in zip(TOKENS, tokens[row], lengths[row], strict=True):
                features[name].bytes_list.value.extend(values[:length])
            for name, value in zip(NUMBERS, numbers[row], strict=True):
                features[name].float_list.value.append(value)
            features["label"].int64_list.value.append(labels[row])
            writer.write(example.SerializeToString())


if __name__ == "__main__":
    write_real_data(sys.argv[1])
    write_criteo_shape(f"{sys.argv[1]}/criteo.train", 200 * 256, seed=0)
    write_criteo_shape(f"{sys.argv[1]}/criteo.test", 40 * 256, seed=1)
